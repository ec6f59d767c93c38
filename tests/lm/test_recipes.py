"""GRPO's variants, held to worked numbers. tests/parity holds them to TRL."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rlhf_runs import PROMPTS, first_rollout, tiny_rlhf

import jaxppo
from jaxppo import advantages, lm, losses
from jaxppo._config.ppo_settings import make_learner
from jaxppo.lm.models import Completions
from jaxppo.lm.stages.collector import RLHFCollectorState, completions_to_trajectory
from jaxppo.lm.stages.settings import learner_fields
from jaxppo.lm.stages.shaping import RewardShaping
from jaxppo.types import Evaluation, Variables

MASK = np.array([[1, 1, 0, 0], [1, 0, 1, 1]], bool)
RATIOS = np.array([[1.0, 1.69, 9, 9], [0.5, 9, 1.0, 1.0]], "f")


class Given:
    def evaluate(self, variables, batch):
        return Evaluation(variables.params, *[jnp.zeros_like(variables.params)] * 2)


def rollout(scores, mask=MASK, finished=None, groups=None, **shaping):
    zeros, rows, shaping = np.zeros(mask.shape, "f"), len(mask), RewardShaping(**shaping)
    done = Completions(
        zeros.astype("i"), mask, np.array(finished or [True] * rows), zeros, None, zeros
    )
    state, groups = RLHFCollectorState(np.int32(0), shaping.init()), np.array(groups or [0] * rows)
    return completions_to_trajectory(
        shaping, state, {}, done, np.float32(scores), zeros[:, 0], groups
    )[1]


def learner_of(**fields):
    config = tiny_rlhf("model", **{"algorithm": "grpo", "group_size": 2} | fields)
    return make_learner(config, Given(), 1, 1, **learner_fields(config))


# The advantages are 1 and -1. GSPO's ratios are 1.3 and 0.5 ** (1 / 3), which is 0.794.
@pytest.mark.parametrize(
    ("fields", "loss", "clipped"),
    [
        ({}, (-2.2 + 2.8) / 5, 2 / 5),
        ({"clip_high": 0.28}, (-2.28 + 2.8) / 5, 2 / 5),
        ({"clip_high": 1.0, "clip": 0.1}, (-2.69 + 2.9) / 5, 1 / 5),
        ({"average": "completion"}, (-2.2 / 2 + 2.8 / 3) / 2, 2 / 5),
        ({"average": "constant"}, (-2.2 + 2.8) / 8, 2 / 5),
        ({"ratio": "sequence", "average": "completion"}, (-1.2 + 0.8) / 2, 1),
        ({"ratio": "sequence", "clip": 0.4}, (-1.3 * 2 + 0.7937 * 3) / 5, 0),
    ],
)
def test_the_loss_is_the_worked_number(fields, loss, clipped):
    learner = learner_of(advantage=lm.dr_grpo_advantage, **fields)
    ours, metrics = learner.loss(Variables(np.log(RATIOS)), learner.prepare(rollout([3, 1])))
    assert (ours, metrics["policy/clip_fraction"]) == pytest.approx((loss, clipped), abs=1e-4)


def test_gspos_gradient_is_that_of_the_sequences_ratio():
    learner = learner_of(
        advantage=lm.dr_grpo_advantage, ratio="sequence", average="completion", clip=0.4
    )
    batch = learner.prepare(rollout([3, 1]))
    gradient = jax.grad(lambda x: learner.loss(Variables(x), batch)[0])(np.log(RATIOS))
    np.testing.assert_allclose(gradient, MASK * [[-1.3 / 4], [0.7937 / 6]], atol=1e-4)


def test_the_upper_clip_is_a_public_argument():
    loss = losses.clipped_surrogate(
        np.log([2.0, 0.1]), np.zeros(2), np.array([1, -1.0]), clip_high=0.5
    )
    np.testing.assert_allclose(loss, [-1.5, 0.8])


def test_reinforce_normalises_the_rewards_to_go():
    rows = rollout([0, 0]).replace(reward=np.float32([[-1, 3, 7, 7], [-1, 7, -1, 1]]))
    to_go = np.array([2, 3, -1, 0, 1])
    advantage = learner_of(algorithm="reinforce++", group_size=1).prepare(rows).advantage
    np.testing.assert_allclose(advantage[MASK], (to_go - 1) / 2.5**0.5, atol=1e-6)


def test_a_step_of_reinforce_favours_the_tokens_with_more_to_come_than_the_mean():
    class Table(Given):
        independent_steps = False

        def evaluate(self, variables, batch):
            return super().evaluate(Variables(variables.params["actor"][batch.context]), batch)

        def update_stats(self, stats, trajectory):
            return stats

    rewards = np.float32([[-1, 3, 7, 7], [-1, 7, -1, 0]])  # To go: 2, 3, and -2, -1, 0.
    rows = rollout([0, 0]).replace(reward=rewards, context=np.arange(2))
    learner = learner_of(algorithm="reinforce++", group_size=1, epochs=1, minibatches=1)
    learner = learner.replace(policy=Table())
    before = learner.init(Variables({"actor": jnp.zeros(MASK.shape)}), 2)
    after, _ = jax.jit(learner.update)(before, rows, jax.random.key(0))
    # Adam's first step is as large as its rate.
    np.testing.assert_allclose(after.params["actor"], MASK * [[0.01], [-0.01]], atol=1e-4)


def test_an_unfinished_row_counts_in_the_mean_and_an_unscored_one_does_not():
    rows = rollout(
        [9, 9, 9, 1, 2, 6, np.nan, np.nan],
        np.ones((8, 2), bool),
        finished=[True] * 5 + [False, True, True],
        groups=[0, 0, 0, 1, 1, 1, 1, 2],
        drop_unfinished=True,
    )
    assert rows.mask[:, 0].tolist() == [True] * 5 + [False] * 3
    for function, scale in [
        (lm.dr_grpo_advantage, 1),
        (lm.grpo_advantage, 7**-0.5),
        (lm.rloo_advantage, 1.5),
    ]:
        advantage = learner_of(advantage=function).prepare(rows).advantage[:, 0]
        np.testing.assert_allclose(
            advantage, np.array([0, 0, 0, -2, -1, 0, 0, 0]) * scale, atol=1e-4
        )


@pytest.mark.parametrize("on_cpu", [True, False])
def test_gae_passes_over_masked_slots(monkeypatch, on_cpu):
    monkeypatch.setattr(advantages.backend, "on_cpu", lambda: on_cpu)
    random = np.random.default_rng(0)
    steps, mask = random.normal(size=(3, 37)), random.random(37) < 0.6
    ends = (random.random((2, 37)) < 0.1) & mask
    ours = advantages.gae(*np.where(mask, steps, np.nan), *ends, 0.9, 0.8, mask=mask)
    np.testing.assert_allclose(
        ours[mask], advantages.gae(*steps[:, mask], *ends[:, mask], 0.9, 0.8), atol=1e-5
    )


def only_long_prompts(prompts, completions):
    return [n % 2 if len(prompt) > 2 else 0 for n, prompt in enumerate(prompts)]


def redrawing(model, **fields):
    recipe = {"algorithm": "grpo", "group_size": 2, "redraws": 9, "save_completions": True}
    return tiny_rlhf(model, reward=only_long_prompts, **recipe | fields)


@pytest.mark.parametrize("redraws", [1, 9])
def test_groups_of_equal_scores_give_way_as_far_as_the_redraws_go(model, redraws):
    *_, rows, metrics = first_rollout(redrawing(model, redraws=redraws))
    lines = list(map(json.loads, metrics["episode/completions"].splitlines()))
    useful = [len(x["prompt"]) > 2 for x in lines[::2]]
    drawn = metrics["rollout/redraws"] + 1
    assert len(lines) == metrics["episode/count"] == 8 * drawn == 8 + metrics["rollout/left_out"]
    assert sum(useful[:-4]) < 4
    assert sum(useful) >= 4 or drawn == redraws + 1
    assert rows.extras["score"][:, 0].sum() == min(sum(useful), 4)
    assert rows.mask.sum(axis=1).tolist() == [x["length"] for x in lines if x["trained"]]
    assert metrics["rollout/steps"] == sum(x["length"] for x in lines)


def test_a_run_with_redraws_resumes_its_stream_of_prompts(model, tmp_path):
    config = redrawing(model, iterations=3, drop_unfinished=True, average="constant")
    whole = jaxppo.train(config)
    jaxppo.train(config.replace(run_dir=tmp_path / "parts", iterations=1))
    parts = jaxppo.train(config.replace(run_dir=tmp_path / "parts"))
    jax.tree.map(np.testing.assert_array_equal, whole.agent.params, parts.agent.params)
    lines = (parts.run_dir / "completions.jsonl").read_text("utf-8").splitlines()
    drawn = [json.loads(line)["prompt"] for line in lines[::2]]
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == sorted(PROMPTS)


def test_a_rollout_with_nothing_to_train_on_moves_no_weight_and_says_so(model):
    config = tiny_rlhf(model, reward=lambda completions: [None] * len(completions))
    with pytest.warns(jaxppo.TrainingWarning) as caught:
        agent = jaxppo.train(config).agent
    assert any("left out all its completions" in str(x.message) for x in caught)
    jax.tree.map(np.testing.assert_array_equal, agent.params, agent.reference.params)
