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

from jaxppo._config.description import is_passed_on
from jaxppo._config.overrides import changed, has_fields, is_within, value_at
from jaxppo._config.settings import Settings
from jaxppo._utils.messages import shown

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
    unnamed: frozenset[str] = frozenset()
    """The paths whose labels do not identify their values, such as schedules."""

    @property
    def values(self) -> dict[str, Any]:
        return {path: value_at(self.config, path) for path in self.labels}

    def relabelled(self, labels: Mapping[str, str]) -> "Point":
        labels = self.labels | dict(labels)
        return self._replace(name=_folder_name(labels), labels=labels)


def expand(config: Settings, grid: Grid) -> list[Point]:
    """Returns every combination, checked. Seeds change fastest, and then the last field."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(
            f'grid is {shown(grid)}; give fields and values, as in {{"seed": range(8)}}.'
        )
    found: dict[str, dict[str, _Value]] = {}
    for path in sorted(grid, key=str):  # A nested config comes before its own fields.
        found[path] = _axis(config, path, grid[path], found)
    axes = {path: found[path] for path in sorted(grid, key=lambda p: p == "seed")}
    if (size := math.prod(map(len, axes.values()))) > MAX_MEMBERS:
        raise ValueError(f"The grid has {size:,} members; the limit is {MAX_MEMBERS:,}.")
    points = []
    for combination in itertools.product(*axes.values()):
        labels = dict(zip(axes, combination, strict=True))
        try:
            member = changed(config, {path: axes[path][x].value for path, x in labels.items()})
        except (ValueError, TypeError) as error:
            raise ValueError(f"In the grid, at {caption(labels)}: {error}") from None
        unnamed = frozenset(path for path, x in labels.items() if not axes[path][x].is_named)
        points.append(Point(_folder_name(labels), labels, member, unnamed))
    return points


def setting_of(point: Point) -> tuple[str, ...]:
    """Members for which this is equal differ only in their seeds."""
    return tuple(text for path, text in point.labels.items() if path != "seed")


def caption(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{path}={text}" for path, text in labels.items())


def label(value: Any, private: bool = False) -> str:
    """Returns a short text for a value, the same however a number is spelled.

    `private` is for what goes to a user's code, whose texts are not shown.
    """
    if private and isinstance(value, str | os.PathLike | Mapping):
        return "dict" if isinstance(value, Mapping) else "text"
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        if value.size > _MAX_ITEMS:
            return f"{len(value)} items"
        value = np.asarray(value).tolist()
        return label(value, private)
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e16:
            return str(int(value))
        return str(float(str(np.float32(value))))  # Training sees no more digits than these.
    if value is None or isinstance(value, int | str | os.PathLike):
        return str(value)
    if _is_list(value):
        if len(value) > _MAX_ITEMS:
            return f"{len(value)} items"
        return f"[{', '.join(label(x, private) for x in value)}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(map(str, value))}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {f: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        chosen = {
            f.name: label(x, is_passed_on(value, f))
            for f, x in parts.items()
            if label(x) != label(f.default)
        }
        return type(value).__name__ + (f"({caption(chosen)})" if chosen else "")
    return getattr(value, "__name__", type(value).__name__)


class _Value(NamedTuple):
    value: Any
    is_named: bool


def _axis(
    config: Settings, path: Any, given: Any, others: Mapping[str, Mapping[str, _Value]]
) -> dict[str, _Value]:
    """Returns one field's values by label."""
    if not isinstance(path, str):
        raise ValueError(f"The grid has the key {path!r}; use a field's name.")
    if path == "run_dir":
        raise ValueError("run_dir cannot be swept: each member gets a folder inside it.")
    private = _is_passed_on(config, path) or any(
        _is_passed_on(part.value, path.removeprefix(f"{outer}."))
        for outer, parts in others.items()
        if is_within(path, outer)
        for part in parts.values()
    )
    single = isinstance(given, str | bytes) or getattr(given, "shape", None) == ()
    if single or not isinstance(given, Iterable):
        text = label(given, True) if private else shown(given)
        raise ValueError(f"grid[{path!r}] is {text}, but must be a list, such as [{text}].")
    named = isinstance(given, Mapping)
    source = given.values() if isinstance(given, Mapping) else given
    values = list(itertools.islice(source, MAX_MEMBERS + 1))
    if not 0 < len(values) <= MAX_MEMBERS:
        amount = "too many values" if values else "no values"
        raise ValueError(f"grid[{path!r}] has {amount}; give from 1 to {MAX_MEMBERS:,}.")
    labels = list(map(label, given)) if named else [label(x, private) for x in values]
    uses = collections.Counter(labels)
    axis = {}
    for position, (text, value) in enumerate(zip(labels, values, strict=True), 1):
        label_is_exact = _is_plain(value) and label(value) == label(value, private)
        if uses[text] > 1 and (label_is_exact or (_is_plain(value) and values.count(value) > 1)):
            raise ValueError(f"grid[{path!r}] has {text} twice; give each value once.")
        # Schedules, optimisers and private texts have no names of their own.
        axis[f"{text}-{position}" if uses[text] > 1 else text] = _Value(
            value, named or label_is_exact
        )
    return axis


def _is_passed_on(owner: Any, path: str) -> bool:
    """Returns whether a path's value is private. The keys of a dict of arguments are not."""
    *outer, last = path.split(".")
    for name in (*outer, last):
        if has_fields(owner) and (field := owner.__dataclass_fields__.get(name)):
            if is_passed_on(owner, field):
                return name != path or field.metadata.get("private") is not True
            owner = getattr(owner, name)
        elif isinstance(owner, Mapping):
            owner = owner.get(name)
    return False


def _is_list(value: Any) -> bool:
    """Returns whether it is a list or a tuple. A NamedTuple, such as an optimiser, is neither."""
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def _is_plain(value: Any) -> bool:
    if _is_list(value):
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
