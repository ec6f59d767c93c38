"""Checkpoints with one file for each part, for the members of a sweep.

orbax takes a tenth of a second and some twenty files for even the smallest checkpoint. That is
most of the time of a sweep with thousands of members, whose arrays are on the host already.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

_NOTES = "notes.json"


def holds(folder: Path) -> bool:
    return _file(folder, "weights").exists()


def save(folder: Path, parts: Mapping[str, Mapping[str, Any]], notes: Mapping[str, Any]) -> None:
    folder.mkdir()
    for part, arrays in parts.items():
        on_host = {name: np.asarray(array) for name, array in arrays.items()}
        _file(folder, part).write_bytes(serialization.msgpack_serialize(on_host, in_place=True))
    (folder / _NOTES).write_text(json.dumps(dict(notes)) + "\n", encoding="utf-8")


def notes(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _NOTES).read_bytes())


def arrays(folder: Path, part: str) -> Any:
    return serialization.msgpack_restore(_file(folder, part).read_bytes())


def place(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    # A copy, because a CPU may adopt the memory, which training then overwrites.
    return jax.make_array_from_callback(array.shape, like.sharding, lambda at: np.array(array[at]))


def _file(folder: Path, part: str) -> Path:
    return folder / f"{part}.msgpack"
