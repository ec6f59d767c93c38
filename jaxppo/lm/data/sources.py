"""Rows from wherever users keep them: files, patterns, tables in memory, and sequences."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxppo._common import local_path
from jaxppo.lm.data.files import SUFFIXES, arrow_rows, read_rows, without_inner_nulls

# A list of these is refused as files of the wrong kind, and not trained on as names.
_UNREAD_SUFFIXES = (".arrow", ".xlsx", ".gz", ".zst", ".zip")
_ROWS_AT_ONCE = 4096


class Source(NamedTuple):
    name: str
    rows: Iterator[tuple[str, Any]]
    """Each with the words by which an error finds it."""
    is_files: bool


def open_source(
    given: Any,
    origin: str,
    columns: Sequence[str],
    *,
    lists_files: bool = True,
    legacy: bool = False,
    as_examples: bool = False,
) -> Source:
    """`origin` is the field's name, and `columns` those of which a table's header must have one."""
    if isinstance(given, str | os.PathLike):
        given = [given]
    elif not (lists_files and names_files(given)):
        own = _in_memory(given, origin)
        # A `datasets.Dataset` of prompts keeps its nulls, which reward functions may count on.
        is_table = hasattr(given, "columns") or (as_examples and hasattr(given, "column_names"))
        rows = enumerate(map(without_inner_nulls, own) if is_table else own)
        return Source(origin, ((f"{origin}, index {i}", row) for i, row in rows), False)
    paths = [path for name in given for path in _matching(local_path(name, origin), origin)]
    placed = (
        (f"{path}, {place}", row)
        for path in paths
        for place, row in read_rows(path, columns, legacy, as_examples)
    )
    shown = [*paths[:2], f"{len(paths) - 2} more"] if len(paths) > 3 else paths
    return Source(" + ".join(map(str, shown)), placed, True)


def names_files(source: Any) -> bool:
    """Whether a list holds files' names, and not sentences that end like one."""
    return all_end_like_files(source) and any(
        not isinstance(name, str)
        or (name.isascii() and " " not in name)
        or os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
        or ("*" in name and os.sep in name)
        for name in source
    )


def all_end_like_files(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(map(is_file_name, source))


def is_file_name(row: Any) -> bool:
    if isinstance(row, str):
        return row[-16:].lower().endswith(SUFFIXES + _UNREAD_SUFFIXES) and "\n" not in row
    return isinstance(row, os.PathLike)


def is_pattern(path: Path) -> bool:
    """A file that has the very name comes first."""
    return any(mark in str(path) for mark in "*?[") and not os.path.lexists(path)


def _matching(path: Path, origin: str) -> list[Path]:
    """In the order of their names, so that a run's data do not depend on the file system."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a prompt-sized name.)
        raise IsADirectoryError(
            f"{origin} is the folder {path}. Name its files, as in '{path / '*.jsonl'}'."
        )
    if not is_pattern(path):
        return [path]
    found = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (It may be absolute.)
    return [Path(name) for name in found if Path(name).is_file()] or [path]


def _in_memory(source: Any, origin: str) -> Iterator[Any]:
    kind = type(source).__name__
    if isinstance(source, Mapping):
        raise TypeError(f"{origin} is a {kind} of {list(source)[:5]}; give one sequence of rows.")
    if hasattr(source, "iloc"):
        return _pandas_rows(source)
    if hasattr(source, "iter_rows"):  # Polars.
        return source.iter_rows(named=True)
    if hasattr(source, "to_batches"):
        return arrow_rows(source.to_batches(_ROWS_AT_ONCE))
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"{origin} is a {kind}; give a file's path, or a sequence such as a list.")
    return (source[index] for index in range(len(source)))


def _pandas_rows(frame: Any) -> Iterator[Any]:
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = frame.iloc[start : start + _ROWS_AT_ONCE].astype(object)
        part = part.where(part.notna(), None)
        yield from part.tolist() if part.ndim == 1 else part.to_dict("records")
