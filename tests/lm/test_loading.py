import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import load, write_config

from jaxppo.lm.models.architecture import read_architecture
from jaxppo.lm.models.weights import parameter_shapes


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")


def test_shapes_come_from_the_config_alone(tmp_path):
    sizes = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
    shapes = parameter_shapes(read_architecture(write_config(tmp_path, "gpt2", **sizes)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 124_439_808  # GPT-2's count.


def test_bfloat16_shards_without_the_trunk_prefix_load_as_float32(folder, tiny):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors = {k.removeprefix("transformer."): v.astype(jnp.bfloat16) for k, v in tensors.items()}
    tensors["h.0.attn.bias"] = np.ones((1, 1, 4, 4), bool)
    shard_of = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    original = jax.device_get(tiny("gpt2")[1])
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), original)
    chex.assert_trees_all_equal(jax.device_get(load(folder)[1]), rounded, strict=True)


def test_rope_settings_are_read_from_the_older_spelling_too(tmp_path):
    old = {"rope_theta": 16.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    rope = read_architecture(write_config(tmp_path, "llama", **old)).rope
    assert rope.frequencies == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 16])


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"model_type": "mamba"}, "model_type='mamba'"),
        ("bert", {}, "model_type='bert'"),
        ("llama", {"architectures": ["LlamaWithGates"]}, "LlamaWithGates"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, family, settings, named):
    with pytest.raises(ValueError, match=named):
        read_architecture(write_config(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("transformer.ln_f.bias", None, "lack transformer.ln_f.bias"),
        ("transformer.ln_f.bias", np.zeros(3, np.float32), r"shape \[3\].*calls for \[16\]"),
        ("transformer.ln_f.bias", np.zeros(16, np.int8), "stored as I8"),
        ("lm_head.weight", np.zeros((33, 16), np.float32), "tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(folder, name, tensor, message):
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_missing_damaged_and_pickled_files_are_explained(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights"):
        load(folder)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub name"):
        load(folder / "typo")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load(folder.parent)
