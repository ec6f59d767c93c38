"""Prompts with their columns, and the order in which a run draws them."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxppo._common import local_path
from jaxppo.lm.data.limits import MAX_COMPLETIONS_PER_EVALUATION
from jaxppo.lm.data.prompt_files import SUFFIXES, read_rows
from jaxppo.lm.data.prompt_tables import column_key
from jaxppo.lm.data.rows import Prompt, split_row

PROMPT_COLUMNS = ("prompt", "messages", "text")
"""The first of these that a row fills is its prompt."""

# A list of these is refused as files of the wrong kind, and not trained on as names.
_UNREAD_SUFFIXES = (".parquet", ".arrow", ".ndjson", ".xlsx", ".gz", ".zst", ".zip")
_ANSWER_COLUMNS = ("output", "response", "completion", "answer", "solution", "chosen")
_ROWS_SEARCHED_FOR_ANSWERS = 20
_LONGEST_END_MARK = 20


@dataclasses.dataclass(frozen=True, repr=False)
class Prompts:
    prompts: list[Prompt]
    columns: dict[str, list[Any]]
    """The rows' other fields, aligned with `prompts`; None where a row lacks one."""
    skipped_empty: int = 0
    """How many rows were left out because their prompt was empty or only white space."""
    prompt_columns: tuple[str, ...] = ()
    """The columns in which the prompts were found."""

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, indices: Iterable[int]) -> "Prompts":
        rows = list(indices)
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return Prompts([self.prompts[row] for row in rows], columns)

    def repeat(self, times: int) -> "Prompts":
        return self.take(np.arange(len(self)).repeat(times))

    def check_repeats(self, field: str, times: int) -> None:
        if len(self) * times > MAX_COMPLETIONS_PER_EVALUATION:
            raise ValueError(
                f"{field} is {times:,}, which for {len(self):,} prompts passes the limit of "
                f"{MAX_COMPLETIONS_PER_EVALUATION:,} completions in one evaluation."
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the prompts and columns, in order, whatever format they came in."""
        digest = hashlib.sha256()
        for name, values in [("", self.prompts), *sorted(self.columns.items())]:
            for start in range(0, len(values), 4096):
                block = [name, values[start : start + 4096]]
                digest.update(json.dumps(block, default=_describe, skipkeys=True).encode())
        return digest.hexdigest()


def load_prompts(
    source: str | os.PathLike | Sequence[Any],
    column: str | None = None,
    origin: str = "prompts",
    *,
    keep_rows: bool = False,
    legacy: bool = False,
) -> Prompts:
    """Reads and checks prompts.

    Args:
        source: a .txt, .jsonl, .json, .csv or .tsv file, a list of files, or any sequence of
            rows. A row is text, a list of chat messages, or a mapping of columns.
        column: the column that holds the prompt, if it is none of `PROMPT_COLUMNS`.
        origin: what to call a sequence in an error.
        keep_rows: give one prompt for each row: refuse an empty one, and take none for a file.
        legacy: read as runs without a stored `Reading` did, so that their prompts stay the same.

    Raises:
        ValueError: naming the malformed row, or if no prompt is left.
    """
    candidates = PROMPT_COLUMNS if column is None else (column_key(column),)
    if isinstance(source, str | os.PathLike):
        files: Sequence[Any] = [source]
    else:
        _check_is_rows(source, origin)
        files = source if not (keep_rows or legacy) and names_files(source) else []
    paths = [local_path(file, origin) for file in files]
    rows: Iterator[tuple[str, Any]]
    if paths:
        origin = " + ".join(map(str, paths))
        rows = (
            (f"{path}, line {line}", row)
            for path in paths
            for line, row in read_rows(path, candidates, legacy)
        )
    else:
        rows = ((f"{origin}, index {i}", source[i]) for i in range(len(source)))  # type: ignore

    prompts: list[Prompt] = []
    columns: dict[str, list[Any]] = {}
    found: dict[str | None, None] = {}
    doubts: dict[str, str] = {}
    if not (paths or keep_rows or legacy) and _all_end_like_files(source):
        doubts["each ends like a file's name, but no such file exists, so it is a prompt."] = origin
    skipped_empty = 0
    for place, row in rows:
        try:
            prompt, name, fields, doubt = split_row(row, candidates, legacy)
            if prompt is None and keep_rows:
                raise ValueError("the prompt is empty; give the model some text.")
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if prompt is None:
            skipped_empty += 1
            continue
        if not (paths or keep_rows) and _is_file_name(row) and os.path.isfile(row):  # noqa: PTH113
            doubt = "this names a file, but is taken for a prompt. List only files, or only rows."
        if doubt:
            doubts.setdefault(doubt, place)
        found[name] = None
        for name, value in fields.items():
            values = columns.setdefault(name, [])
            values += [None] * (len(prompts) - len(values))
            values.append(value)
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{origin} holds no prompt ({skipped_empty} empty); give at least one.")
    for values in columns.values():
        values += [None] * (len(prompts) - len(values))
    loaded = Prompts(prompts, columns, skipped_empty, tuple(filter(None, found)))
    if column is None and (answer := _answer_in_text(loaded)):
        doubts[
            f"the prompts, from the column 'text', end with the column {answer!r}, so the model "
            "would read the answer. Name the right column with prompt_column."
        ] = origin
    for doubt, place in doubts.items():
        warnings.warn(f"{place}: {doubt}", stacklevel=2)
    return loaded


def names_files(source: Any) -> bool:
    """Whether a list holds files' names, and not sentences that end like one."""
    return _all_end_like_files(source) and any(
        not isinstance(name, str)
        or (name.isascii() and " " not in name)
        or os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
        for name in source
    )


def _all_end_like_files(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(map(_is_file_name, source))


def _is_file_name(row: Any) -> bool:
    if isinstance(row, str):
        return row[-16:].lower().endswith(SUFFIXES + _UNREAD_SUFFIXES) and "\n" not in row
    return isinstance(row, os.PathLike)


def _answer_in_text(loaded: Prompts) -> str | None:
    """Data for supervised training, such as Alpaca's, has the whole example under `text`."""
    if list(map(column_key, loaded.prompt_columns)) != ["text"]:
        return None
    texts = loaded.prompts[:_ROWS_SEARCHED_FOR_ANSWERS]
    for name, values in loaded.columns.items():
        answers = [x.strip() if isinstance(x, str) else "" for x in values[: len(texts)]]
        if column_key(name) in _ANSWER_COLUMNS and any(answers):
            pairs = zip(answers, texts, strict=True)
            if all(x in str(text)[-len(x) - _LONGEST_END_MARK :] for x, text in pairs):
                return name
    return None


def stream_indices(seed: int, drawn: int, count: int, size: int) -> np.ndarray:
    """The next `count` indices of an endless stream over `size` prompts, after `drawn` of them.

    Each pass shows every prompt once, in an order of its own. A batch may span passes.
    """
    if size < 1:
        raise ValueError(f"There are {size} prompts to draw from; give at least one.")
    indices = np.empty(count, np.int64)
    filled = 0
    while filled < count:
        passes, offset = divmod(int(drawn) + filled, size)
        part = _order(int(seed), passes, size)[offset : offset + count - filled]
        indices[filled : filled + len(part)] = part
        filled += len(part)
    return indices


@functools.lru_cache(maxsize=2)
def _order(seed: int, passes: int, size: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw output the same across versions, but not its shuffles.
    return np.argsort(np.random.PCG64([seed % 2**64, passes]).random_raw(size), kind="stable")


def _check_is_rows(source: Any, origin: str) -> None:
    kind = type(source).__name__
    if isinstance(source, Mapping):
        raise TypeError(f"{origin} is a {kind} of {list(source)[:5]}; give one sequence of rows.")
    if hasattr(source, "iloc"):
        raise TypeError(f"{origin} is a {kind}; give its .to_dict('records') or .tolist().")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"{origin} is a {kind}; give a file's path, or a sequence such as a list.")


def _describe(value: Any) -> Any:
    """A JSON stand-in for a column's value that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
