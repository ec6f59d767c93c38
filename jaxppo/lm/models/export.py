"""Writing a policy as a folder that PyTorch transformers opens."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxppo._common import files as _files
from jaxppo._common import local_path
from jaxppo.lm.data import Tokenizer
from jaxppo.lm.hub import model_files
from jaxppo.lm.models.architecture import COMPUTE_DTYPES, DECODERS, Architecture, Params
from jaxppo.lm.models.lora import merged_on_host
from jaxppo.lm.models.tensor_names import stored_tensor

_METADATA = {"format": "pt", "exported_by": "jaxppo"}
_WEIGHTS = "model.safetensors"
_LIST = "exported_files"
"""In the weights' metadata: the digests under which each other file is jaxppo's to replace."""


def save_pretrained(
    folder: str | os.PathLike[str],
    source: model_files.Source,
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
    if not all(
        map(_export_metadata, [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")])
    ):
        raise ValueError(f"{folder} holds a model that jaxppo did not export; choose another.")
    _files.check_writable(folder)

    # The stored config is copied, not rewritten, so whichever transformers read it still does.
    config = model_files.read_json(model_files.require_file(source, "config.json"))
    suffix = "LMHeadModel" if model.family == "gpt2" else "ForCausalLM"
    config |= {"architectures": [DECODERS[model.family] + suffix], "dtype": dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = dtype
    tokenizer = Tokenizer(source)
    stored = model_files.find_file(source, "generation_config.json")
    generation = (
        model_files.read_json(stored) if stored else {"bos_token_id": config.get("bos_token_id")}
    )
    generation.pop("_from_model_config", None)  # It would let config.json override the stop tokens.
    generation["eos_token_id"] = list(stop_tokens or tokenizer.stop_tokens()) or None

    with _files.scratch_in(folder) as scratch, _files.plainly_named(scratch) as draft:
        tokenizer.pretrained.save_pretrained(draft)
        _files.write_json(draft / "generation_config.json", generation)
        _files.write_json(draft / "config.json", config)
        files = [path for path in sorted(draft.rglob("*")) if path.is_file()]
        new = {path.relative_to(draft).as_posix(): _digest(path) for path in files}
        outdated, edited = _sort_out(folder, new)
        # Both versions are listed, so that a kill among the renames leaves no stranger's file.
        listed = {name: [x[name] for x in (new, outdated) if name in x] for name in new | outdated}
        metadata = _METADATA | {_LIST: json.dumps(listed)}
        tensors = checkpoint_tensors(model, params, dtype)
        safetensors.numpy.save_file(tensors, draft / _WEIGHTS, metadata=metadata)
        for name, warn in edited.items():
            _files.set_aside(folder / name, warn=warn)
        for name in (_WEIGHTS, *new):
            if name == _WEIGHTS or _digest(folder / name) != new[name]:
                (folder / name).parent.mkdir(exist_ok=True)
                (scratch / name).replace(folder / name)
        for name in outdated.keys() - new.keys():  # Such as another model's chat template.
            (folder / name).unlink()
    return folder


def _sort_out(folder: Path, new: dict[str, str]) -> tuple[dict[str, str], dict[str, bool]]:
    """Sorts the files that are in an export's way, and refuses if they are all a user's own.

    Returns the digests of an earlier export's files, and the names of those that may have been
    edited since, with whether that is certain.
    """
    earlier = _export_metadata(folder / _WEIGHTS)
    listed = json.loads(earlier.get(_LIST, "{}"))
    outdated, edited = {}, {}
    for name in new.keys() | listed.keys():
        path = folder / name
        inside = path.parent.resolve().is_relative_to(folder.resolve())
        if not (inside and os.path.lexists(path)) or (digest := _digest(path)) == new.get(name):
            continue
        if digest and digest in listed.get(name, ()):
            outdated[name] = digest
        elif name in new:
            edited[name] = _LIST in earlier  # The first exports had no list.
    if edited and not earlier:
        raise FileExistsError(
            f"{folder} holds {', '.join(sorted(edited))}, which jaxppo did not write and an export "
            "would replace. Choose another folder."
        )
    return outdated, edited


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


def _export_metadata(path: Path) -> dict[str, str]:
    """Empty for anything but exported weights."""
    try:
        with (
            _files.plainly_named(path.parent) as folder,
            safetensors.safe_open(folder / path.name, "numpy") as file,
        ):
            metadata = file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}
    return metadata if _METADATA.items() <= metadata.items() else {}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
