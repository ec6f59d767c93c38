"""Refuses a row if a column that its layout did not read would change what is learned."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.cells import Cells, UnclearColumns, UnusedColumn

_NO = ("false", "no", "bad", "wrong", "incorrect", "rejected", "undesirable")
_IGNORED_TOKEN = -100
# A shorter text may turn up in another by chance.
_DISTINCTIVE = 20
_LONGEST_END_MARK = 20
_START_OF_WORD, _END_OF_WORD = re.compile(r"(?<![A-Za-z0-9])"), re.compile(r"(?![A-Za-z0-9])")
_END_OF_TEXT = re.compile(r"[^\w\n]{0,3}$", re.M)
_QUOTES = ('""', "''", "``", "\u201c\u201d")


class Texts:
    """Texts that have been read. Data sets often hold one of them again, in another column."""

    def __init__(self, parts: Iterable[Any]) -> None:
        parts = list(parts)
        each = [*_texts_in(parts), *_texts_in([getattr(x, "plain", None) for x in parts])]
        self._each, self._whole = set(each), "\n".join(each)

    def repeat(self, value: Any, *, strictly: bool = False) -> bool:
        """Whether they hold it word for word. `strictly`, a short one must also end one of them."""
        place = 0
        for text in _texts_in(value):
            if text in self._each:
                continue
            # From the last find on, so that a list of many passages costs one pass.
            place = self._find(text, place, strictly)
            if place < 0 and (place := self._find(text, 0, strictly)) < 0:
                return False
        return True

    def have(self, answer: Any, *, strictly: bool = False) -> bool:
        """As `repeat`, but a number counts as its text, and other data as absent."""
        answer = str(answer) if isinstance(answer, int | float) else answer
        return any(_texts_in(answer)) and self.repeat(answer, strictly=strictly)

    def _find(self, text: str, start: int, at_an_end: bool) -> int:
        """A short text counts only as whole words."""
        whole, after = self._whole, _END_OF_TEXT if at_an_end else _END_OF_WORD
        while (place := whole.find(text, start)) >= 0 and len(text) < _DISTINCTIVE:
            if _START_OF_WORD.match(whole, place) and after.match(whole, place + len(text)):
                break
            start = place + 1
        return place


def has_input(prompt: str, given: str) -> bool:
    """A word or two may be in a sentence by chance, unless quoted or at the end of a line."""
    if not Texts([prompt]).repeat(given):
        return False
    is_quoted = any(given.strip().join(marks) in prompt for marks in _QUOTES)
    lines = Texts([prompt, *prompt.splitlines()])
    return is_quoted or len(given.split()) > 2 or lines.repeat(given, strictly=True)


def ends_with(text: Any, answer: Any) -> bool:
    """As a whole example does, but for a mark such as `</s>`."""
    return Texts([str(text)[-len(str(answer)) - _LONGEST_END_MARK :]]).have(answer)


def refuse_media(cells: Cells) -> None:
    for name in cells.filled("media"):
        if chats.from_cell(cells.values[name]) not in (None, []):
            raise UnusedColumn(name, "is filled, but only text is read.")


def refuse_unread_tools(cells: Cells) -> None:
    for name in cells.left_over("tools"):
        if (value := chats.from_cell(cells.values[name])) in (None, []):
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


def refuse_marks(cells: Cells, is_text: bool) -> None:
    """Beside a whole text, a `label` of 0 is the name of a class."""
    for name in cells.filled("label", "weight", "mask"):
        value = cells.values[name]
        number = _as_number(value)
        if name in cells.filled("label"):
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


def refuse_unread_prompts(cells: Cells, asked: list[Any], answers: Iterable[Any]) -> None:
    """An input's words may well turn up in the answer, so only what is `asked` can repeat it."""
    if not cells.left_over("prompt", "instruction", "messages", "system", "input", "history"):
        return
    prompt, others = Texts(asked), cells.left_over("prompt", "instruction", "messages")
    for name in cells.left_over("system", "input", "history"):
        if not prompt.repeat(cells.values[name]):
            advice = " To read it, name it in columns too." * bool(cells.named)
            raise UnusedColumn(name, f"would be left out, but may be part of the prompt.{advice}")
    _refuse_unrepeated(cells, others, Texts([*asked, *answers]) if others else prompt)


def refuse_unread_material(cells: Cells, prompt: Any) -> None:
    """A bare question may be about a passage, or have answers to choose from."""
    for name in cells.filled("material"):
        value = chats.from_cell(cells.values[name])
        if isinstance(value, Mapping):
            value = value.get("text", list(value.values()))
        each = value if isinstance(value := chats.plain(value), list | tuple) else [value]
        if not Texts([prompt]).repeat([str(x) if isinstance(x, int | float) else x for x in each]):
            raise UnusedColumn(name, "would be left out. Put what the model needs in the question.")


def refuse_unread_answers(cells: Cells, read: Iterable[Any]) -> None:
    names = cells.left_over("completion", "chosen", "reasoning")
    if "completion" in cells and cells.name("completion") not in ("completion", *names):
        # Of `response` and `answer`, say, neither is plainly the one to learn.
        taken = cells.peek("completion")
        for name in cells.left_over("completion"):
            if str(cells.values[name]).strip() != str(taken).strip():
                raise UnclearColumns(
                    f"the row is ambiguous: {cells.name('completion')!r} or {name!r} may be the "
                    "answer to learn."
                )
    # Beside a chat or a completion, these hold the result against which answers are checked.
    if names := [name for name in names if name not in ("answer", "solution")]:
        _refuse_unrepeated(cells, names, Texts(read))


def _refuse_unrepeated(cells: Cells, names: list[str], read: Texts) -> None:
    for name in names:
        if not read.repeat(cells.values[name]):
            raise UnclearColumns(
                f"the row is ambiguous: {name!r} would be left out, but may be part of it."
            )


def _as_number(value: Any) -> float | None:
    """A table holds numbers and flags as text."""
    if isinstance(value, str) and (word := value.strip().casefold()) in (*_NO, "true"):
        return float(word == "true")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _masks_tokens(value: Any) -> bool:
    each = chats.from_cell(value)
    return isinstance(each, list) and any(x is False or x == _IGNORED_TOKEN for x in each)


def _texts_in(value: Any) -> Iterator[str]:
    """With single spaces."""
    value = chats.from_cell(value) if chats.is_chat_as_text(value) else chats.plain(value)
    if isinstance(value, str):
        if value.strip() not in ("", "[]"):
            yield " ".join(value.split())
    elif isinstance(value, Mapping):
        for key in ("content", "value", "text", "reasoning_content", "thinking"):
            yield from _texts_in(value.get(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
