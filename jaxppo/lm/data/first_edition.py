"""Narrows a row to what runs of tokenization edition 1 read, so that they resume unchanged."""

import re
from collections.abc import Mapping
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.cells import Columns, is_blank
from jaxppo.lm.data.tables import column_key

_ARGUMENTS = ("tools", "chat_template_kwargs")
_SHARED = (*_ARGUMENTS, "system", "chosen", "rejected", "margin")
_ALPACA = {
    "instruction": ("instruction", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
}
_END_MARK = re.compile(r"(?<!\s)\s*(<[^<>]{1,20}>\s*)?\Z")


def example_row(row: Any, columns: Columns, pair: bool) -> Any:
    if not isinstance(row, Mapping):
        return row
    cells = {column_key(name): chats.plain(value) for name, value in row.items()}
    if columns:
        named = {ours: cells.get(column_key(theirs)) for ours, theirs in columns.items()}
        cells = {name: cells.get(name) for name in _ARGUMENTS} | named

    def first(*names: str) -> Any:
        return next((cells[name] for name in names if cells.get(name) is not None), None)

    chat = {"messages": first("messages") or first("conversations", "conversation")}
    answer = first("completion", "response", "output", "answer")
    prompted = {"prompt": first("prompt"), "completion": None if pair else answer}
    alpaca = {ours: first(*names) for ours, names in _ALPACA.items()}
    kept = {name: cells.get(name) for name in _SHARED}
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
    """Also returns the prompt's column, if it has one. Nothing else was then added to it."""
    if not isinstance(row, Mapping):
        return row, None
    cells = {column_key(name): chats.plain(value) for name, value in row.items()}
    names = [column_key(column)] if column else ["prompt", "messages", "text"]
    present = [name for name in names if name in cells]
    is_pair = names == ["chosen"] and "rejected" in cells and not legacy
    if is_pair or not (column or legacy or _has_a_prompt(cells)):
        is_pair |= not any(cells.get(x) for x in ("conversations", "conversation", "instruction"))
        is_pair &= cells.get("chosen") is not None
        if is_pair or cells.keys() & {"conversations", "conversation", "instruction"}:
            return example_row(cells, {}, is_pair), None
    if not present:
        raise ValueError(f"the row has the columns {list(row)}, and needs one of {names}.")
    if not legacy:
        present = [name for name in present if cells[name] is not None] or present
        if is_blank(cells[present[0]]):
            present = [x for x in present if isinstance(cells[x], list) and cells[x]] or present
    if isinstance(prompt := cells[present[0]], str | None):
        return prompt, present[0]
    arguments = {} if legacy else {name: cells.get(name) for name in _ARGUMENTS}
    if not chats.are_tools(chats.from_cell(arguments.get("tools"))):
        arguments.pop("tools", None)
    return {"prompt": prompt} | arguments, present[0]


def _has_a_prompt(cells: Mapping[str, Any]) -> bool:
    """Alpaca's `text` is none: it is the whole example, with the answer."""
    if any(cells.get(key) is not None for key in ("prompt", "messages")):
        return True
    text, asked, answer = map(cells.get, ("text", "instruction", "output"))
    if not (isinstance(text, str) and isinstance(asked, str) and isinstance(answer, str)):
        return text is not None
    return not (asked.strip() in text and _END_MARK.sub("", text).endswith(answer.strip()))
