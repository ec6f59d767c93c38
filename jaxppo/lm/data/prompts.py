"""Prompts with their columns, and the order in which a run draws them."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxppo.lm.data.cells import LEADING_COLUMNS
from jaxppo.lm.data.chats import Prompt
from jaxppo.lm.data.limits import MAX_COMPLETIONS_PER_EVALUATION
from jaxppo.lm.data.rows import PROMPT_COLUMNS, split_row
from jaxppo.lm.data.sources import all_end_like_files, is_file_name, open_source
from jaxppo.lm.data.tables import column_key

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
    layouts: tuple[str, ...] = ()
    """Those of other tools that the rows have."""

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
        own = self.columns.keys() - {"ground_truth"} if "verl" in self.layouts else self.columns
        for name, values in [("", self.prompts), *((x, self.columns[x]) for x in sorted(own))]:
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
        source: a file, a pattern, a list of those, a DataFrame, or any sequence of
            rows. A row is text, a list of chat messages, or a mapping of columns.
        column: the column that holds the prompt, if it is none of `PROMPT_COLUMNS`.
        origin: what to call a sequence in an error.
        keep_rows: give one prompt for each row: refuse an empty one, and take none for a file.
        legacy: read as runs without a stored `Reading` did, so that their prompts stay the same.

    Raises:
        ValueError: naming the malformed row, or if no prompt is left.
    """
    candidates = PROMPT_COLUMNS if column is None else (column_key(column),)
    headers = candidates if column or legacy else (*candidates, *LEADING_COLUMNS)
    origin, rows, paths = open_source(
        source,
        origin,
        [*dict.fromkeys(headers)],
        lists_files=not (keep_rows or legacy),
        legacy=legacy,
    )
    layouts: dict[str | None, None] = {}
    prompts: list[Prompt] = []
    columns: dict[str, list[Any]] = {}
    found: dict[str | None, None] = {}
    doubts: dict[str, str] = {}
    if not (paths or keep_rows or legacy) and all_end_like_files(source):
        doubts["each ends like a file's name, but no such file exists, so it is a prompt."] = origin
    skipped_empty = 0
    for place, row in rows:
        try:
            prompt, name, fields, doubt, layout = split_row(row, candidates, legacy)
            if prompt is None and keep_rows:
                raise ValueError("the prompt is empty; give the model some text.")
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if prompt is None:
            skipped_empty += 1
            continue
        if not (paths or keep_rows) and is_file_name(row) and os.path.isfile(row):  # noqa: PTH113
            doubt = "this names a file, but is taken for a prompt. List only files, or only rows."
        if doubt:
            doubts.setdefault(doubt, place)
        found[name] = layouts[layout] = None
        if layout == "verl" and not legacy:
            fields.setdefault("ground_truth", fields["reward_model"]["ground_truth"])
        for name, value in fields.items():
            values = columns.setdefault(name, [])
            values += [None] * (len(prompts) - len(values))
            values.append(value)
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{origin} holds no prompt ({skipped_empty} empty); give at least one.")
    for values in columns.values():
        values += [None] * (len(prompts) - len(values))
    loaded = Prompts(
        prompts, columns, skipped_empty, *(tuple(filter(None, x)) for x in (found, layouts))
    )
    if column is None and (answer := _answer_in_text(loaded)):
        doubts[
            f"the prompts, from the column 'text', end with the column {answer!r}, so the model "
            "would read the answer. Name the right column with prompt_column."
        ] = origin
    for doubt, place in doubts.items():
        warnings.warn(f"{place}: {doubt}", stacklevel=2)
    return loaded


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


def _describe(value: Any) -> Any:
    """A JSON stand-in for a column's value that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
