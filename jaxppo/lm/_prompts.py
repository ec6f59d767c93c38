"""Prompts with their columns, and the order in which a run draws them."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxppo._paths import local_path
from jaxppo.lm._prompt_files import column_key, read_rows

Prompt = str | list[dict[str, Any]]
"""Plain text, or chat messages: [{"role": "user", "content": "..."}]."""

PROMPT_COLUMNS = ("prompt", "messages", "text")
"""The first of these that a row has is its prompt."""

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclasses.dataclass(frozen=True, repr=False)
class Prompts:
    prompts: list[Prompt]
    columns: dict[str, list[Any]]
    """The rows' other fields, aligned with `prompts`; None where a row lacks one."""
    skipped_empty: int = 0
    """How many rows were left out because their prompt was empty or only white space."""

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, indices: Iterable[int]) -> "Prompts":
        rows = list(indices)
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return Prompts([self.prompts[row] for row in rows], columns)

    def repeat(self, times: int) -> "Prompts":
        return self.take(np.arange(len(self)).repeat(times))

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
) -> Prompts:
    """Reads and checks prompts.

    Args:
        source: a .txt, .jsonl, .json, .csv or .tsv file, or any sequence of rows. A row is text, a
            list of chat messages, or a mapping of columns.
        column: the column that holds the prompt, if it is none of `PROMPT_COLUMNS`.
        origin: what to call a sequence in an error.
        keep_rows: refuse an empty prompt instead of leaving its row out.

    Raises:
        ValueError: naming the malformed row, or if no prompt is left.
    """
    candidates = PROMPT_COLUMNS if column is None else (column_key(column),)
    if isinstance(source, str | os.PathLike):
        path = local_path(source, origin)
        origin, unit, rows = str(path), "line", read_rows(path, candidates)
    else:
        _check_is_rows(source, origin)
        unit, rows = "index", ((i, source[i]) for i in range(len(source)))

    prompts: list[Prompt] = []
    columns: dict[str, list[Any]] = {}
    skipped_empty = 0
    for number, row in rows:
        try:
            prompt, fields = _split_row(row, candidates)
            if prompt is None and keep_rows:
                raise ValueError("the prompt is empty; give the model some text.")
        except ValueError as error:
            raise ValueError(f"{origin}, {unit} {number}: {error}") from None
        if prompt is None:
            skipped_empty += 1
            continue
        for name, value in fields.items():
            values = columns.setdefault(name, [])
            values += [None] * (len(prompts) - len(values))
            values.append(value)
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{origin} holds no prompt ({skipped_empty} empty); give at least one.")
    for values in columns.values():
        values += [None] * (len(prompts) - len(values))
    return Prompts(prompts, columns, skipped_empty)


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


def _split_row(row: Any, candidates: Sequence[str]) -> tuple[Prompt | None, dict[str, Any]]:
    """A row's prompt, None if that is empty, and its other columns."""
    if not isinstance(row, Mapping):
        return _checked_prompt(row), {}
    names = {column_key(name): name for name in row}
    found = next((names[key] for key in candidates if key in names), None)
    if found is None:
        raise ValueError(
            f"the row has the columns {list(row)}, and needs {' or '.join(map(repr, candidates))}."
        )
    if column_key(found) == "messages" and isinstance(row[found], str) and row[found].strip():
        raise ValueError(
            "'messages' holds text, not a list of messages. Keep chats in a .jsonl file, or name "
            "a column of plain text 'prompt'."
        )
    fields = {str(name): value for name, value in row.items() if name != found}
    if clash := fields.keys() & {"prompts", "completions"}:
        raise ValueError(f"rename the column {min(clash)!r}: reward functions use that name.")
    return _checked_prompt(row[found]), fields


def _checked_prompt(prompt: Any) -> Prompt | None:
    if prompt is None:
        return None
    if isinstance(prompt, str):
        return _checked_text(prompt) if prompt.strip() else None
    if not isinstance(prompt, list | tuple):
        raise ValueError(f"the prompt is {prompt!r:.100}; give text or a list of chat messages.")
    messages = [_checked_message(message) for message in prompt]
    if not any(message["content"].strip() for message in messages):
        return None
    if messages[-1]["role"] == "assistant":
        raise ValueError("the chat ends with the assistant's answer; end it before that message.")
    return messages


def _checked_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not all(
        isinstance(message.get(key), str) for key in ("role", "content")
    ):
        raise ValueError(
            f"{message!r:.100} is no chat message. Each needs text for 'role' and 'content'."
        )
    # A chat template copies or drops a role that it does not know, without a word.
    role = message["role"].strip().casefold()
    if role not in _ROLES:
        raise ValueError(f"a message has the role {message['role']!r}; use one of {_ROLES}.")
    checked = {"role": role, "content": _checked_text(message["content"])}
    return checked | {key: value for key, value in message.items() if key not in checked}


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt holds {text[error.start]!r}, half of a character; remove it."
        ) from None
    return str(text)


def _describe(value: Any) -> Any:
    """A JSON stand-in for a column's value that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
