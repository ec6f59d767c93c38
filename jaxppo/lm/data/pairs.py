"""Reads preference pairs: a prompt, a chosen answer and a rejected one."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from jaxppo.lm.data import chats, column_checks
from jaxppo.lm.data import row_parts as parts
from jaxppo.lm.data.chats import Chat, Message
from jaxppo.lm.data.columns import ALIASES, Row, UnclearColumns
from jaxppo.lm.data.encoding import common_length
from jaxppo.lm.data.row_parts import Example

_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_HH_ANSWER = "\n\nAssistant:"


def has_pair(row: Row) -> bool:
    sides = [row.peek("chosen"), row.peek("rejected")]
    return any(sides) and all(isinstance(x, str | list | tuple | Mapping) for x in sides)


def read_pair(row: Row, chat: Chat, checked: bool) -> Example:
    """Reads a row that has both `chosen` and `rejected`. `chat` is its own, or empty."""
    answers: Any = [
        parts.text_or_messages(row.name(x), row.take(x)) for x in ("chosen", "rejected")
    ]
    chosen, rejected = answers
    if type(chosen) is not type(rejected):
        raise ValueError("one of 'chosen' and 'rejected' is text, and the other is messages.")
    are_texts = isinstance(chosen, str)
    if not are_texts and chosen and chosen[0]["role"] != "assistant":
        row.mark_unread("messages")
        return _diverging_chats(row, chosen, rejected)
    if are_texts and all(map(_HH_TURN.match, answers)):
        row.mark_unread("messages")
        return _hh(row, chosen, rejected)
    if parts.ends_with_answer(chat) and column_checks.TextIndex([chosen]).contains(chat[-1]):
        chat = Chat(parts.without_answer(chat), chat.arguments)
    if found := parts.find_prompt(row, chat, or_input=True):
        layout, prompt = found
        is_repeated = are_texts and isinstance(prompt, str) and " " in prompt.strip()
        is_repeated = is_repeated and all(x.startswith(prompt) for x in answers)
        if is_repeated and checked and not row.named:
            raise UnclearColumns("the row is ambiguous: both answers begin with the whole prompt.")
        names = {"prompt": "pairs", "Alpaca": "Alpaca pairs"}
        return parts.make_example(names.get(layout, f"pairs after {layout}"), prompt, answers)
    if row.values.keys() & {"prompt", *ALIASES["instruction"]}:  # pandas reads a blank as null.
        return Example("pairs", "", ("", ""))
    if are_texts and (prompt := _common_words(chosen, rejected)):
        return Example("pairs of texts", prompt, tuple(x[len(prompt) :] for x in answers))
    raise UnclearColumns("'chosen' and 'rejected' have no prompt, and no prompt in common.")


def with_rejected(row: Row, example: Example) -> Example:
    """Adds the row's rejected answer to an example whose own is the chosen, as ms-swift does."""
    if not example.answers:
        raise ValueError("the chat does not end with an answer, so there is none to prefer.")
    prompt, chosen = example.prompt, example.answers[0]
    rejected = parts.text_or_messages(row.name("rejected"), row.take("rejected"))
    layout = f"pairs after {example.layout}"
    if isinstance(rejected, list) and rejected and rejected[0]["role"] != "assistant":
        whole = parts.with_system(row, rejected)
        if whole[: len(prompt)] != prompt:
            raise ValueError("the chosen and the rejected must be the same chat up to an answer.")
        rejected = whole[len(prompt) :]
    return parts.make_example(layout, prompt, [chosen, rejected])


def read_margin(value: Any) -> float:
    number = chats.parse_json(value) or 0.0
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e30:
        raise ValueError(f"'margin' is {value!r:.100}, but must be a finite number.")
    return float(number)


def _diverging_chats(row: Row, chosen: list[Message], rejected: list[Message]) -> Example:
    same = common_length(chosen, rejected)
    starts = [i for i, x in enumerate(chosen[: same + 1]) if x["role"] == "assistant"]
    starts = [i for i in starts if i < len(rejected) and rejected[i]["role"] == "assistant"]
    if not starts or (starts[-1] < same < min(len(chosen), len(rejected))):
        raise ValueError("'chosen' and 'rejected' must be the same chat up to an answer.")
    prompt = parts.with_system(row, chosen[: starts[-1]])
    return Example("pairs of chats", prompt, (chosen[starts[-1] :], rejected[starts[-1] :]))


def _common_words(chosen: str, rejected: str) -> str:
    """Returns the common prefix, up to the space before the first word that differs."""
    common = chosen[: common_length(chosen, rejected)]
    return common[: max(map(common.rfind, " \n\t")) + 1].rstrip() or common.rstrip()


def _hh(row: Row, chosen: str, rejected: str) -> Example:
    """Reads two transcripts in the format of Anthropic's HH-RLHF."""
    common = chosen[: common_length(chosen, rejected)]
    if _HH_ANSWER not in common:
        raise ValueError("'chosen' and 'rejected' must be the same chat up to an 'Assistant:'.")
    # An answer may go on to spell out a further turn of the assistant's.
    asked = common.rfind("Human:", 0, common.rindex(_HH_ANSWER))
    end = common.index(_HH_ANSWER, max(asked, 0))
    pieces = _HH_TURN.split(chosen[:end])[1:]
    turns = itertools.groupby(zip(pieces[::2], pieces[1::2], strict=True), lambda turn: turn[0])
    prompt = Chat(
        {
            "role": parts.SHAREGPT_ROLES[who.lower()],
            "content": "\n\n".join(x.strip() for _, x in texts),
        }
        for who, texts in turns
    )
    end += len(_HH_ANSWER)
    chat = parts.with_system(row, prompt)
    opening = chat[0]["content"] if len(chat) > len(prompt) else ""
    chat.plain = opening + chosen[:end]
    answers = tuple([chats.assistant(x[end:].strip())] for x in (chosen, rejected))
    return Example("HH", chat, answers)
