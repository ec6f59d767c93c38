"""Rows from wherever users keep them: files, patterns, tables in memory, and sequences."""

import functools
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxppo._utils.files import local_path
from jaxppo._utils.messages import printable
from jaxppo.lm.data import arrow
from jaxppo.lm.data.files import SUFFIXES, read_rows
from jaxppo.lm.data.first_edition import lists_real_files
from jaxppo.lm.data.tables import ReadOptions

# A list of these is refused as files of the wrong kind, and not trained on as names.
_UNREAD_SUFFIXES = (
    *(".arrow", ".feather", ".pq", ".pkl", ".xls", ".xlsx", ".ods"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
)
_FEW_ROWS = 16
_ROWS_AT_ONCE = 4096


class Source(NamedTuple):
    name: str
    rows: Iterator[tuple[str, Any]]
    """Each row with its place, for errors."""
    restored: Callable[[Any], Any] = lambda row: row
    """Takes Arrow's padding out of a `datasets.Dataset`'s row. Reward functions may count on it."""


def open_source(
    given: Any, origin: str, options: ReadOptions, *, lists_files: bool = True
) -> Source:
    """Opens files, or rows in memory. `origin` is the config field's name, for errors."""
    is_current = not options.first_edition
    if isinstance(given, str | os.PathLike):
        given = [given]
    elif not (lists_files and names_files(given) and (is_current or lists_real_files(given))):
        if lists_files and is_current:
            _refuse_files_among_rows(given, origin)
        own = enumerate(_in_memory(given, origin, decode=is_current))
        source = Source(origin, ((f"{origin}, index {i}", row) for i, row in own))
        if hasattr(given, "columns") or not hasattr(given, "column_names"):
            return source
        schema = getattr(getattr(given, "data", None), "schema", ()) if is_current else ()
        places = arrow.json_places(schema)  # The Dataset has parsed those itself.
        restored = functools.partial(arrow.restored_row, places=places, decode=False)
        return source._replace(restored=restored)
    paths = [path for name in given for path in _matching(local_path(name, origin), origin)]
    placed = (
        (f"{path}, {place}", row) for path in paths for place, row in read_rows(path, options)
    )
    shown = [*paths[:2], f"{len(paths) - 2} more"] if len(paths) > 3 else paths
    return Source(" + ".join(map(printable, shown)), placed)


def names_files(source: Any) -> bool:
    """Returns whether it is a list of which each item ends like a file's name."""
    return isinstance(source, list | tuple) and bool(source) and all(map(_is_file_name, source))


def _is_file_name(row: Any) -> bool:
    if isinstance(row, str):
        ending = row[-16:].rstrip(" ").lower()
        return ending.endswith(SUFFIXES + _UNREAD_SUFFIXES) and "\n" not in row
    return isinstance(row, os.PathLike)


def _refuse_files_among_rows(source: Any, origin: str) -> None:
    """Refuses a mix of files and texts, so that one misspelt name does not make texts of all."""
    for index, row in enumerate(source if isinstance(source, list | tuple) else ()):
        is_path = len(source) <= _FEW_ROWS and isinstance(row, str) and os.sep in row.strip(os.sep)
        if (is_path or _is_file_name(row)) and os.path.exists(os.path.expanduser(row)):  # noqa: PTH110, PTH111
            raise ValueError(
                f"{origin}, index {index}: {str(row)!r} names a file or a folder, but not every "
                f"item ends in one of {', '.join(SUFFIXES)}. List only such files, or only rows, "
                'as in {"text": ...}.'
            )


def is_pattern(path: Path) -> bool:
    """Returns whether it is a glob pattern, and no file has that very name."""
    return any(mark in str(path) for mark in "*?[") and not os.path.lexists(path)


def _matching(path: Path, origin: str) -> list[Path]:
    """Returns the matching files sorted, so that their order is not the file system's."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a prompt-sized name.)
        raise IsADirectoryError(
            f"{origin} is the folder {path}. Name its files, as in '{path / '*.jsonl'}'."
        )
    if not is_pattern(path):
        return [path]
    found = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (It may be absolute.)
    return [Path(name) for name in found if Path(name).is_file()] or [path]


def _in_memory(source: Any, origin: str, decode: bool) -> Iterator[Any]:
    kind = type(source).__name__
    if isinstance(source, Mapping):
        raise TypeError(f"{origin} is a {kind} of {list(source)[:5]}; give one sequence of rows.")
    if hasattr(source, "iloc"):
        return _pandas_rows(source, decode)
    if hasattr(source, "iter_rows"):  # Polars.
        return (arrow.restored_row(row, {}, False) for row in source.iter_rows(named=True))
    if hasattr(source, "to_batches"):
        return arrow.rows_of(source.to_batches(_ROWS_AT_ONCE), decode)
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"{origin} is a {kind}; give a file's path, or a sequence such as a list.")
    return (source[index] for index in range(len(source)))


def _pandas_rows(frame: Any, decode: bool) -> Iterator[Any]:
    kinds = dict(frame.dtypes) if decode and frame.ndim > 1 else {}
    places = {name: arrow.places_in(getattr(x, "pyarrow_dtype", None)) for name, x in kinds.items()}
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = frame.iloc[start : start + _ROWS_AT_ONCE].astype(object)
        part = part.where(part.notna(), None)
        if part.ndim == 1:
            yield from part.tolist()
        else:
            yield from (arrow.restored_row(x, places, decode) for x in part.to_dict("records"))
