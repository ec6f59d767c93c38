"""Chats: checking their messages and arguments, and rendering them with a model's template."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

USUAL_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
"""Of templates, and so likely to be given in the wrong place."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
# `apply_chat_template` takes these for itself.
_RESERVED = (
    *("conversation", "conversations", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "sanitize_control_tokens"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict"),
    "return_assistant_tokens_mask",
)
# transformers lets no function into a template, so this macro hides its clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{% set text = namespace(value=part) %}{% for code, value in date_of_run.items() %}"
    "{% set text.value = text.value.replace(code, value) %}{% endfor %}"
    "{{ text.value }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class Chat(list[dict[str, Any]]):
    """Messages, which carry their row's arguments for the chat template."""

    def __init__(self, messages: Iterable[Any] = (), arguments: Mapping[str, Any] | None = None):
        super().__init__(messages)
        self.arguments = dict(arguments or {})


def arguments_of(prompt: object) -> Mapping[str, Any]:
    return prompt.arguments if isinstance(prompt, Chat) else {}


def as_text(messages: Iterable[Mapping[str, Any]]) -> str:
    """For a model that has no template."""
    return "\n\n".join(message.get("content") or "" for message in messages)


def checked_message(message: Any) -> dict[str, Any]:
    is_mapping = isinstance(message, Mapping)
    only_calls = is_mapping and message.get("tool_calls") and message.get("content") is None
    texts = ("role",) if only_calls else ("role", "content")
    if not is_mapping or not all(isinstance(message.get(key), str) for key in texts):
        raise ValueError(
            f"{message!r:.100} is no chat message. Each needs text for 'role' and 'content'."
        )
    # A chat template copies or drops a role that it does not know, without a word.
    role = message["role"].strip().casefold()
    if role not in _ROLES:
        raise ValueError(f"a message has the role {message['role']!r}; use one of {_ROLES}.")
    checked = {key: str(message[key]) for key in texts} | {"role": role}
    return checked | {key: value for key, value in message.items() if key not in checked}


def check_arguments(arguments: Any) -> None:
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise ValueError(
            f"chat_template_kwargs is {arguments!r:.100}, but must be a dict such as "
            '{"enable_thinking": false}.'
        )
    if taken := [name for name in arguments if name in _RESERVED]:
        raise ValueError(
            f"chat_template_kwargs sets {taken[0]!r}, which is no variable of a template, and "
            "which jaxppo sets itself. Leave it out."
        )
    if arguments.get("tools") is not None and not are_tools(arguments["tools"]):
        raise ValueError(
            f"chat_template_kwargs has the tools {arguments['tools']!r:.100}; give a list of JSON "
            "schemas."
        )


def are_tools(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(tool, Mapping) or callable(tool) for tool in value
    )


def plain(value: Any) -> Any:
    """pandas marks a missing value with NaN, and holds a list as an array."""
    if isinstance(value, float) and value != value:
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def from_cell(value: Any) -> Any:
    """Data sets keep nested values as JSON text."""
    if not isinstance(value, str):
        return plain(value)
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        return value


def unread(pretrained: Any, names: Iterable[str]) -> list[str]:
    """The arguments that a tokenizer's templates never mention."""
    templates = pretrained.chat_template or ""
    text = " ".join(templates.values()) if isinstance(templates, Mapping) else templates
    return sorted(set(names) - set(re.findall(r"\w+", text)))


def template_options(
    pretrained: Any, arguments: Mapping[str, Any], date: datetime.date
) -> dict[str, Any]:
    """What to give `apply_chat_template`, so that it takes `date` for today."""
    template = pretrained.get_chat_template(tools=arguments.get("tools"))
    if "strftime_now" not in template:
        return dict(arguments)
    codes = set(re.findall(r"(?<!{)%[-_0^]?[A-Za-z]", template))
    values = {code: date.strftime(code) for code in codes}
    return {**arguments, "chat_template": _FIXED_CLOCK + template, "date_of_run": values}
