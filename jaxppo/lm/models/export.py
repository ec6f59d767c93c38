"""Writing a model as a folder that PyTorch transformers opens."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxppo._utils import files as _files
from jaxppo._utils.files import local_path
from jaxppo.lm.data import Tokenizer
from jaxppo.lm.hub import model_files, stored_config
from jaxppo.lm.models.architecture import COMPUTE_DTYPES, Architecture, Params, read_config
from jaxppo.lm.models.families import FAMILIES
from jaxppo.lm.models.lora import merged_on_host
from jaxppo.lm.models.tensor_names import stored_tensor

_METADATA = {"format": "pt", "exported_by": "jaxppo"}
_WEIGHTS = "model.safetensors"
_NEW_PAD_TOKEN = "<|pad|>"
_LIST = "exported_files"
"""In the weights' metadata: the digests under which each other file is jaxppo's to replace."""


def save_pretrained(
    folder: str | os.PathLike[str],
    tokenizer: Tokenizer,
    model: Architecture,
    params: Params,
    *,
    stop_tokens: Sequence[int] | None = None,
    dtype: str = "float32",
    config_changes: Mapping[str, Any] | None = None,
) -> Path:
    """Writes weights, config, tokenizer and generation config, replacing an earlier export.

    Args:
        folder: where to write; made if need be.
        tokenizer: its source gives all but the weights.
        params: attached LoRA adapters are merged.
        stop_tokens: those used in training, if not the model's own.
        dtype: "bfloat16" halves the size, and rounds away the smallest of the learned changes.
        config_changes: what training has changed in config.json.
    """
    if dtype not in COMPUTE_DTYPES:
        raise ValueError(f"dtype is {dtype!r}; use one of {COMPUTE_DTYPES}.")
    path = checked_folder(folder, tokenizer.source, _WEIGHTS)
    # The stored config is copied, not rewritten, so whichever transformers read it still does.
    config = stored_config(tokenizer.source) | dict(config_changes or {})
    config |= {"architectures": [FAMILIES[model.family].classes[model.head]], "dtype": dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = dtype
    settings, pretrained = {"config.json": config}, tokenizer.for_export()
    if model.head == "score" and model.is_decoder:
        config.setdefault("pad_token_id", read_config(tokenizer.source, "none").pad_token_id)
        pretrained = padding_with(tokenizer, config["pad_token_id"])
        if pretrained.pad_token_id is not None:
            config["pad_token_id"] = pretrained.pad_token_id
        if (new_rows := config["pad_token_id"] + 1 - model.vocab_size) > 0:
            config["vocab_size"] = model.vocab_size + new_rows
            params = params | {"embedding": np.pad(params["embedding"], [(0, new_rows), (0, 0)])}
    if model.head == "language":
        stored = model_files.find_file(tokenizer.source.root, "generation_config.json")
        start = {"bos_token_id": config.get("bos_token_id")}
        generation = model_files.read_json(stored) if stored else start
        generation.pop("_from_model_config", None)  # config.json would override the stop tokens.
        generation["eos_token_id"] = list(stop_tokens or tokenizer.stop_tokens()) or None
        settings["generation_config.json"] = generation
    return write(path, pretrained, settings, _WEIGHTS, checkpoint_tensors(model, params, dtype))


def may_end_a_text(tokenizer: Tokenizer, token: int | None) -> bool:
    """Returns whether `token` is an end token, or one that the chat template writes."""
    pretrained = tokenizer.pretrained
    if token is None or not 0 <= token < len(pretrained):
        return False
    text = pretrained.convert_ids_to_tokens(token)
    return token in tokenizer.stop_tokens() or text in str(pretrained.chat_template or "")


def padding_with(tokenizer: Tokenizer, token: int | None) -> Any:
    """Copies transformers' tokenizer, and makes it pad with the `token` that training skipped.

    transformers reads a decoder's score at the last token that is not its config's pad token. So
    that token decides what is scored, and the tokenizer has to pad with no other.
    If training skipped none, it pads with one that ends no text. That may be new to the model.
    """
    pretrained = tokenizer.for_export()
    if token in pretrained.added_tokens_decoder:
        pretrained.pad_token = pretrained.convert_ids_to_tokens(token)
    elif token is not None and 0 <= token < len(pretrained):
        pretrained.pad_token = None  # As a special token, an ordinary one would split texts anew.
    elif pretrained.pad_token is None or may_end_a_text(tokenizer, pretrained.pad_token_id):
        pretrained.add_special_tokens({"pad_token": _NEW_PAD_TOKEN})
    return pretrained


def checked_folder(
    given: str | os.PathLike[str], source: model_files.Snapshot, weights: str
) -> Path:
    """Refuses a folder in which the file `weights` would harm or mix with another model."""
    folder = local_path(given, "folder")
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder to export to.")
    if any(folder.resolve() == layer.folder.resolve() for layer in source.layers):
        raise ValueError(f"{folder} holds the model that training started from; choose another.")
    present = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")]
    if not all(map(_export_metadata, present)):
        raise ValueError(f"{folder} holds a model that jaxppo did not export; choose another.")
    if any(path.name != weights for path in present):
        raise ValueError(
            f"{folder} holds {present[0].name}, and transformers would apply an adapter on top of "
            "merged weights. Give each a folder of its own."
        )
    _files.check_writable(folder)
    return folder


def write(
    folder: Path,
    tokenizer: Any,
    settings: Mapping[str, Any],
    weights: str,
    tensors: dict[str, np.ndarray],
    notes: Mapping[str, str] | None = None,
) -> Path:
    """Replaces an earlier export by a tokenizer, JSON files, and `tensors` as file `weights`."""
    with _files.scratch_in(folder) as scratch, _files.plainly_named(scratch) as draft:
        tokenizer.save_pretrained(draft)
        for name, content in settings.items():
            _files.write_json(draft / name, content)
        files = [path for path in sorted(draft.rglob("*")) if path.is_file()]
        new = {path.relative_to(draft).as_posix(): _digest(path) for path in files}
        outdated, edited = _classify_files(folder, weights, new)
        # Both versions are listed, so that a kill among the renames leaves no unlisted file.
        listed = {name: [x[name] for x in (new, outdated) if name in x] for name in new | outdated}
        metadata = {**_METADATA, **(notes or {}), _LIST: json.dumps(listed)}
        safetensors.numpy.save_file(tensors, draft / weights, metadata=metadata)
        _files.sync_tree(scratch)
        for name, warn in edited.items():
            _files.set_aside(folder / name, warn=warn)
        for name in (weights, *new):
            if name == weights or _digest(folder / name) != new[name]:
                (folder / name).parent.mkdir(exist_ok=True)
                (scratch / name).replace(folder / name)
        _files.sync(*{folder, *((folder / name).parent for name in new)})
        for name in outdated.keys() - new.keys():  # Such as another model's chat template.
            (folder / name).unlink()
    return folder


def _classify_files(
    folder: Path, weights: str, new: dict[str, str]
) -> tuple[dict[str, str], dict[str, bool]]:
    """Sorts the files that are in an export's way, and refuses if they are all a user's own.

    Returns the digests of an earlier export's files, and the names of those that may have been
    edited since, with whether that is certain.
    """
    earlier = _export_metadata(folder / weights)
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
    """Returns the parameters under transformers' names and in its layouts."""
    tensors: dict[str, np.ndarray] = {}
    for path, array in merged_on_host(model, params).items():
        stored = stored_tensor(model, path)
        whole = stored.spread(array).T if stored.transposed else stored.spread(array)
        # safetensors writes an array's memory as it lies, which would scramble a transpose.
        whole = np.ascontiguousarray(whole, jnp.dtype(dtype))
        tensors[stored.name] = tensors[stored.name] + whole if stored.name in tensors else whole
    return tensors


def _export_metadata(path: Path) -> dict[str, str]:
    """Reads the metadata of exported weights, and returns none for any other file."""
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
