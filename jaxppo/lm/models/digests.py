"""Digests of a model, by which a run knows it again wherever its files are.

Runs store them, so what goes into one must never change: add another instead.
"""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxppo.lm.data import Tokenizer
from jaxppo.lm.hub import find_adapter, model_files
from jaxppo.lm.models.architecture import Architecture

_BLOCKS, _BLOCK_BYTES = 256, 4096


def of_model(role: str, model: Architecture, tokenizer: Tokenizer) -> dict[str, str]:
    """Returns a model's digests, each under the name by which an error calls it."""
    return {
        role: of_sample(tokenizer.source),
        f"{role}'s weights": of_weights(tokenizer.source),
        f"{role}'s config": _of_architecture(model),
        f"{role}'s tokenizer": of_tokenizer(tokenizer),
    }


def check_same_weights(stored: Mapping[str, str], source: model_files.Source, advice: str) -> None:
    """Refuses a `source` whose weights do not match the digests that a run has `stored`."""
    whole = stored.get("model's weights")
    if (of_weights if whole else of_sample)(source) != (whole or stored["model"]):
        raise ValueError(
            f"The weights of '{source}' are not those that the run started from. {advice}"
        )


def of_sample(source: model_files.Source) -> str:
    """Hashes blocks from all over the weights, which is all that the first runs stored."""
    if model_files.snapshot(source).base:
        return ""  # None of those had a run or an adapter alone for its model.
    sampled = hashlib.sha256()
    for path in model_files.weight_files(source):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(_BLOCKS):
                file.seek(block * size // _BLOCKS)
                sampled.update(file.read(_BLOCK_BYTES))
    return sampled.hexdigest()


def of_weights(source: model_files.Source) -> str:
    """Hashes every byte of the weights, an adapter's too."""
    model = model_files.snapshot(source)
    if model.run:
        assert model.base
        below = of_weights(model.base) if model.run.lora_scale else None
        return _of_data([model.run.checksums(), model.run.lora_scale, below])
    paths, scaling = [] if model.base else model_files.weight_files(source), []
    if adapter := find_adapter(source):
        paths.append(adapter.weights)
        scaling = [adapter.config.get(x) for x in ("lora_alpha", "alpha_pattern", "use_rslora")]
        if tokens := adapter.config.get("trainable_token_indices"):
            scaling.append(tokens)
    with ThreadPoolExecutor() as threads:
        own = [list(threads.map(_of_file, paths)), scaling]
    return _of_data([*own, of_weights(model.base)] if model.base else own)


def of_tokenizer(tokenizer: Tokenizer) -> str:
    """Hashes what a tokenizer does, because its files differ with the version that saved them."""
    pretrained = tokenizer.pretrained
    sample = pretrained.encode("A tokenizer's test: 12345  Café\n日本語.", verbose=False)
    return _of_data([pretrained.get_vocab(), pretrained.chat_template, sample])


def _of_architecture(model: Architecture) -> str:
    """Hashes the settings that can change while the weights still fit."""
    rope = model.rope and [f"{x:.4g}" for x in (*model.rope.frequencies, model.rope.amplitude)]
    sizes = [model.layers, model.heads, model.kv_heads]
    settings = [model.family, sizes, model.activation, model.norm_epsilon, model.labels, rope]
    windows = [spec.window for spec in model.attention_specs]
    return _of_data(settings + windows * any(windows))


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _of_data(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
