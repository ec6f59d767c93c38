"""One row of data as a prompt and its other columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxppo.lm.data import chats
from jaxppo.lm.data.prompt_tables import column_key

Prompt = str | list[dict[str, Any]]
"""Plain text, or chat messages: [{"role": "user", "content": "..."}]."""


class Row(NamedTuple):
    prompt: Prompt | None
    """None if it is empty."""
    column: str | None
    """Where the prompt was."""
    fields: dict[str, Any]
    doubt: str | None = None
    """Why the row may not be what its author meant."""


def split_row(row: Any, candidates: Sequence[str], legacy: bool) -> Row:
    """The prompt is in the first of the `candidates` that the row fills."""
    if not isinstance(row, Mapping):
        return Row(_checked_prompt(row), None, {})
    names = {column_key(name): name for name in row}
    present = [names[key] for key in candidates if key in names]
    if not present:
        raise ValueError(
            f"the row has the columns {list(row)}, and needs {' or '.join(map(repr, candidates))}."
        )
    found = present[0] if legacy else _filled(row, present)
    if column_key(found) == "messages" and isinstance(row[found], str) and row[found].strip():
        raise ValueError(
            "'messages' holds text, not a list of messages. Keep chats in a .jsonl file, or name "
            "a column of plain text 'prompt'."
        )
    fields = {str(name): value for name, value in row.items() if name != found}
    if clash := fields.keys() & {"prompts", "completions"}:
        raise ValueError(f"rename the column {min(clash)!r}: reward functions use that name.")
    prompt, doubt = _checked_prompt(row[found]), None
    if isinstance(prompt, chats.Chat) and not legacy:
        doubt = _add_arguments(prompt, {key: row[name] for key, name in names.items()})
    return Row(prompt, str(found), fields, doubt)


def _filled(row: Mapping[Any, Any], names: list[Any]) -> Any:
    """Merged data sets have null in the columns that a row lacks, or else nothing beside a chat."""
    values = {name: chats.plain(row[name]) for name in names}
    names = [name for name in names if values[name] is not None] or names
    first = values[names[0]]
    if isinstance(first, str | list) and not (first.strip() if isinstance(first, str) else first):
        return next((x for x in names if isinstance(values[x], list) and values[x]), names[0])
    return names[0]


def _add_arguments(chat: chats.Chat, cells: Mapping[str, Any]) -> str | None:
    if (arguments := chats.from_cell(cells.get("chat_template_kwargs"))) is not None:
        chats.check_arguments(arguments)
        # Arrow gives each row the keys of all rows, with null for those that it lacks.
        chat.arguments |= {name: x for name, x in arguments.items() if x is not None}
    tools = chats.from_cell(cells.get("tools"))
    if chats.are_tools(tools):
        chat.arguments["tools"] = tools
    elif tools is not None:
        return "'tools' is no list of JSON schemas, so it goes to the reward, not to the template."
    return None


def _checked_prompt(prompt: Any) -> Prompt | None:
    if prompt is None:
        return None
    if isinstance(prompt, str):
        _check_text(prompt)
        return str(prompt) if prompt.strip() else None
    if getattr(prompt, "ndim", None) == 1:  # As pandas reads a chat from Parquet.
        prompt = prompt.tolist()
    if not isinstance(prompt, list | tuple):
        raise ValueError(f"the prompt is {prompt!r:.100}; give text or a list of chat messages.")
    chat = chats.Chat(map(chats.checked_message, prompt), chats.arguments_of(prompt))
    _check_text(text := chats.as_text(chat))
    if not text.strip():
        return None
    if chat[-1]["role"] == "assistant":
        raise ValueError("the chat ends with the assistant's answer; end it before that message.")
    return chat


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt holds {text[error.start]!r}, half of a character; remove it."
        ) from None
