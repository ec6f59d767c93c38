"""Writes a Qwen2 folder with random weights, and makes prompts and a reward for it.

It needs neither JAX nor PyTorch, so both sides get the same files.
"""

import itertools
import json
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_STOP = "<|endoftext|>"


def write(folder, shape, judge=False):
    """A `judge` is a reward model."""
    folder = Path(folder).absolute()
    folder.mkdir()
    config = {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForSequenceClassification" if judge else "Qwen2ForCausalLM"],
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "rope_theta": shape.rope_theta,
        "rms_norm_eps": shape.norm_epsilon,
        "tie_word_embeddings": not judge,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
        **({"id2label": {0: "score"}} if judge else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = _tensors(shape, judge)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _STOP,
        "pad_token": _STOP,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def prompts(count, tokens, shortest=None):
    """Each digit is one token."""
    random = np.random.default_rng(0)
    lengths = random.integers(shortest or tokens, tokens + 1, count)
    return ["".join(random.choice(list(string.digits), length)) for length in lengths]


def early_letters(prompts, completions, **_):
    """A reward that differs between random completions."""
    return [sum("a" <= c <= "m" for c in text) / max(len(text), 1) for text in completions]


def _tensors(shape, judge):
    width, kv_width = shape.width, shape.kv_heads * shape.head_size
    layer = {
        "input_layernorm.weight": [width],
        "post_attention_layernorm.weight": [width],
        "self_attn.o_proj.weight": [width, width],
        "mlp.gate_proj.weight": [shape.mlp_width, width],
        "mlp.up_proj.weight": [shape.mlp_width, width],
        "mlp.down_proj.weight": [width, shape.mlp_width],
    }
    for name, outputs in {"q": width, "k": kv_width, "v": kv_width}.items():
        layer[f"self_attn.{name}_proj.weight"] = [outputs, width]
        layer[f"self_attn.{name}_proj.bias"] = [outputs]
    sizes = {"model.embed_tokens.weight": [shape.vocabulary, width], "model.norm.weight": [width]}
    sizes |= {
        f"model.layers.{i}.{name}": layer[name] for i in range(shape.layers) for name in layer
    }
    sizes |= {"score.weight": [1, width]} if judge else {}

    def draw(seed, name):
        normal = np.random.default_rng(seed).standard_normal(sizes[name], np.float32)
        # At Qwen2.5-0.5B's width, this is the 0.02 with which its training starts.
        normal *= 0.6 / width**0.5
        return (normal + 1 if "norm" in name else normal).astype(ml_dtypes.bfloat16)

    with ThreadPoolExecutor() as threads:
        return dict(zip(sizes, threads.map(draw, itertools.count(), sizes), strict=True))


def _tokenizer(size):
    """Byte-level BPE, as Qwen's is, filled up with runs of letters."""
    runs = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(2))
    single = [_STOP, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = map("".join, itertools.chain.from_iterable(runs))
    merged = list(itertools.islice(words, size - len(single)))
    vocabulary = {token: index for index, token in enumerate([*single, *merged])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
