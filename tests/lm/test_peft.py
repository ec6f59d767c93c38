"""An adapter beside the weights. `tests/parity` holds the same to peft's own results."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_models import load

from jaxppo.lm.data import TokenizationSettings
from jaxppo.lm.models import digests, weights

MODULE = "base_model.model.transformer.h.0.mlp.c_fc"
DOWN, UP = np.arange(64, dtype="f").reshape(4, 16), np.arange(256, dtype="f").reshape(64, 4)
FACTORS = {f"{MODULE}.lora_A.weight": DOWN, f"{MODULE}.lora_B.weight": UP}


def adapted(base, tensors=FACTORS, **settings):
    folder = Path(shutil.copytree(base, "adapted"))
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": "org/base"}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"mlp.c_fc": 2}}, 0.5)],
)
def test_its_factors_are_added_and_its_head_replaces_the_models(judge, settings, scale):
    head = {"base_model.model.score.weight": np.ones((1, 16), "f")}
    folder = adapted(judge, FACTORS | head, **settings)
    before, after = (load(x, head="score")[1] for x in (judge, folder))
    kernels = [weights.tensors(x)["layers", "0", "mlp", "up", "kernel"] for x in (before, after)]
    np.testing.assert_allclose(kernels[1], kernels[0] + scale * UP @ DOWN, rtol=1e-6)
    assert (after["score"]["kernel"] == 1).all()
    assert digests.of_weights(folder) != digests.of_weights(judge)


def test_runs_that_stored_no_tokenization_settings_ignore_the_adapter(judge):
    source = TokenizationSettings.from_record({}).open(adapted(judge))
    chex.assert_trees_all_equal(*(load(x, head="score")[1] for x in (source, judge)))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({}, {"base_model.model.transformer.wte.lora_embedding_A": DOWN}, "lora_embedding_A"),
        ({}, {f"{MODULE}.lora_B.weight": UP[:3]}, "for another model"),
    ],
)
def test_what_cannot_be_applied_is_refused(judge, settings, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(adapted(judge, FACTORS | tensors, **settings), head="score")


def test_an_adapter_alone_is_read_onto_the_base_that_it_names(judge):
    folder = adapted(judge, base_model_name_or_path=str(judge))
    beside = load(folder, head="score")[1]
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    chex.assert_trees_all_equal(load(folder, head="score")[1], beside)
    for base, message in {
        "/moved/base": "trained from, '/moved/base'",
        "adapted": "itself",
    }.items():
        (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            load(folder)
