"""Logits, generation and export against PyTorch transformers."""

import fused_kernel
import jax
import numpy as np
import padded
import pyarrow
import pytest
import torch
import transformers
from datasets import Dataset
from rlhf_runs import PROMPTS, tiny_rlhf, vowels
from tiny_models import MIXED_LAYERS, letter_tokenizer, load, tiny_config

import jaxppo
from jaxppo.cli import main
from jaxppo.lm import LoRA
from jaxppo.lm.data.tokenizer import Tokenizer, pad
from jaxppo.lm.models import head
from jaxppo.lm.models.export import save_pretrained
from jaxppo.lm.models.families import DECODERS
from jaxppo.lm.models.generation import generate
from jaxppo.lm.models.lora import attach, init_adapters

TEXTS = ["the film was", "it is a long way to the cinema, and when we got there it was closed."]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
REAL = {"distilbert/distilgpt2": TEXTS[0], "HuggingFaceTB/SmolLM2-135M-Instruct": CHAT}
REAL["EleutherAI/pythia-70m"] = TEXTS[0]


def rope(kind, **settings):
    if kind != "linear":
        settings["original_max_position_embeddings"] = 32
    common = {"rope_type": kind, "rope_theta": 50.0, "factor": 4.0}
    return {"rope_parameters": common | settings, "head_dim": 16}


LONG_ROPE = {
    "head_dim": 4,
    "partial_rotary_factor": 1.0,
    "original_max_position_embeddings": 96,
    "rope_scaling": {"type": "longrope", "short_factor": [1.1, 3.0], "long_factor": [2.0, 9.0]},
}
TINY = {
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-tied-mqa": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3-biases": ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.01}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    **{name: (name, {}) for name in DECODERS},
    "gemma3-scaled": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "smollm3-window": ("smollm3", MIXED_LAYERS | {"use_sliding_window": True}),
    "longrope": ("phi3", LONG_ROPE),
    "linear": ("llama", rope("linear")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("qwen2", rope("yarn")),
    "yarn-mscale": ("qwen3", rope("yarn", mscale=2.0, mscale_all_dim=0.5, truncate=False)),
    "yarn-factor": ("llama", rope("yarn", attention_factor=0.8, beta_fast=3.0, beta_slow=0.5)),
}


def write_with_torch(folder, family, settings, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny_config(family, **settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Biases start at 0 and norms at 1, which hides faults.
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    letter_tokenizer().save_pretrained(folder)
    return folder


def open_with_torch(source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def assert_same_logits(model, params, source, atol):
    """Ours in a left-padded batch, theirs one row at a time."""
    rows = transformers.AutoTokenizer.from_pretrained(source)(TEXTS).input_ids
    tokens, mask = pad(rows, max(map(len, rows)) + 1, left=True)
    hidden = jax.jit(padded.hidden_states, static_argnums=0)(model, params, tokens, mask)
    ours, theirs = np.asarray(head.logits(model, params, hidden)), open_with_torch(source)
    for index, row in enumerate(rows):
        expected = theirs(torch.tensor([row])).logits[0].detach().numpy()
        # Pythia's logits pass 1,000, and a small one is a sum of terms of that size.
        rounding = max(atol, 1e-5 * np.abs(expected).max())
        np.testing.assert_allclose(ours[index, mask[index]], expected, rtol=1e-5, atol=rounding)


def adapted(model, params, scale):
    lora, random = LoRA(rank=2), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_adapters(lora, model, jax.random.key(0)))
    adapters = jax.tree.map(lambda x: random.normal(0, scale, x.shape).astype(np.float32), shapes)
    return attach(lora, params, adapters)


@pytest.mark.parametrize("name", TINY)
def test_tiny_logits_and_export(tmp_path, name):
    source = write_with_torch(tmp_path / "source", *TINY[name])
    model, params = load(source)
    assert_same_logits(model, params, source, 1e-4)
    params = adapted(model, params, 0.05)
    out = save_pretrained(tmp_path / "out", Tokenizer(source), model, params)
    assert_same_logits(model, params, out, 1e-4)


@pytest.mark.parametrize("path", ["cpu", "fused"])
@pytest.mark.parametrize("name", ["qwen2-window", "gemma3-scaled", "smollm3-window", "gpt_neox"])
def test_decoded_log_probs_with_refills_and_adapters(tmp_path, name, path):
    source = write_with_torch(tmp_path / "source", *TINY[name])
    model, params = load(source)
    params = adapted(model, params, 0.05)
    theirs = open_with_torch(save_pretrained(tmp_path / "out", Tokenizer(source), model, params))
    prompts = [list(range(1, 1 + n)) for n in (1, 9, 2, 4, 7)]
    options = {"max_new_tokens": 12, "stop_tokens": (3, 4), "batch_size": 2}
    with fused_kernel.on(path):
        out, _ = generate(model, params, *pad(prompts, 9, left=True), jax.random.key(0), **options)
    for prompt, tokens, log_prob, length in zip(
        prompts, out.tokens.tolist(), np.asarray(out.log_prob), out.length.tolist(), strict=True
    ):
        logits = theirs(torch.tensor([prompt + tokens[: length - 1]])).logits[0, -length:]
        expected = logits.log_softmax(-1).detach().numpy()[range(length), tokens[:length]]
        np.testing.assert_allclose(log_prob[:length], expected, atol=2e-4)


def test_sharded_bfloat16_in_and_bfloat16_out(tmp_path):
    source = write_with_torch(tmp_path / "source", "qwen2", {}, torch.bfloat16, max_shard_size=4000)
    assert len(list(source.glob("*.safetensors"))) > 1
    model, params = load(source)
    assert_same_logits(model, params, source, 1e-4)
    out = save_pretrained(tmp_path / "out", Tokenizer(source), model, params, dtype="bfloat16")
    assert_same_logits(model, params, out, 1e-4)


@pytest.mark.parametrize("name", REAL)
def test_real_logits_greedy_text_and_export(tmp_path, name):
    model, params = load(name)
    assert_same_logits(model, params, name, 1e-3)

    params = adapted(model, params, 0.003)
    out = save_pretrained(tmp_path, Tokenizer(name), model, params)
    assert_same_logits(model, params, out, 1e-3)

    tokenizer, their_tokenizer = Tokenizer(name), transformers.AutoTokenizer.from_pretrained(out)
    prompts = tokenizer.encode_prompts([REAL[name]], 64)
    options = {"max_new_tokens": 16, "temperature": 0.0, "stop_tokens": tokenizer.stop_tokens()}
    ours = generate(model, params, prompts.tokens, prompts.mask, jax.random.key(0), **options)[0]
    if REAL[name] is CHAT:
        ids = their_tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    else:
        ids = their_tokenizer.encode(REAL[name])
    theirs = open_with_torch(out).generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)
    assert ours.tokens[ours.mask].tolist() == theirs[0, len(ids) :].tolist()


@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_a_trained_runs_export_and_a_real_dataset(tmp_path, lora):
    def right_column(prompts, completions, size):
        assert size == [len(chat[0]["content"]) for chat in prompts]
        return vowels(prompts, completions)

    rows = [{"messages": [{"role": "user", "content": t}], "size": len(t)} for t in PROMPTS[:4]]
    # With pyarrow 27, datasets 5.2 fails to hash an in-memory table, so it is given a fingerprint.
    dataset = Dataset(pyarrow.Table.from_pylist(rows), fingerprint="rows")
    source = write_with_torch(tmp_path / "source", "qwen2", {})
    config = tiny_rlhf(source, prompts=dataset, reward=right_column, lora=lora)
    jaxppo.train(config.replace(run_dir="run", iterations=1))
    agent = jaxppo.train(config.replace(run_dir="run")).agent
    assert len(agent.generate(config.prompts)) == 4
    assert main(["export", "run", "out"]) == 0

    base = load(source)[1]
    model, trained = agent._sampler.policy.model, agent.params["actor"]
    assert_same_logits(model, attach(lora, base, trained) if lora else trained, "out", 1e-4)
    with pytest.raises(AssertionError):
        assert_same_logits(model, base, "out", 1e-2)
