"""Expands a grid of values into named configs."""

import collections
import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxppo._common import changed, value_at
from jaxppo._configs import Settings

Grid: TypeAlias = Mapping[str, Iterable[Any] | Mapping[str, Any]]

MAX_MEMBERS = 10_000
_MAX_NAME = 120
_MAX_ITEMS = 16  # Longer lists, such as demonstrations, are not spelled out.
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")


class Point(NamedTuple):
    """One combination of a grid's values."""

    name: str
    """Its folder. It depends on the labels alone, so that a grid can grow or be reordered."""
    labels: dict[str, str]
    config: Settings

    @property
    def values(self) -> dict[str, Any]:
        return {path: value_at(self.config, path) for path in self.labels}


def expand(config: Settings, grid: Grid) -> list[Point]:
    """Returns every combination, checked. Seeds change fastest, and then the last field."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f'grid is {grid!r}; give fields and values, as in {{"seed": range(8)}}.')
    axes = {path: _axis(path, grid[path]) for path in sorted(grid, key=lambda p: p == "seed")}
    if (size := math.prod(map(len, axes.values()))) > MAX_MEMBERS:
        raise ValueError(f"The grid has {size:,} members; the limit is {MAX_MEMBERS:,}.")
    points = []
    for combination in itertools.product(*axes.values()):
        labels = dict(zip(axes, combination, strict=True))
        try:
            member = changed(config, {path: axes[path][text] for path, text in labels.items()})
        except (ValueError, TypeError) as error:
            raise ValueError(f"In the grid, at {caption(labels)}: {error}") from None
        points.append(Point(_folder_name(labels), labels, member))
    return points


def caption(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{path}={text}" for path, text in labels.items())


def label(value: Any) -> str:
    """A short text for a value, the same however a number is spelled."""
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        if value.size > _MAX_ITEMS:
            return f"{len(value)} items"
        value = np.asarray(value).tolist()
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e16:
            return str(int(value))
        return str(float(str(np.float32(value))))  # Training sees no more digits than these.
    if value is None or isinstance(value, int | str | os.PathLike):
        return str(value)
    if type(value) in (list, tuple):
        if len(value) > _MAX_ITEMS:
            return f"{len(value)} items"
        return f"[{', '.join(map(label, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(map(str, value))}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {f: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        shown = {f.name: label(x) for f, x in parts.items() if label(x) != label(f.default)}
        return type(value).__name__ + (f"({caption(shown)})" if shown else "")
    return getattr(value, "__name__", type(value).__name__)


def _axis(path: Any, given: Any) -> dict[str, Any]:
    """Returns one field's values by label."""
    if not isinstance(path, str):
        raise ValueError(f"The grid has the key {path!r}; use a field's name.")
    if path == "run_dir":
        raise ValueError("run_dir cannot be swept: each member gets a folder inside it.")
    single = isinstance(given, str | bytes) or getattr(given, "shape", None) == ()
    if single or not isinstance(given, Iterable):
        raise ValueError(f"grid[{path!r}] is {given!r}, but must be a list, such as [{given!r}].")
    named = isinstance(given, Mapping)
    source = given.values() if isinstance(given, Mapping) else given
    values = list(itertools.islice(source, MAX_MEMBERS + 1))
    if not 0 < len(values) <= MAX_MEMBERS:
        amount = "too many values" if values else "no values"
        raise ValueError(f"grid[{path!r}] has {amount}; give from 1 to {MAX_MEMBERS:,}.")
    labels = [label(x) for x in (given if named else values)]
    uses = collections.Counter(labels)
    axis = {}
    for position, (text, value) in enumerate(zip(labels, values, strict=True), 1):
        if uses[text] > 1 and _is_plain(value):
            raise ValueError(f"grid[{path!r}] has {text} twice; give each value once.")
        # Schedules and optimisers have no names of their own.
        axis[f"{text}-{position}" if uses[text] > 1 else text] = value
    return axis


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MAX_ITEMS and all(map(_is_plain, value))
    is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return is_number or value is None or isinstance(value, str | os.PathLike)


def _folder_name(labels: Mapping[str, str]) -> str:
    order = sorted(labels, key=lambda path: (path == "seed", path))
    name = ",".join(f"{_safe(path)}={_safe(labels[path])}" for path in order)
    return name if len(name) <= _MAX_NAME else f"{name[:_MAX_NAME]}-{_digest(name)}"


def _safe(text: str) -> str:
    """Keeps what any file system allows, and adds a digest if that loses something."""
    kept = _UNSAFE.sub("_", text)
    return text if kept == text else f"{kept.strip('_')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
