"""Refuses a row if a column that its layout did not read would change what is learned."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.columns import Row, UnclearColumns, UnusedColumn

_NEGATIVE_LABELS = ("false", "no", "bad", "wrong", "incorrect", "rejected", "undesirable")
_IGNORED_TOKEN = -100
# A shorter text may turn up in another by chance.
_MIN_DISTINCTIVE_LENGTH = 20
MAX_END_MARK_LENGTH = 20
_START_OF_WORD, _END_OF_WORD = re.compile(r"(?<![A-Za-z0-9])"), re.compile(r"(?![A-Za-z0-9])")
_END_OF_TEXT = re.compile(r"[^\w\n]{0,3}$", re.M)
_QUOTES = ('""', "''", "``", "\u201c\u201d")


class TextIndex:
    """Texts that have been read. Data sets often hold one of them again, in another column."""

    def __init__(self, parts: Iterable[Any]) -> None:
        parts = list(parts)
        each = [*_texts_in(parts), *_texts_in([getattr(x, "plain", None) for x in parts])]
        self._each, self._whole = set(each), "\n".join(each)

    def contains(self, value: Any, *, strictly: bool = False) -> bool:
        """Looks for the value word for word. `strictly`, a short one must also end a text."""
        place = 0
        for text in _texts_in(value):
            if text in self._each:
                continue
            # From the last find on, so that a list of many passages costs one pass.
            place = self._find(text, place, strictly)
            if place < 0 and (place := self._find(text, 0, strictly)) < 0:
                return False
        return True

    def contains_answer(self, answer: Any, *, strictly: bool = False) -> bool:
        """Works like `contains`, but takes a number as its text, and other data as absent."""
        answer = str(answer) if isinstance(answer, int | float) else answer
        return any(_texts_in(answer)) and self.contains(answer, strictly=strictly)

    def _find(self, text: str, start: int, at_an_end: bool) -> int:
        """Returns the text's position, or -1. A short text must match whole words."""
        whole, after = self._whole, _END_OF_TEXT if at_an_end else _END_OF_WORD
        while (place := whole.find(text, start)) >= 0 and len(text) < _MIN_DISTINCTIVE_LENGTH:
            if _START_OF_WORD.match(whole, place) and after.match(whole, place + len(text)):
                break
            start = place + 1
        return place


def has_input(prompt: str, given: str) -> bool:
    """Returns whether the prompt has the input. A word or two must be quoted or end a line."""
    if not TextIndex([prompt]).contains(given):
        return False
    is_quoted = any(given.strip().join(marks) in prompt for marks in _QUOTES)
    lines = TextIndex([prompt, *prompt.splitlines()])
    return is_quoted or len(given.split()) > 2 or lines.contains(given, strictly=True)


def ends_with(text: Any, answer: Any) -> bool:
    """Returns whether the text ends with the answer, but for a mark such as `</s>`."""
    return TextIndex([str(text)[-len(str(answer)) - MAX_END_MARK_LENGTH :]]).contains_answer(answer)


def refuse_media(row: Row) -> None:
    for name in row.filled("media"):
        if chats.parse_json(row.values[name]) not in (None, []):
            raise UnusedColumn(name, "is filled, but only text is read.")


def refuse_unread_tools(row: Row) -> None:
    for name in row.unused("tools"):
        if (value := chats.parse_json(row.values[name])) in (None, []):
            continue
        if chats.are_tools(value):
            raise UnusedColumn(name, "would be left out, as the row is no chat, or has others.")
        raise UnusedColumn(name, f"is {value!r:.100}, but must be a list of JSON schemas.")


def refuse_quoted_flags(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, str) and value.casefold() == "false":
            raise ValueError(
                f"chat_template_kwargs has the text {value!r} for {name}, which a template takes "
                "for true. Leave out the quotes."
            )


def refuse_labels_and_weights(row: Row, is_text: bool) -> None:
    """Refuses labels and weights that mask an answer. Beside plain text, label 0 is a class."""
    for name in row.filled("label", "weight", "mask"):
        value = row.values[name]
        number = _as_number(value)
        if name in row.filled("label"):
            is_class = is_text and name in ("label", "labels") and value is not False
            if _masks_tokens(value) or (number is not None and number < 1 and not is_class):
                raise UnusedColumn(
                    name,
                    f"is {value!r:.50}, which marks an answer that is not to be learned. Leave "
                    "such rows out.",
                )
        elif number != 1:
            raise UnusedColumn(
                name, f"is {value!r:.50}, but each token of each answer has the same weight here."
            )


def refuse_unread_prompts(row: Row, asked: list[Any], answers: Iterable[Any]) -> None:
    """Refuses unread context that is not in `asked`. An answer may have its words by chance."""
    if not row.unused("prompt", "instruction", "messages", "system", "input", "history"):
        return
    prompt, others = TextIndex(asked), row.unused("prompt", "instruction", "messages")
    for name in row.unused("system", "input", "history"):
        if not prompt.contains(row.values[name]):
            advice = " To read it, name it in columns too." * bool(row.named)
            raise UnusedColumn(name, f"would be left out, but may be part of the prompt.{advice}")
    _refuse_unrepeated(row, others, TextIndex([*asked, *answers]) if others else prompt)


def refuse_unread_material(row: Row, prompt: Any) -> None:
    """Refuses a question's passage or choices if the prompt does not include them."""
    for name in row.filled("material"):
        value = chats.parse_json(row.values[name])
        if isinstance(value, Mapping):
            value = value.get("text", list(value.values()))
        each = value if isinstance(value := chats.plain(value), list | tuple) else [value]
        if not TextIndex([prompt]).contains(
            [str(x) if isinstance(x, int | float) else x for x in each]
        ):
            raise UnusedColumn(name, "would be left out. Put what the model needs in the question.")


def refuse_unread_answers(row: Row, read: Iterable[Any]) -> None:
    names = row.unused("completion", "chosen", "reasoning")
    if "completion" in row and row.name("completion") not in ("completion", *names):
        # Of `response` and `answer`, say, neither is plainly the one to learn.
        taken = row.peek("completion")
        for name in row.unused("completion"):
            if str(row.values[name]).strip() != str(taken).strip():
                raise UnclearColumns(
                    f"the row is ambiguous: {row.name('completion')!r} or {name!r} may be the "
                    "answer to learn."
                )
    # Beside a chat or a completion, these hold the result against which answers are checked.
    if names := [name for name in names if name not in ("answer", "solution")]:
        _refuse_unrepeated(row, names, TextIndex(read))


def _refuse_unrepeated(row: Row, names: list[str], read: TextIndex) -> None:
    for name in names:
        if not read.contains(row.values[name]):
            raise UnclearColumns(
                f"the row is ambiguous: {name!r} would be left out, but may be part of it."
            )


def _as_number(value: Any) -> float | None:
    """Returns a value as a number, if it is one. A table holds numbers and flags as text."""
    if isinstance(value, str) and (word := value.strip().casefold()) in (*_NEGATIVE_LABELS, "true"):
        return float(word == "true")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _masks_tokens(value: Any) -> bool:
    each = chats.parse_json(value)
    return isinstance(each, list) and any(x is False or x == _IGNORED_TOKEN for x in each)


def _texts_in(value: Any) -> Iterator[str]:
    """Yields all texts in a value, with single spaces."""
    value = chats.parse_json(value) if chats.is_chat_as_text(value) else chats.plain(value)
    if isinstance(value, str):
        if value.strip() not in ("", "[]"):
            yield " ".join(value.split())
    elif isinstance(value, Mapping):
        for key in ("content", "value", "text", "reasoning_content", "thinking"):
            yield from _texts_in(value.get(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
