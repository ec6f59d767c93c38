"""Prompts with their columns, and the order in which a run draws them."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxppo.lm.data import chats, first_edition
from jaxppo.lm.data.chats import Prompt
from jaxppo.lm.data.column_checks import MAX_END_MARK_LENGTH
from jaxppo.lm.data.columns import ALIASES, LEADING_COLUMNS, Row, UnclearColumns, UnusedColumn
from jaxppo.lm.data.layouts import WITHOUT_PROMPT, plain_prompt, read_row
from jaxppo.lm.data.sources import open_source
from jaxppo.lm.data.tables import ReadOptions, column_key

# Limits on sizes. They are far above any real run's, and catch a typing error at once.
ROWS = 1 << 18
TOKENS = 1 << 24
MAX_LORA_RANK = 1 << 14
MAX_COUNT = 2**31 - 1
MAX_TOKENS_PER_ROLLOUT = 2**31 - 1
MAX_COMPLETIONS_PER_EVALUATION = 1 << 24

_PROMPT_COLUMNS = ("messages", "prompt", "text")
_ANSWER_COLUMNS = (*ALIASES["completion"], "chosen")
_ROWS_SEARCHED_FOR_ANSWERS = 20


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
    """The other tools' formats that the rows have, such as ShareGPT."""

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
    in_turns: bool = False,
    legacy: bool = False,
    edition: int = 2,
) -> Prompts:
    """Reads and checks prompts.

    Args:
        source: a file, a pattern, a list of those, a DataFrame, or any sequence of
            rows. A row is text, a list of chat messages, or a mapping of columns.
        column: the column that holds the prompt, if no layout names it.
        origin: what to call a sequence in an error.
        keep_rows: give one prompt for each row: refuse an empty one, and take none for a file.
        in_turns: for conversations, which give a text its row's tools themselves.
        legacy, edition: the `TokenizationSettings`'s, so that a stored run's prompts stay the same.

    Raises:
        ValueError: naming the malformed row, or if no prompt is left.
    """
    headers = LEADING_COLUMNS if column is None else (column_key(column),)
    is_first = legacy or edition == 1
    exact = () if is_first else (*headers, *ALIASES["system"], *ALIASES["input"])
    options = ReadOptions(headers, exact, is_first, legacy)
    opened = open_source(source, origin, options, lists_files=not (keep_rows or legacy))
    prompts: list[Prompt] = []
    columns: dict[str, list[Any]] = {}
    layouts: dict[str | None, None] = {}
    found: dict[str | None, None] = {}
    skipped = 0
    for place, row in opened.rows:
        try:
            own = row if is_first else opened.restored(row)
            prompt, key, layout, is_answered = _read(own, column, options, in_turns)
            if keep_rows and not prompt:
                raise ValueError("the prompt is empty; give the model some text.")
            if keep_rows and is_answered and layout != "ShareGPT":
                raise ValueError("the chat ends with the assistant's answer; end it before that.")
            names = {column_key(x): x for x in row} if isinstance(row, Mapping) else {}
            name = names.get(key or "")
            # A reward may need the answer that was taken off a chat.
            fields = {str(x): row[x] for x in row if x != name or is_answered} if names else {}
            if clash := fields.keys() & {"prompts", "completions"}:
                raise ValueError(
                    f"rename the column {min(clash)!r}: reward functions use that name."
                )
        except ValueError as error:
            raise ValueError(f"{place}: {error}{_advice(error)}") from None
        if not prompt:
            skipped += 1
            continue
        verl = fields.get("reward_model")
        if key and isinstance(verl, Mapping) and "ground_truth" in verl:
            layout = "verl"
            if not legacy:
                fields.setdefault("ground_truth", verl["ground_truth"])
        found[name and str(name)] = layouts[layout] = None
        for name, value in fields.items():
            values = columns.setdefault(name, [])
            values += [None] * (len(prompts) - len(values))
            values.append(value)
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{opened.name} holds no prompt ({skipped} empty); give at least one.")
    for values in columns.values():
        values += [None] * (len(prompts) - len(values))
    loaded = Prompts(prompts, columns, skipped, *(tuple(filter(None, x)) for x in (found, layouts)))
    if column is None and not is_first and (answer := _answer_in_text(loaded)):
        raise ValueError(
            f"{opened.name}: the prompts, from the column 'text', end with the column {answer!r}, "
            "so the model would read the answer. Name the right column with prompt_column."
        )
    return loaded


class _Found(NamedTuple):
    prompt: Prompt | None
    column: str | None = None
    """The column that held it, unless a layout made it of several."""
    layout: str | None = None
    is_answered: bool = False
    """Whether it is a chat of which the last answer was taken off."""


def _read(row: Any, column: str | None, options: ReadOptions, in_turns: bool) -> _Found:
    key = None
    if options.first_edition:
        (row, key), column = first_edition.prompt_row(row, column, options.legacy), None
    elif (column is None and isinstance(row, dict) and (plain := plain_prompt(row))) or (
        isinstance(row, list) and (plain := plain_prompt({"messages": row}))
    ):
        return _Found(*plain)
    if isinstance(row := chats.plain(row), str | None):
        chats.check_text(row or "")
        return _Found(row if row and row.strip() else None, key)
    if not isinstance(row, Mapping | list | tuple):
        raise ValueError(f"the prompt is {row!r:.100}; give text or a list of chat messages.")
    row = Row(row, _named(column) if isinstance(row, Mapping) else None, adds_unnamed=True)
    layout, prompt, answers, _ = read_row(
        row, "prompt", tools_make_a_chat=not in_turns, checked=not options.first_edition
    )
    if not options.first_edition:
        read = (row.sources[row.name(x)] for x in _PROMPT_COLUMNS if row.was_read(x))
        key = next((x for x in read if row.named or x in _PROMPT_COLUMNS), None)
    text = prompt if isinstance(prompt, str) else chats.as_text(prompt)
    is_plain = layout in ("prompt", "OpenAI chats")
    is_answered = layout in WITHOUT_PROMPT and bool(answers)
    return _Found(prompt if text.strip() else None, key, None if is_plain else layout, is_answered)


def _named(column: str | None) -> dict[str, str]:
    if column is None or column_key(column) == "chosen":  # A pair's prompt is in both its sides.
        return {}
    return {"messages" if column_key(column) in ALIASES["messages"] else "prompt": column}


def _advice(error: ValueError) -> str:
    if isinstance(error, UnusedColumn):
        return " If the column is only for the reward, rename it."
    return " Name the prompt's column with prompt_column." * isinstance(error, UnclearColumns)


def _answer_in_text(loaded: Prompts) -> str | None:
    """Returns the column with which each `text` ends, if it is a whole example as in Alpaca."""
    if list(map(column_key, loaded.prompt_columns)) != ["text"]:
        return None
    texts = loaded.prompts[:_ROWS_SEARCHED_FOR_ANSWERS]
    for name, values in loaded.columns.items():
        answers = [x.strip() if isinstance(x, str) else "" for x in values[: len(texts)]]
        if column_key(name) in _ANSWER_COLUMNS and any(answers):
            pairs = zip(answers, texts, strict=True)
            if all(x in str(text)[-len(x) - MAX_END_MARK_LENGTH :] for x, text in pairs):
                return name
    return None


def stream_indices(
    seed: int, drawn: int, count: int, size: int, without: frozenset[int] = frozenset()
) -> np.ndarray:
    """Returns `count` indices of an endless stream over `size` prompts, after `drawn` of them.

    Each pass shows every prompt once, in an order of its own. A batch may span passes.
    Leaving out `without` does not change the order of the others.
    """
    if (kept := size - len(without)) < 1:
        raise ValueError(f"There are {kept} prompts to draw from; give at least one.")
    indices = np.empty(count, np.int64)
    filled = 0
    while filled < count:
        passes, offset = divmod(int(drawn) + filled, kept)
        part = _order(int(seed), passes, size, without)[offset : offset + count - filled]
        indices[filled : filled + len(part)] = part
        filled += len(part)
    return indices


@functools.lru_cache(maxsize=2)
def _order(seed: int, passes: int, size: int, without: frozenset[int]) -> np.ndarray:
    # NumPy keeps a bit generator's raw output the same across versions, but not its shuffles.
    order = np.argsort(np.random.PCG64([seed % 2**64, passes]).random_raw(size), kind="stable")
    return order[~np.isin(order, list(without))] if without else order


def _describe(value: Any) -> Any:
    """Returns a JSON form of a column's value that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
