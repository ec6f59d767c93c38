"""The collector and the policy together, on tiny models."""

from types import SimpleNamespace

import chex
import jax
import numpy as np
import padded
import pytest
from numpy.testing import assert_allclose
from probes import assert_trees_close
from rlhf_runs import PROMPTS, first_rollout, tiny_rlhf
from tiny_models import STOP_ID, write_model

import jaxppo
from jaxppo import lm, losses
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.rewards.scorer import Scorer
from jaxppo.types import Evaluation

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
        gradient, metrics = jax.jit(task.learner.gradient)(variables, batch)
        assert 0 < metrics.pop("update/real_token_share") <= 1
        return jax.device_get((rows, gradient, metrics))

    term = {"loss_terms": {"first": losses.Term(lambda _, batch: 4.0 * batch.terminated)}}
    (rows, gradient, metrics), whole = outcome(**term, **split), outcome(**term)
    assert_trees_close((rows, gradient, metrics), whole, atol=1e-5)
    assert len({tuple(row) for row in rows.action}) == 8
    # Tokens are averaged, not completions.
    assert len(set(rows.mask.sum(axis=1))) > 1
    assert metrics["loss/first"] == pytest.approx(4 * 8 / rows.mask.sum())


@pytest.mark.parametrize(
    "terms",
    [{}, {"mixing": losses.Term(lambda now, batch: now.log_prob.mean() * now.value[::-1].sum())}],
    ids=["ours", "one that mixes rows"],
)
def test_the_micro_batched_gradient_equals_the_padded_paths(model, terms):
    fields = {"critic": "separate", "group_size": 4, "max_new_tokens": 20, "entropy_coef": 0.1}
    config = tiny_rlhf(model, loss_terms=terms, micro_batch_tokens=1, **fields)
    task, variables, rows, _ = first_rollout(config, 0.1)
    batch, policy = jax.jit(task.learner.prepare)(rows), task.policy
    assert batch.mask.sum() > 32  # More than a part holds.

    def evaluate(variables, batch):
        actor, critic = variables.params["actor"], variables.params["critic"]
        inputs = batch.context, batch.action, batch.mask
        hidden = padded.read(policy.model, actor | critic["trunk"], *inputs)[0]
        value = hidden @ critic["head"]["kernel"] + critic["head"]["bias"]
        return Evaluation(*padded.read(policy.model, actor, *inputs)[1:], value)

    plain = task.learner.replace(policy=SimpleNamespace(evaluate=evaluate))
    gradient, metrics = jax.jit(task.learner.gradient)(variables, batch)
    del metrics["update/real_token_share"]
    expected = jax.jit(plain.gradient)(variables, batch)
    chex.assert_trees_all_close((gradient, metrics), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({}, False),
        ({"algorithm": "grpo", "group_size": 4}, False),
        ({"kl_coef": 0.1}, True),
        ({"kl_coef": lambda step: 0.0}, True),
        ({"loss_terms": {"near": losses.reference_term(0.1)}}, True),
        ({"callbacks": [print]}, True),
    ],
)
def test_the_reference_runs_only_if_something_may_read_it(model, fields, needed):
    config = tiny_rlhf(model, iterations=3, **{"kl_coef": 0} | fields)
    task, variables, rows, _ = first_rollout(config, 0.1)
    state, measured = task.collector.init(variables, None), []
    for _ in range(3):
        state, rows, metrics = task.collector.collect(variables, state, jax.random.key(0))
        measured.append(np.isfinite(metrics["episode/kl"]))
        assert ("reference_log_prob" in rows.extras) == needed
    assert measured == [True, needed, True]
    assert np.isfinite(jax.jit(task.learner.loss)(variables, task.learner.prepare(rows))[0])


def test_a_reference_from_bfloat16_files_keeps_that_type_and_its_numbers(model, tmp_path):
    config = tiny_rlhf(model)
    with config.build() as task:
        state = task.init(jax.random.key(0))
        assert state.frozen["reference"]["embedding"].dtype == "float32"
        halved = task.agent(state).save_pretrained(tmp_path / "halved", "bfloat16")
    _, variables, _, metrics = first_rollout(config.replace(model=halved))
    assert variables.frozen["reference"]["embedding"].dtype == "bfloat16"
    assert variables.params["actor"]["embedding"].dtype == "float32"
    assert metrics["episode/kl"] == pytest.approx(0, abs=1e-5)


def test_an_agent_with_split_weights_has_no_kl_from_its_whole_reference(model):
    with tiny_rlhf(model, devices=2, model_shards=2).build() as task:
        agent = task.agent(task.init(jax.random.key(0)))
    assert not agent.params["actor"]["embedding"].is_fully_replicated
    assert_allclose(agent.evaluate(PROMPTS[:5], samples=4).kl, 0, atol=1e-4)


def test_mixed_lengths_compile_nothing_after_the_first_iteration(model, judge):
    compiled, counts = [], []

    def listen(event, duration_secs, **_):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    config = tiny_rlhf(
        model,
        prompts=["ab"[n % 2] * n for n in (1, 2, 3, 5, 9, 17, 30, 60)],
        reward=lm.RewardModel(judge),
        callbacks=[lambda _: counts.append(len(compiled))],
        **{"iterations": 6, "batch_size": 4, "group_size": 2, "max_new_tokens": 12},
    )
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        history = jaxppo.train(config).history
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert counts[0] == counts[-1] > 0
    assert len(set(history["update/real_token_share"])) > 3


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_critic_starts_at_its_reward_models_scores(model, judge, lora):
    critic = lm.RewardModel(judge)
    config = tiny_rlhf(model, prompts=["the film"], critic=critic, lora=lora)
    _, variables, rows, _ = first_rollout(config)
    assert_allclose(rows.value[:, 0], Scorer(critic)(["the film"], [""]).total[0], rtol=1e-4)
    assert ("embedding" in variables.params["critic"]["trunk"]) == (lora is None)


def test_a_reward_model_reads_text_and_its_truncations_are_logged(model, tmp_path):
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
    assert (
        "1 of those used are too long, and keep their last 8"
        in task.hooks.reporting.overview["prompts"]
    )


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
