"""The collector and the policy together, on tiny models."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import assert_trees_close
from rlhf_runs import PROMPTS, first_rollout, tiny_rlhf
from tiny_models import STOP_ID, write_model

from jaxppo import lm, losses
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.rewards.scorer import Scorer

LORA = lm.LoRA(rank=2)


def ones(prompts, completions):
    return [1] * len(prompts)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.7, "lora": LORA, "critic": "separate", "generation_batch_size": 3},
        {"dtype": "bfloat16", "remat": True, "critic": "separate"},
    ],
    ids=["plain", "lora", "bfloat16"],
)
def test_the_ratio_starts_at_one_and_the_values_agree(model, fields):
    prompts = [*PROMPTS[:6], "a much longer prompt", [{"role": "user", "content": "hi"}]]
    task, variables, rows, metrics = first_rollout(tiny_rlhf(model, prompts=prompts, **fields), 0.1)
    now = jax.jit(task.learner.policy.evaluate)(variables, rows)
    now, rows = jax.device_get((now, rows))
    assert_allclose(now.log_prob[rows.mask], rows.log_prob[rows.mask], atol=1e-4)
    assert_allclose(now.value[rows.mask], rows.value[rows.mask], atol=1e-4)
    assert rows.value[rows.mask].std() > 0.01
    assert abs(metrics["episode/kl"]) > 0.01
    assert {x.dtype.name for x in jax.tree.leaves(variables.params)} == {"float32"}


def test_a_policy_equal_to_its_reference_has_no_kl_at_any_temperature(model):
    _, _, rows, metrics = first_rollout(tiny_rlhf(model, temperature=0.7, reward=ones))
    rows = jax.device_get(rows)
    assert_allclose(rows.log_prob, rows.extras["reference_log_prob"] * rows.mask, atol=1e-5)
    assert metrics["episode/kl"] == pytest.approx(0, abs=1e-5)


def test_stops_and_the_length_limit_in_real_rollouts(model):
    config = tiny_rlhf(model, reward=ones, kl_coef=0, stop_tokens=(), batch_size=64)
    _, _, rows, metrics = first_rollout(config)
    rows, unfinished = jax.device_get(rows), 0
    for tokens, mask, reward in zip(rows.action.tolist(), rows.mask, rows.reward, strict=True):
        length = tokens.index(STOP_ID) + 1 if STOP_ID in tokens else 5  # The stop token also pads.
        unfinished += STOP_ID not in tokens
        assert mask.tolist() == [step < length for step in range(5)]
        assert reward.tolist() == [step == length - 1 for step in range(5)]
    assert 0 < metrics["episode/unfinished"] == unfinished < 64
    assert metrics["rollout/steps"] == rows.mask.sum()


@pytest.mark.parametrize(
    "split",
    [{"generation_batch_size": 2, "micro_batches": 4}, {"devices": 4}],
    ids=["batches", "devices"],
)
def test_no_split_changes_samples_loss_or_gradient(model, split):
    def outcome(**fields):
        task, variables, rows, _ = first_rollout(tiny_rlhf(model, prompts=["a"], **fields), 0.1)
        batch = jax.jit(task.learner.prepare)(rows)
        return jax.device_get((rows, *jax.jit(task.learner.gradient)(variables, batch)))

    term = {"loss_terms": {"first": losses.Term(lambda _, batch: 4.0 * batch.terminated)}}
    (rows, gradient, metrics), whole = outcome(**term, **split), outcome(**term)
    assert_trees_close((rows, gradient, metrics), whole, atol=1e-5)
    assert len({tuple(row) for row in rows.action}) == 8
    # Tokens are averaged, not completions.
    assert len(set(rows.mask.sum(axis=1))) > 1
    assert metrics["loss/first"] == pytest.approx(4 * 8 / rows.mask.sum())


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_critic_starts_at_its_reward_models_scores(model, judge, lora):
    critic = lm.RewardModel(judge)
    config = tiny_rlhf(model, prompts=["the film"], critic=critic, lora=lora)
    _, variables, rows, _ = first_rollout(config)
    assert_allclose(rows.value[:, 0], Scorer(critic)(["the film"], [""]).total[0], rtol=1e-4)
    assert ("embedding" in variables.params["critic"]["trunk"]) == (lora is None)


def test_a_reward_model_reads_text_and_its_cuts_are_logged(model, tmp_path):
    bert = write_model(tmp_path / "bert", "bert", labels=["a", "b"], max_position_embeddings=512)
    reward, seen = lm.RewardModel(bert, "b"), []

    def watch(prompts, completions):
        seen.extend([prompts, completions])
        return [2] * len(prompts)

    mix = {"tone": reward, "two": lm.Weighted(watch, 0.5)}
    config = tiny_rlhf(model, prompts=["a " * 975, "b"], reward=mix, max_prompt_tokens=8)
    task, _, rows, metrics = first_rollout(config)
    assert seen[1] == Tokenizer(model).decode(rows.action, rows.mask, stop_tokens=[STOP_ID])
    assert_allclose(rows.extras["score"][:, 0], Scorer(reward)(*seen).total + 1, atol=1e-6)
    assert metrics["episode/reward/two"] == 2
    assert metrics["episode/reward/tone"] == pytest.approx(metrics["episode/return"] - 1, abs=1e-6)
    assert metrics["episode/truncated_reward_inputs"] == metrics["episode/truncated_prompts"] == 4
    assert "1 of those used are too long, and keep their last 8" in task.support.overview["prompts"]


def test_grpo_has_its_kl_in_the_loss_and_rloo_in_the_reward(model):
    fields = {"group_size": 4, "kl_coef": 0.5, "reward": ones}
    task, variables, rows, _ = first_rollout(tiny_rlhf(model, algorithm="grpo", **fields), 0.1)
    _, metrics = jax.jit(task.learner.loss)(variables, jax.jit(task.learner.prepare)(rows))
    rows = jax.device_get(rows)
    prompts = rows.context["tokens"].reshape(2, 4, -1)
    assert (prompts == prompts[:, :1]).all() and (prompts[0] != prompts[1]).any()
    assert rows.reward.sum(axis=1).tolist() == [1] * 8
    gap = np.where(rows.mask, rows.log_prob - rows.extras["reference_log_prob"], 0)
    k3 = (np.exp(-gap) - 1 + gap)[rows.mask].mean()
    assert metrics["loss/total"] == pytest.approx(0.5 * k3, rel=1e-3)
    assert list(variables.params) == ["actor"] and "loss/value" not in metrics

    _, _, rows, _ = first_rollout(tiny_rlhf(model, algorithm="rloo", **fields), 0.1)
    assert_allclose(rows.reward.sum(axis=1), 1 - 0.5 * gap.sum(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("scores", "std", "equal"), [([0.1] * 8, 0, 1), ([3, 3, 3, 3, 1, 5, 1, 5], 2**0.5, 0.5)]
)
def test_the_spread_of_scores_and_the_share_of_groups_without_one(model, scores, std, equal):
    config = tiny_rlhf(model, reward=lambda prompts, completions: scores)
    *_, grouped = first_rollout(config.replace(algorithm="grpo", group_size=4))
    assert grouped["rollout/score_std"] == pytest.approx(std, abs=0, rel=1e-6)
    assert grouped["rollout/equal_groups"] == equal
    *_, single = first_rollout(config)
    assert single["rollout/score_std"] == grouped["rollout/score_std"]
    assert "rollout/equal_groups" not in single
