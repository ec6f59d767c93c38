"""Each run is compiled once, so each test checks waits, collectives and memory together."""

import collections
import math

import h100
import h100_language
import hlo
import jax
import pytest
from language_shapes import large_run, write_shape
from tiny_models import word_tokenizer, write_config

import jaxppo
from jaxppo import lm

LLAMA = "Llama-3.2-1B"
# The full depth takes a minute to compile, and the layers are all alike.
SHALLOW = {"num_hidden_layers": 2}


def fused_kernels(program):
    return sum("__cudnn$fmha" in x.line for x in hlo.operations(program) if x.kind == "custom-call")


def gathered(program, *, decoding=False):
    """The numbers that a device receives from gathers of matrices, by the matrix's size."""
    counts = collections.Counter()
    for x in hlo.collectives(hlo.operations(program)):
        in_a_step = None in x.loops and "jit(_layer)" not in x.line  # That is the prefill's.
        if x.kind.startswith("all-gather") and (in_a_step or not decoding):
            results = x.shapes[len(x.shapes) // 2 :] if x.kind.endswith("-start") else x.shapes
            for kind, shape in results:
                if len(shape) == 2 and kind != "s32":
                    counts[math.prod(shape)] += x.times
    return counts


def checked(config, *, fused=True):
    built = h100_language.programs(config, fused=fused)
    # Each wait is for a loop over parts, tokens, gradient steps or the head's blocks: none is a
    # layer's, and a decoded token has only its own loop's.
    programs = built.generation, built.scoring, built.update
    generation, scoring, update = (hlo.waits(hlo.operations(x)) for x in programs)
    refills = bool(config.generation_batch_size)
    assert len(generation) <= 7 and max(len(x.loops) for x in generation) == refills
    assert len(scoring) <= 3 and len(update) <= 5
    assert [bool(fused_kernels(x)) for x in programs] == [fused] * 3
    with h100_language.attention(fused=fused), h100.machine(config.devices):
        assert 1 <= sum(jaxppo.dry_run(config).values()) / built.peak <= 1.25
    if config.devices == 1:
        assert not hlo.collectives([y for x in programs for y in hlo.operations(x)])
    return built


def check_gathers(built, config):
    """A part gathers a layer's matrices forwards and backwards, and the head once."""
    model = built.variables.frozen["reference"]
    matrices = [x.size for x in jax.tree.leaves(model["layers"]) if x.ndim == 2]
    expected = collections.Counter([*matrices, *matrices, model["embedding"].size])
    large = {size: n for size, n in gathered(built.update).items() if size >= min(matrices)}
    assert large == expected

    # A decoded token moves its rows' activations, and no matrix.
    widest = max(max(x.shape) for x in jax.tree.leaves(model["layers"]))
    assert max(gathered(built.generation, decoding=True)) <= config.batch_size * widest


def test_all_weights_on_one_card(tmp_path):
    checked(large_run(write_shape(tmp_path, LLAMA), 1))


def test_all_weights_split_over_eight_cards(tmp_path):
    config = large_run(write_shape(tmp_path, LLAMA), 8)
    check_gathers(checked(config), config)


def test_lora_on_one_card_without_cudnn(tmp_path):
    checked(large_run(write_shape(tmp_path, LLAMA, **SHALLOW), 1, lora=lm.LoRA()), fused=False)


def test_lora_with_a_frozen_untied_head_and_another_vocabulary_on_eight_cards(tmp_path):
    changes = {"vocab_size": 50_257, "tie_word_embeddings": False, **SHALLOW}
    config = large_run(write_shape(tmp_path, LLAMA, **changes), 8, lora=lm.LoRA())
    check_gathers(checked(config), config)


def test_groups_with_refills_on_eight_cards(tmp_path):
    fields = {"algorithm": "grpo", "group_size": 8, "batch_size": 512, "generation_batch_size": 128}
    config = large_run(write_shape(tmp_path, LLAMA, **SHALLOW), 8, **fields)
    check_gathers(checked(config), config)


def test_two_copies_of_split_weights_without_remat(tmp_path):
    model = write_shape(tmp_path, "Qwen2.5-0.5B", tie_word_embeddings=False, **SHALLOW)
    config = large_run(model, 8, 100, model_shards=4, remat=False, batch_size=32)
    check_gathers(checked(config), config)


@pytest.mark.parametrize(
    ("stage", "devices", "fields"),
    [("sft", 1, {}), ("dpo", 8, {"lora": lm.LoRA()}), ("reward", 8, {})],
)
def test_a_supervised_stage_with_a_sliding_window(stage, devices, fields, tmp_path):
    model = write_shape(tmp_path, LLAMA, **SHALLOW, model_type="mistral", sliding_window=256)
    config = lm.STAGES[stage](
        model=model,
        data=[{"prompt": "a" * 400, "chosen": "b" * 600, "rejected": "c"}],
        batch_size=16 * devices,
        dtype="bfloat16",
        devices=devices,
        model_shards=devices,
        quiet=True,
        **fields,
    )
    program = h100_language.stage_update(config)
    most = 1.7 if stage == "reward" else 1.4  # Without a head, two layers' count is high.
    assert fused_kernels(program) and len(hlo.waits(hlo.operations(program))) <= 5
    with h100_language.attention(fused=True), h100.machine(devices):
        assert 1 <= sum(jaxppo.dry_run(config).values()) / h100.bytes_needed(program) <= most


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_split_reward_model_gets_the_fused_kernel(family, tmp_path):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 30_522}
    judge = write_config(tmp_path / "judge", family, ["score"], **sizes)
    word_tokenizer().save_pretrained(judge)
    reward = lm.RewardModel(judge, dtype="bfloat16", batch_size=12)
    program = h100_language.reward_program(
        large_run(write_shape(tmp_path, LLAMA), 8, reward=reward)
    )
    assert fused_kernels(program) == 2
    assert not hlo.waits(hlo.operations(program))
