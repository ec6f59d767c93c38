"""One row of data as a prompt and its other columns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxppo.lm.data import chats, layouts
from jaxppo.lm.data.chats import Prompt
from jaxppo.lm.data.tables import column_key

PROMPT_COLUMNS = ("prompt", "messages", "text")
"""The first of these that a row fills is its prompt."""

_END_MARK = re.compile(r"(?<!\s)\s*(<[^<>]{1,20}>\s*)?\Z")


class Row(NamedTuple):
    prompt: Prompt | None
    """None if it is empty."""
    column: str | None
    """Where the prompt was."""
    fields: dict[str, Any]
    doubt: str | None = None
    """Why the row may not be what its author meant."""
    layout: str | None = None


def split_row(row: Any, candidates: Sequence[str], legacy: bool) -> Row:
    """The prompt is in the first of the `candidates` that the row fills."""
    if not isinstance(row, Mapping):
        return Row(_checked_prompt(row), None, {})
    names = {column_key(name): name for name in row}
    present = [names[key] for key in candidates if key in names]
    usual = candidates == PROMPT_COLUMNS and not legacy
    is_pair = not legacy and candidates == ("chosen",) and "rejected" in names
    other = None
    if is_pair or (usual and _lacks_a_prompt(row, names)):
        other = layouts.read_prompt(row, is_pair)
    if not (present or other):
        raise ValueError(
            f"the row has the columns {list(row)}, and needs {' or '.join(map(repr, candidates))}"
            + ", or the layout of ShareGPT, Alpaca or HH." * usual
            + "." * (not usual)
        )
    found = None if other else present[0] if legacy else _filled(row, present)
    layout, given = other or ("verl" if layouts.is_verl(row) else None, row[found])
    if column_key(found) == "messages" and isinstance(given, str) and given.strip():
        raise ValueError(
            "'messages' holds text, not a list of messages. Keep chats in a .jsonl file, or name "
            "a column of plain text 'prompt'."
        )
    fields = {str(name): value for name, value in row.items() if name != found}
    if clash := fields.keys() & {"prompts", "completions"}:
        raise ValueError(f"rename the column {min(clash)!r}: reward functions use that name.")
    prompt, doubt = _checked_prompt(given), None
    if isinstance(prompt, chats.Chat) and not legacy:
        doubt = chats.add_arguments(prompt, {key: row[name] for key, name in names.items()})
    elif usual and prompt and layouts.has_chat_answers(row):
        doubt = (
            "the prompt is plain text, so it gets no chat template, but the pair is read as a chat "
            'in the other stages. To take its prompt here too, set prompt_column="chosen".'
        )
    return Row(prompt, None if other else str(found), fields, doubt, layout)


def _lacks_a_prompt(row: Mapping[Any, Any], names: Mapping[str, Any]) -> bool:
    """Alpaca's `text` is none: it is the whole example, with the answer."""
    cells = {key: chats.plain(row[name]) for key, name in names.items()}
    if any(cells.get(key) is not None for key in ("prompt", "messages")):
        return False
    text, asked, answer = map(cells.get, ("text", "instruction", "output"))
    if not (isinstance(text, str) and isinstance(asked, str) and isinstance(answer, str)):
        return text is None
    return asked.strip() in text and _END_MARK.sub("", text).endswith(answer.strip())


def _filled(row: Mapping[Any, Any], names: list[Any]) -> Any:
    """Merged data sets have null in the columns that a row lacks, or else nothing beside a chat."""
    values = {name: chats.plain(row[name]) for name in names}
    names = [name for name in names if values[name] is not None] or names
    first = values[names[0]]
    if isinstance(first, str | list) and not (first.strip() if isinstance(first, str) else first):
        return next((x for x in names if isinstance(values[x], list) and values[x]), names[0])
    return names[0]


def _checked_prompt(prompt: Any) -> Prompt | None:
    if prompt is None:
        return None
    if isinstance(prompt, str):
        chats.check_text(prompt)
        return str(prompt) if prompt.strip() else None
    if getattr(prompt, "ndim", None) == 1:  # As pandas reads a chat from Parquet.
        prompt = prompt.tolist()
    if not isinstance(prompt, list | tuple):
        raise ValueError(f"the prompt is {prompt!r:.100}; give text or a list of chat messages.")
    chat = chats.Chat(map(chats.checked_message, prompt), chats.arguments_of(prompt))
    chat.plain = getattr(prompt, "plain", None)
    chats.check_text(text := chats.as_text(chat))
    if not text.strip():
        return None
    if chat[-1]["role"] == "assistant":
        raise ValueError("the chat ends with the assistant's answer; end it before that message.")
    return chat
