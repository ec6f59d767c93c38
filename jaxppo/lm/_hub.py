"""Finding a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import logging
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxppo._paths import local_path

Source = str | os.PathLike[str]
"""A hub name, such as "distilbert/distilgpt2", or a folder."""

_DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES = 256, 4096


def import_transformers() -> ModuleType:
    """Imports transformers without its notice that PyTorch, which we do not need, is missing."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers


def locate(source: Source) -> str:
    """The name under which transformers finds `source`."""
    folder = local_path(source, "model")
    if folder.is_file():
        raise ValueError(f"The model '{source}' is a file; give the folder that holds config.json.")
    return str(folder) if folder.is_dir() else str(source)


def absolute(source: Source) -> str:
    """A name for `source` that holds in any working directory."""
    name = locate(source)
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def find_file(source: Source, filename: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if the model has no such file."""
    name = locate(source)
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename))
    except errors.EntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise FileNotFoundError(
            f"The model '{source}' is neither a folder nor a hub name like 'distilbert/distilgpt2'."
        ) from None
    except errors.HfHubHTTPError as error:
        raise FileNotFoundError(
            f"The model '{source}' is not a folder, and the hub answered "
            f"{error.response.status_code} for its {filename}. Check the name; a private or gated "
            "model needs `hf auth login`."
        ) from error


def require_file(source: Source, filename: str) -> Path:
    path = find_file(source, filename)
    if path is None:
        raise FileNotFoundError(
            f"Found no {filename} for the model '{source}'. Give a folder written by "
            "save_pretrained, or a hub name (which needs a connection the first time)."
        )
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def weight_files(source: Source) -> list[Path]:
    """The model's safetensors file, or all of its shards."""
    if single := find_file(source, "model.safetensors"):
        return [single]
    if index := find_file(source, "model.safetensors.index.json"):
        shards = sorted(set(read_json(index)["weight_map"].values()))
        return [require_file(source, shard) for shard in shards]
    raise FileNotFoundError(
        f"Found no model.safetensors for the model '{source}'. Pickled weights (pytorch_model.bin) "
        "can run code and are not read: save the model again with transformers' save_pretrained."
    )


def digest(source: Source) -> str:
    """Tells one set of weights from another by blocks from all over each file, so it is quick."""
    sampled = hashlib.sha256()
    for path in weight_files(source):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(_DIGEST_BLOCKS):
                file.seek(block * size // _DIGEST_BLOCKS)
                sampled.update(file.read(_DIGEST_BLOCK_BYTES))
    return sampled.hexdigest()
