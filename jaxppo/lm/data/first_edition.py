"""How runs of tokenization edition 1 read rows and chats, so that they resume unchanged."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.columns import Columns, is_blank
from jaxppo.lm.data.tables import column_key

_ARGUMENTS = ("tools", "chat_template_kwargs")
_SHARED = (*_ARGUMENTS, "system", "chosen", "rejected", "margin")
_ALPACA = {
    "instruction": ("instruction", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
}
_END_MARK = re.compile(r"(?<!\s)\s*(<[^<>]{1,20}>\s*)?\Z")


def lists_real_files(names: Iterable[Any]) -> bool:
    """Returns False for sentences that only end like files' names, which were taken for rows."""
    return any(
        os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
        or (name.isascii() and " " not in name)
        or ("*" in name and os.sep in name)
        for name in map(str, names)
    )


def is_trained(message: chats.Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def for_template(message: chats.Message) -> chats.Message:
    """Prepares a message for any template, taking every list for the parts of a text."""
    content = (ready := chats.for_template(message))["content"]
    return ready | {"content": chats.joined_parts(content)} if isinstance(content, list) else ready


def example_row(row: Any, columns: Columns, pair: bool) -> Any:
    """Narrows a supervised stage's row to the columns that were read."""
    if not isinstance(row, Mapping):
        return row
    values = {column_key(name): chats.plain(value) for name, value in row.items()}
    if columns:
        named = {ours: values.get(column_key(theirs)) for ours, theirs in columns.items()}
        values = {name: values.get(name) for name in _ARGUMENTS} | named

    def first(*names: str) -> Any:
        return next((values[name] for name in names if values.get(name) is not None), None)

    chat = {"messages": first("messages") or first("conversations", "conversation")}
    answer = first("completion", "response", "output", "answer")
    prompted = {"prompt": first("prompt"), "completion": None if pair else answer}
    alpaca = {ours: first(*names) for ours, names in _ALPACA.items()}
    kept = {name: values.get(name) for name in _SHARED}
    if chat["messages"] and not (pair and prompted["prompt"]):
        return kept | chat
    is_alone = prompted["prompt"] == "" and not alpaca["instruction"]
    if prompted["prompt"] or (is_alone and answer):
        return kept | prompted
    if alpaca["instruction"] is None or pair:
        alpaca["output"] = None
    is_asked = alpaca["instruction"] is not None
    if kept["chosen"] is None and not first("text"):
        is_alpaca = is_asked
    else:
        is_alpaca = any(alpaca.values()) and (is_asked or kept["chosen"] is not None)
    if is_alpaca:
        return kept | alpaca | {"history": first("history")}
    if kept["chosen"] is None:
        return kept | {"text": first("text") or ""}
    # A pair with a blank prompt took its answers' common words, and was left out if it had none.
    has_words = isinstance(kept["chosen"], str) and kept["chosen"][:1] == str(kept["rejected"])[:1]
    return kept if has_words else kept | {"prompt": prompted["prompt"]}


def prompt_row(row: Any, column: str | None, legacy: bool) -> tuple[Any, str | None]:
    """Narrows a prompt's row. Also returns its column, if the prompt came from just one."""
    if not isinstance(row, Mapping):
        return row, None
    values = {column_key(name): chats.plain(value) for name, value in row.items()}
    names = [column_key(column)] if column else ["prompt", "messages", "text"]
    present = [name for name in names if name in values]
    is_pair = names == ["chosen"] and "rejected" in values and not legacy
    if is_pair or not (column or legacy or _has_a_prompt(values)):
        is_pair |= not any(values.get(x) for x in ("conversations", "conversation", "instruction"))
        is_pair &= values.get("chosen") is not None
        if is_pair or values.keys() & {"conversations", "conversation", "instruction"}:
            return example_row(values, {}, is_pair), None
    if not present:
        raise ValueError(f"the row has the columns {list(row)}, and needs one of {names}.")
    if not legacy:
        present = [name for name in present if values[name] is not None] or present
        if is_blank(values[present[0]]):
            present = [x for x in present if isinstance(values[x], list) and values[x]] or present
    if isinstance(prompt := values[present[0]], str | None):
        return prompt, present[0]
    arguments = {} if legacy else {name: values.get(name) for name in _ARGUMENTS}
    if not chats.are_tools(chats.parse_json(arguments.get("tools"))):
        arguments.pop("tools", None)
    return {"prompt": prompt} | arguments, present[0]


def _has_a_prompt(values: Mapping[str, Any]) -> bool:
    """Returns whether a column holds a prompt. Alpaca's `text` is the whole example."""
    if any(values.get(key) is not None for key in ("prompt", "messages")):
        return True
    text, asked, answer = map(values.get, ("text", "instruction", "output"))
    if not (isinstance(text, str) and isinstance(asked, str) and isinstance(answer, str)):
        return text is not None
    return not (asked.strip() in text and _END_MARK.sub("", text).endswith(answer.strip()))
