"""Maps a row's columns, which data sets and trainers name in many ways, to standard fields."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.tables import column_key

ALIASES = {
    "prompt": ("prompt",),
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction", "question", "query", "problem"),
    "text": ("text",),
    "completion": ("completion", "output", "response", "answer", "solution"),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "input": ("input", "context"),
    "material": ("choices", "options", "passage", "article"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "switches": ("enable_thinking", "reasoning_effort"),
    "margin": ("margin",),
    "label": ("label", "labels", "kto_tag", "train", "loss", "correct", "is_correct"),
    "weight": ("weight", "sample_weight", "loss_weight", "loss_scale"),
    "mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "media": ("images", "image", "image_url", "videos", "video", "audios", "audio"),
}
"""For each field, the names of its columns. The first that a row fills is read."""

_FIELD_OF = {name: field for field, names in ALIASES.items() for name in names}
KNOWN_COLUMNS = tuple(_FIELD_OF)
_RANKS = {name: rank for rank, name in enumerate(KNOWN_COLUMNS)}
COLUMNS = (
    *("prompt", "messages", "conversations", "instruction", "text", "completion", "output"),
    *("chosen", "rejected", "margin", "system", "input", "history", "label", "weight"),
    *("tools", "chat_template_kwargs"),
)
"""The names that `columns` can give a data set's own."""
LEADING_COLUMNS = tuple(
    name for x in ("prompt", "messages", "instruction", "chosen", "text") for name in ALIASES[x]
)
"""Every layout has one of these."""
_LAYOUT_FIELDS = (
    *("prompt", "messages", "instruction", "text"),
    *("completion", "chosen", "rejected", "reasoning"),
)

Columns = Mapping[str, str | None]
"""From our names to a data set's. None, or "" in TOML, says that a column is not to be read."""


class UnclearColumns(ValueError):
    """The row fits no layout, or several."""


class UnusedColumn(ValueError):
    """The row has a column whose usual meaning cannot be honoured."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name!r} {problem}")
        self.name = name


class Row:
    """A row's values by their field. It tracks which columns have been read.

    If `columns` names some, they alone make the layout. An unnamed `system`, `input` or `history`
    is then refused, unless `adds_unnamed`.
    """

    def __init__(self, row: Any, columns: Columns | None = None, adds_unnamed: bool = False):
        if not isinstance(row, Mapping):
            row = {"text" if isinstance(row, str) else "messages": row}
        keys = _keys(tuple(row))
        self.all = list(keys)
        self.named = {x: column_key(theirs) for x, theirs in (columns or {}).items() if theirs}
        self.adds_unnamed = adds_unnamed or not self.named
        if missing := [x for x in self.named.values() if x not in keys]:
            raise ValueError(f"the column {missing[0]!r} was named, but the row has {list(row)}.")
        sources = {x: x for x in keys if x in _FIELD_OF and x not in (columns or ())}
        if self.named:
            taken = self.named.values()
            sources = {
                x: x for x in sources if _FIELD_OF[x] not in _LAYOUT_FIELDS and x not in taken
            }
        self.sources = sources | self.named
        """From each of our names to the row's."""
        self.values = {x: chats.plain(row[keys[theirs]]) for x, theirs in self.sources.items()}
        # OpenAI's pairs keep the chat and its tools under `input`.
        if isinstance(inner := self.values.get("input"), Mapping) and "messages" in inner:
            for name in inner.keys() & {"messages", "tools"}:
                self.values[name], self.sources[name] = inner[name], self.sources["input"]
            del self.values["input"]
        self._names: dict[str, str] = {}
        self._filled: dict[str, list[str]] = {}
        for name in sorted(self.values, key=_RANKS.__getitem__):
            if not is_blank(value := self.values[name]):
                self._filled.setdefault(_FIELD_OF[name], []).append(name)
                self._names[_FIELD_OF[name]] = self._filled[_FIELD_OF[name]][0]
            elif value is not None:
                self._names.setdefault(_FIELD_OF[name], name)
        self.read: set[str] = set()

    def __contains__(self, field: str) -> bool:
        return field in self._names

    def filled(self, *fields: str) -> list[str]:
        """Returns the fields' columns that are not blank. A merged table has blanks for nulls."""
        if self._filled.keys().isdisjoint(fields):
            return []
        return [name for field in fields for name in self._filled.get(field, ())]

    def unused(self, *fields: str) -> list[str]:
        return [name for name in self.filled(*fields) if name not in self.read]

    def was_read(self, field: str) -> bool:
        return self.name(field) in self.read

    def name(self, field: str) -> str:
        return self._names.get(field, field)

    def peek(self, field: str) -> Any:
        return self.values.get(self._names.get(field, ""))

    def take(self, field: str) -> Any:
        if (name := self._names.get(field)) is None:
            return None
        self.read.add(name)
        return self.values[name]

    def text(self, field: str) -> str:
        if not isinstance(value := self.take(field), str | None):
            problem = f"is {value!r:.100}, but must be text."
            if field in _LAYOUT_FIELDS:
                raise ValueError(f"{self.name(field)!r} {problem}")
            raise UnusedColumn(self.name(field), problem)
        return value or ""

    def ignore(self, field: str) -> None:
        """Treats the row from here on as if it had none of the field's columns."""
        self._names.pop(field, None)
        for name in self._filled.pop(field, ()):
            del self.values[name]

    def mark_unread(self, field: str) -> None:
        self.read.discard(self.name(field))

    def unread(self) -> set[str]:
        """Returns the row's own names of the columns that were not read."""
        return set(self.all) - {self.sources[name] for name in self.read}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | tuple | dict) and not value)


@functools.lru_cache(64)
def sole_prompt(names: tuple[Any, ...]) -> tuple[Any, list[Any]] | None:
    """Returns the columns of the prompt and of the answers, if no other can add to the prompt."""
    keys = _keys(names)
    others = None, "completion", "label", "weight", "reasoning"
    leading = [key for key in keys if _FIELD_OF.get(key) not in others]
    if leading not in (["prompt"], ["messages"]):
        return None
    return keys[leading[0]], [keys[key] for key in keys if _FIELD_OF.get(key) == "completion"]


@functools.lru_cache(64)
def _keys(names: tuple[Any, ...]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name in names:
        if (key := column_key(name)) in keys and key in _FIELD_OF:
            raise ValueError(f"the columns {list(names)} have {key!r} twice, but for case.")
        keys[key] = name
    return keys
