"""Writing a policy as a folder that PyTorch transformers opens."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxppo._paths import local_path
from jaxppo.lm import _hub
from jaxppo.lm._architecture import COMPUTE_DTYPES, DECODERS, Architecture, Params
from jaxppo.lm._lora import merged_on_host
from jaxppo.lm._tensor_names import stored_tensor
from jaxppo.lm._tokenizer import Tokenizer

_METADATA = {"format": "pt", "exported_by": "jaxppo"}


def save_pretrained(
    folder: str | os.PathLike[str],
    source: _hub.Source,
    model: Architecture,
    params: Params,
    *,
    stop_tokens: Sequence[int] | None = None,
    dtype: str = "float32",
) -> Path:
    """Writes weights, config, tokenizer and generation config, replacing an earlier export.

    Args:
        folder: where to write; made if need be.
        source: the hub name or folder that `model` came from, for all but the weights.
        params: attached LoRA adapters are merged.
        stop_tokens: those used in training, if not the model's own.
        dtype: "bfloat16" halves the size, and rounds away the smallest of the learned changes.
    """
    folder = local_path(folder, "folder")
    if dtype not in COMPUTE_DTYPES:
        raise ValueError(f"dtype is {dtype!r}; use one of {COMPUTE_DTYPES}.")
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder to export to.")
    if folder.resolve() == Path(source).expanduser().resolve():
        raise ValueError(f"{folder} holds the model that training started from; choose another.")
    if not all(map(_is_export, [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")])):
        raise ValueError(f"{folder} holds a model that jaxppo did not export; choose another.")

    # The stored config is copied, not rewritten, so whichever transformers read it still does.
    config = _hub.read_json(_hub.require_file(source, "config.json"))
    suffix = "LMHeadModel" if model.family == "gpt2" else "ForCausalLM"
    config |= {"architectures": [DECODERS[model.family] + suffix], "dtype": dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = dtype
    tokenizer = Tokenizer(source)
    stored = _hub.find_file(source, "generation_config.json")
    generation = _hub.read_json(stored) if stored else {"bos_token_id": config.get("bos_token_id")}
    generation.pop("_from_model_config", None)  # It would let config.json override the stop tokens.
    generation["eos_token_id"] = list(stop_tokens or tokenizer.stop_tokens()) or None

    folder.mkdir(parents=True, exist_ok=True)
    tensors = checkpoint_tensors(model, params, dtype)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata=_METADATA)
    tokenizer.pretrained.save_pretrained(folder)
    _write_json(folder / "generation_config.json", generation)
    _write_json(folder / "config.json", config)
    return folder


def checkpoint_tensors(
    model: Architecture, params: Params, dtype: str = "float32"
) -> dict[str, np.ndarray]:
    """The parameters under transformers' names and in its layouts."""
    pieces: dict[str, dict[int, np.ndarray]] = {}
    for path, array in merged_on_host(params).items():
        stored = stored_tensor(model, path)
        piece = array.T if stored.transposed else array
        # safetensors writes an array's memory as it lies, which would scramble a transpose.
        contiguous = np.ascontiguousarray(piece, jnp.dtype(dtype))
        pieces.setdefault(stored.name, {})[stored.third or 0] = contiguous
    return {
        name: parts[0] if len(parts) == 1 else np.concatenate([parts[i] for i in range(3)], -1)
        for name, parts in pieces.items()
    }


def _is_export(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() == _METADATA
    except safetensors.SafetensorError:
        return False


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
