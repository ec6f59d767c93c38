import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import padded
import pytest
from tiny_models import load

from jaxppo.lm import LoRA
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.models.export import save_pretrained
from jaxppo.lm.models.lora import attach, init_adapters, merged
from jaxppo.lm.models.weights import tensors

KEY = jax.random.key(0)
BATCH = np.array([[5, 9, 0, 7]]), np.ones((1, 4), bool)
hidden_states = jax.jit(padded.hidden_states, static_argnums=0)


def test_new_adapters_change_nothing_copy_nothing_and_can_learn(tiny):
    model, base = tiny("llama")
    lora = LoRA(rank=2, targets=["query", "down"])
    adapters = init_adapters(lora, model, KEY)
    assert sum(x.size for x in jax.tree.leaves(adapters)) == 2 * 2 * ((16 + 32) + (24 + 16))
    adapted = attach(lora, base, adapters)
    assert {id(x) for x in jax.tree.leaves(base)} < {id(x) for x in jax.tree.leaves(adapted)}
    chex.assert_trees_all_close(
        hidden_states(model, adapted, *BATCH), hidden_states(model, base, *BATCH), atol=1e-6
    )

    def loss(adapters):
        return padded.hidden_states(model, attach(lora, base, adapters), *BATCH).sum()

    gradient = jax.jit(jax.grad(loss))(adapters)
    assert np.any(tensors(gradient)["layers", "0", "attention", "query", "lora_up"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_export_merges_the_adapters_and_is_a_whole_model(tiny, tiny_folder, tmp_path, family):
    model, base = tiny(family)
    lora, random = LoRA(rank=2, alpha=3), np.random.default_rng(0)
    adapters = jax.tree.map(
        lambda x: random.normal(0, 0.2, x.shape).astype(np.float32), init_adapters(lora, model, KEY)
    )
    adapted = attach(lora, base, adapters)
    out = save_pretrained(
        tmp_path / "out", Tokenizer(tiny_folder(family)), model, adapted, stop_tokens=(0, 5)
    )

    exported_model, exported = load(out)
    assert exported_model == model
    before, change, after = map(tensors, (base, adapters, exported))
    key = "layers", "1", "attention", "key"
    expected = before[*key, "kernel"] + 1.5 * change[*key, "lora_up"] @ change[*key, "lora_down"]
    np.testing.assert_allclose(after[*key, "kernel"], expected, atol=1e-6)
    chex.assert_trees_all_close(
        hidden_states(model, exported, *BATCH), hidden_states(model, adapted, *BATCH), atol=1e-4
    )
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [0, 5]
    assert Tokenizer(out).has_chat_template


def test_an_export_never_overwrites_the_base(tiny, tiny_folder):
    with pytest.raises(ValueError, match="training started from"):
        save_pretrained(tiny_folder("gpt2"), Tokenizer(tiny_folder("gpt2")), *tiny("gpt2"))


def test_bad_lora_settings_are_named(tiny):
    with pytest.raises(ValueError, match=r"q_proj.*choose from"):
        LoRA(targets="q_proj")
    with pytest.raises(ValueError, match="rank is 0"):
        LoRA(rank=0)
    with pytest.raises(ValueError, match="gpt2 has no such matrix"):
        init_adapters(LoRA(targets="gate"), tiny("gpt2")[0], KEY)


def test_a_merge_in_bfloat16_keeps_changes_far_below_its_precision():
    random = np.random.default_rng(0)
    kernel = jnp.asarray(random.normal(0, 0.02, (256, 256)), jnp.bfloat16)
    up, down = random.normal(0, 1e-4, (256, 4)), random.normal(0, 0.04, (4, 256))

    def change(up):
        weights = {"m": {"kernel": kernel, "lora_up": jnp.array(up), "lora_down": jnp.array(down)}}
        return np.float32(merged(weights, "bfloat16")["m"]["kernel"]) - np.float32(kernel)

    assert not change(0 * up).any()
    assert np.vdot(change(up), up @ down) / np.vdot(up @ down, up @ down) == pytest.approx(1, 0.1)
