import dataclasses
from types import SimpleNamespace

import chex
import fused_kernel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rlhf_runs import PROMPTS, tiny_rlhf
from tiny_models import load, write_model

import jaxppo
from jaxppo import lm
from jaxppo._backends import attention, backend
from jaxppo._devices import sharding
from jaxppo.lm.models import lora as _lora
from jaxppo.lm.models.generation import generate
from jaxppo.lm.models.policy import LanguagePolicy
from jaxppo.lm.rewards.reward_model import LoadedRewardModel
from jaxppo.types import Variables

RANDOM = np.random.default_rng(0)
CONTEXT = {"tokens": RANDOM.integers(33, size=(4, 3)), "mask": np.tri(4, 3, dtype=bool)[:, ::-1]}
TOKENS, MASK = RANDOM.integers(33, size=(4, 3)), np.ones((4, 3), bool)


def split(params, shards):
    return jax.device_put(params, sharding.by_parameter(params, sharding.make_mesh(4, shards)))


# A table of 36 tokens is split by token, and one of 33 along its width.
@pytest.mark.parametrize(
    ("family", "settings", "remat", "lora", "shards"),
    [
        ("qwen2", {"vocab_size": 36, "tie_word_embeddings": True}, False, None, 2),
        ("qwen3", {"vocab_size": 36}, True, lm.LoRA(2), 4),
        ("gpt2", {}, True, None, 4),
    ],
)
def test_split_weights_on_the_gpus_path_give_one_cpus_results(
    family, settings, remat, lora, shards, tmp_path
):
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    model, base = load(write_model(tmp_path, family, **settings, **depth), remat=remat)
    policy = LanguagePolicy(model=model, temperature=0.7, lora=lora, source="")
    trained = base
    if lora:
        adapters = jax.eval_shape(lambda: _lora.init_adapters(lora, model, jax.random.key(0)))
        trained = jax.tree.map(lambda x: RANDOM.normal(0, 0.05, x.shape).astype("f"), adapters)

    @jax.jit
    def results(trained, base):
        def whole(trained):
            return _lora.attach(lora, base, trained) if lora else trained

        def loss(trained):
            variables = Variables({"actor": trained}, frozen={"reference": base})
            now = policy.evaluate(
                variables, SimpleNamespace(context=CONTEXT, action=TOKENS, mask=MASK)
            )
            return (now.log_prob * np.arange(12).reshape(4, 3) + now.entropy).mean()

        # Four rows are shared among the devices, and one is not.
        samples = [
            generate(model, whole(trained), *prompts, jax.random.key(0), max_new_tokens=3)[0]
            for prompts in ((TOKENS, MASK), (TOKENS[:1], MASK[:1]))
        ]
        return jax.value_and_grad(loss)(trained), samples

    expected = jax.device_get(results(trained, base))
    with backend.assume("gpu"):
        got = jax.device_get(results(*split((trained, base), shards)))
    chex.assert_trees_all_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scores", [1, 70, 10**6])
def test_attention_in_chunks_has_the_values_and_gradients_of_the_whole(scores, monkeypatch):
    monkeypatch.setattr(attention, "CHUNK_SCORES", scores)
    query, weights = RANDOM.normal(size=(2, 3, 3, 4, 8)).astype("f")
    key, value = RANDOM.normal(size=(2, 3, 2, 5, 8)).astype("f")
    visible = (RANDOM.random((3, 3, 5)) < 0.5) | np.eye(3, 5, dtype=bool)

    def with_gradients(attend):
        mixed, pull_back = jax.vjp(attend, query, key, value)
        return mixed, pull_back(weights)

    def ours(*inputs):
        with backend.assume("gpu"):
            return attention.attend(*inputs, jnp.asarray(visible))

    def theirs(query, key, value):
        inputs = query, key.swapaxes(1, 2), value.swapaxes(1, 2)
        return jax.nn.dot_product_attention(*inputs, mask=visible[:, None])

    got, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (ours, theirs))
    chex.assert_trees_all_close(got, expected, atol=1e-5)


@pytest.fixture
def kernel_calls():
    with fused_kernel.on_a_card() as calls:
        yield calls


def test_every_model_of_a_sharded_run_gives_the_fused_kernel_a_devices_own_rows(
    kernel_calls, tmp_path
):
    model = write_model(tmp_path / "policy", num_hidden_layers=1, num_attention_heads=8)
    judge = write_model(tmp_path / "judge", "gpt2", labels=["score"], n_layer=1, n_head=1)
    result = jaxppo.train(
        tiny_rlhf(
            model,
            **{"devices": 4, "model_shards": 2, "dtype": "bfloat16", "iterations": 1},
            **{"critic": "separate", "eval_prompts": PROMPTS[:3], "prompts": PROMPTS[:4]},
            reward=lm.RewardModel(judge, dtype="bfloat16", batch_size=3, max_length=8),
        )
    )
    assert result.history["policy/initial_kl"] < 1e-4
    # A device has one row of a minibatch and two of a rollout, whose two pairs of heads it decodes.
    assert {x.query[0] for x in kernel_calls if x.query[2] == 8} == {1, 2}
    assert 2 * 2 in {x.query[0] for x in kernel_calls if x.query[1:3] == (4, 1)}


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_split_reward_model_scores_any_number_of_rows_with_the_fused_kernel(
    family, kernel_calls, tmp_path
):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1}
    reward = lm.RewardModel(write_model(tmp_path, family, labels=["score"], **shape), batch_size=5)
    rows = ["a", "b", "c", "a b", "b a"], [" a"] * 5
    expected, _ = LoadedRewardModel(reward).score(*rows)
    halved = dataclasses.replace(reward, dtype="bfloat16")
    got, _ = LoadedRewardModel(halved, sharding.make_mesh(4, 4)).score(*rows)
    np.testing.assert_allclose(got, expected, atol=0.05)
    assert {x.query[0] for x in kernel_calls} == {2}
