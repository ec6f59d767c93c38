"""Takes the numbers out of envs' `info` dicts. Nested names are joined with `/`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Columns: TypeAlias = Mapping[str, np.ndarray]
"""Each name's value in each row, or NaN where a row lacks it."""

MOST_NAMES = 256
_NOT_METRICS = ("action_mask", "final_obs", "final_observation", "terminal_observation")
_DEEPEST = 4
_LARGEST = 1e38  # TensorBoard and rollouts hold float32.


def numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in info.items():
        if name in _NOT_METRICS:
            continue
        if not isinstance(value, float):  # Most are, and the tests for the rest are slow.
            if isinstance(value, Mapping) and prefix.count("/") < _DEEPEST:
                yield from numbers(value, f"{prefix}{name}/")
            elif hasattr(value, "item") and getattr(value, "shape", None) in ((), (1,)):
                value = value.item()
        if isinstance(value, int | float) and abs(value) < _LARGEST:
            yield f"{prefix}{name}", float(value)


def columns(infos: Sequence[Mapping[str, Any]], missing: Any = np.nan) -> dict[str, np.ndarray]:
    """Stacks each name's values in the infos, with `missing` where one lacks it."""
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: np.array([info.get(name, missing) for info in infos]) for name in names}


def joined(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """Puts the rows of several batches end to end."""
    names = dict.fromkeys(name for part in parts for name in part)
    blanks = [np.full(size, np.nan) for size in sizes] if names else []
    return {
        name: np.concatenate([x.get(name, blank) for x, blank in zip(parts, blanks, strict=True)])
        for name in names
    }


def row_of(infos: Mapping[str, Any], row: Any) -> dict[str, Any]:
    """Takes one env's info out of a vector env's, where `_name` says which envs gave `name`."""
    info = {}
    for name, values in infos.items():
        if _is_presence(name, infos) or (f"_{name}" in infos and not infos[f"_{name}"][row]):
            continue
        if isinstance(values, Mapping):
            info[name] = row_of(values, row)
        elif _has_rows(values) and row < len(values):
            info[name] = values[row]
    return info


class InfoReader:
    """Reads some names, and spends no time on the others. None reads all."""

    def __init__(self, names: Collection[str] | None) -> None:
        self._names = names
        paths = [name.split("/") for name in names or ()]
        # An env's own key may hold a "/" too.
        self._keys = {"/".join(path[: i + 1]) for path in paths for i in range(len(path))}

    def of_one(self, info: Any) -> dict[str, float]:
        if not isinstance(info, Mapping):
            return {}
        return self._chosen(dict(numbers(self._candidates(info))))

    def of_vector(self, infos: Any, given: np.ndarray) -> dict[str, np.ndarray]:
        """Reads a vector env's info, in the rows that are `given`."""
        if isinstance(infos, list):
            return columns([self.of_one(x) if y else {} for x, y in zip(infos, given, strict=True)])
        return self._chosen(dict(_vector_numbers(infos, self._candidates(infos), given)))

    def _candidates(self, info: Mapping[Any, Any]) -> Mapping[Any, Any]:
        if self._names is None:
            return info
        return {key: x for key, x in info.items() if str(key) in self._keys}

    def _chosen(self, found: dict[str, Any]) -> dict[str, Any]:
        if self._names is None:
            return found
        return {name: x for name, x in found.items() if name in self._names}


def _vector_numbers(
    infos: Mapping[Any, Any], chosen: Mapping[Any, Any], given: np.ndarray, prefix: str = ""
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a vector env's numbers by column. Row by row would be slow for thousands of envs."""
    for name, values in chosen.items():
        if name in _NOT_METRICS or _is_presence(name, infos):
            continue
        rows = given & np.asarray(infos.get(f"_{name}", True), bool)
        if isinstance(values, Mapping):
            if prefix.count("/") < _DEEPEST:
                yield from _vector_numbers(values, values, rows, f"{prefix}{name}/")
        elif not (_has_rows(values) and len(values) == len(rows)):
            continue
        elif isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            if values.shape[1:] in ((), (1,)):
                column = values.ravel().astype(float)
                if (rows := rows & (abs(column) < _LARGEST)).any():
                    yield f"{prefix}{name}", np.where(rows, column, np.nan)
        else:
            each = [{name: x} if y else {} for x, y in zip(values, rows, strict=True)]
            yield from columns([dict(numbers(info, prefix)) for info in each]).items()


def _is_presence(name: Any, infos: Mapping[Any, Any]) -> bool:
    return isinstance(name, str) and name[:1] == "_" and name[1:] in infos


def _has_rows(values: Any) -> bool:
    return isinstance(values, list) or getattr(values, "shape", ()) != ()
