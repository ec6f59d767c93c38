"""A row's columns under our names for them, and the check that none which matters goes unread."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.tables import column_key

LEADING_COLUMNS = ("prompt", "messages", "conversations", "instruction", "chosen", "text")
"""Every layout has one of these."""
COLUMNS = (
    *LEADING_COLUMNS,
    *("completion", "rejected", "margin", "input", "output", "history", "system"),
    *("tools", "chat_template_kwargs"),
)
ALWAYS_READ = ("tools", "chat_template_kwargs")
_GO_TOGETHER = (
    *(("prompt", "completion"), ("instruction", "input", "output"), ("chosen", "rejected")),
    *(("messages",), ("conversations",)),
)
# Other names that a column goes by, where the row lacks our own.
_ALIASES = {
    "conversations": ("conversation",),
    "instruction": ("question",),
    "input": ("context",),
    "output": ("response", "answer"),
    "completion": ("response", "output", "answer"),
}


class UnclearColumns(ValueError):
    """The row fits no layout, or several."""


class Cells:
    """A row's filled columns, by lower-case name. It notes those that have been read."""

    def __init__(self, row: Mapping[Any, Any], columns: Mapping[str, str] | None = None) -> None:
        cells = {column_key(name): chats.plain(value) for name, value in row.items()}
        if len(cells) < len(row):
            raise ValueError(f"the columns {list(row)} have a name twice, but for case or spaces.")
        self._names = {name: name for name in cells}
        if columns:
            if missing := [x for x in columns.values() if column_key(x) not in cells]:
                raise ValueError(f"columns names {missing[0]!r}, but the row has {list(row)}.")
            self._names = {name: name for name in ALWAYS_READ if name in cells}
            self._names |= {ours: column_key(theirs) for ours, theirs in columns.items()}
        self._cells, self.all, self.unread = cells, list(cells), set(cells)
        self.are_chosen = bool(columns)
        self.blank = {name for name in self._names if self.peek(name) == ""}
        # In a merged table, the other layouts' columns are empty, and not null.
        if any(self.peek(name) not in (None, "", []) for name in LEADING_COLUMNS):
            for group in _GO_TOGETHER:
                if all(self.peek(name) in (None, "", []) for name in group):
                    self._names = {a: b for a, b in self._names.items() if a not in group}

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def peek(self, name: str) -> Any:
        return self._cells.get(self._find(name))  # type: ignore[arg-type]

    def take(self, name: str) -> Any:
        self.unread.discard(self._find(name))
        return self.peek(name)

    def text(self, name: str) -> str:
        value = self.take(name)
        if not isinstance(value, str | None):
            raise ValueError(f"{self._find(name)!r} is {value!r:.100}, but must be text.")
        return value or ""

    def refuse_unread(self, names: Iterable[str], read: str) -> None:
        """Data sets often hold a text twice, so a column that repeats what was `read` may stay."""
        for name in sorted(self.unread.intersection(names)):
            if not all(chats.is_within(x, read) for x in _texts_in(self._cells[name])):
                raise UnclearColumns(
                    f"the row is ambiguous: {name!r} would be left out, but may be part of it."
                )

    def _find(self, name: str) -> str | None:
        for each in (name, *_ALIASES.get(name, ())):
            if self._cells.get(found := self._names.get(each, "")) is not None:
                return found
        return None


def _texts_in(value: Any) -> Iterator[str]:
    value = chats.from_cell(value) if chats.is_chat_as_text(value) else chats.plain(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in(value.get("content") or value.get("value"))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
