"""Chats: checking their messages and arguments, and rendering them with a model's template."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]
"""Plain text, or chat messages: [{"role": "user", "content": "..."}]."""

USUAL_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
"""Of templates, and so likely to be given in the wrong place."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""", re.S
)
_TEXT_PARTS = ("text", "input_text", "output_text")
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
        self.plain: str | None = getattr(messages, "plain", None)
        """Its layout's own text for it, which a model without a template reads."""


def arguments_of(prompt: object) -> Mapping[str, Any]:
    return prompt.arguments if isinstance(prompt, Chat) else {}


def as_text(messages: Iterable[Mapping[str, Any]]) -> str:
    """For a model that has no template."""
    return "\n\n".join(message.get("content") or "" for message in messages)


def checked_message(message: Any) -> Message:
    if is_mapping := isinstance(message, Mapping):
        message = _from_openai(message)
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


def _from_openai(message: Mapping[str, Any]) -> Message:
    """Joins content parts, and brings a function call of the older kind up to date."""
    message = {key: plain(value) for key, value in message.items()}
    if message.get("role") == "function":
        message["role"] = "tool"
    if message.get("function_call") and not message.get("content"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = "".join(map(_text_of, parts))
    return message


def _text_of(part: Any) -> str:
    is_text = isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS
    if not isinstance(text := part.get("text") if is_text else part, str):
        raise ValueError(f"a message has the content part {part!r:.100}, but only text is read.")
    return text


def for_template(message: Message) -> Message:
    """Templates ask whether a key is there, and write a call's arguments as JSON themselves."""
    filled = {"content": ""} | {key: x for key, x in message.items() if x is not None}
    older = [{"type": "function", "function": x} for x in [filled.get("function_call")] if x]
    if calls := filled.pop("tool_calls", None) or older:
        filled["tool_calls"] = list(
            map(_call, calls if isinstance(calls, list | tuple) else [calls])
        )
    return filled


def first_unwritten(messages: Iterable[Message], text: str) -> str | None:
    """Names what is missing from a template's text. It drops what it does not know in silence."""
    for message in map(for_template, messages):
        content = message["content"].strip()
        if not is_within(content, text):
            return f"text of a message whose role is {message['role']!r}"
        names = [(call.get("function") or call)["name"] for call in message.get("tool_calls", ())]
        for name in names:
            if text.count(name) < content.count(name) + names.count(name):
                return f"the call of the tool {name!r}"
    return None


def is_within(part: str, text: str) -> bool:
    """Allows for other spacing and escapes."""
    return part in text or all(word in text for word in re.findall(r"\w+", part))


def _call(call: Any) -> Message:
    function = isinstance(call, Mapping) and (call.get("function") or call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"the tool call {call!r:.100} names no function.")
    given = function.get("arguments")
    parsed = {**function, "arguments": _as_data(from_cell(given) or {})}
    if not isinstance(parsed["arguments"], Mapping):
        raise ValueError(f"a tool call has the arguments {given!r:.100}, which are no JSON object.")
    return parsed if function is call else {**call, "function": parsed}


def _as_data(value: Any) -> Any:
    """Without pandas' arrays, which JSON cannot write."""
    if isinstance(value := plain(value), Mapping):
        return {name: _as_data(item) for name, item in value.items()}
    return list(map(_as_data, value)) if isinstance(value, list) else value


def add_arguments(chat: Chat, cells: Mapping[str, Any]) -> str | None:
    """Takes a row's `chat_template_kwargs` and `tools`. Returns a doubt about the latter."""
    if (arguments := from_cell(cells.get("chat_template_kwargs"))) is not None:
        check_arguments(arguments)
        # Arrow gives each row the keys of all rows, with null for those that it lacks.
        chat.arguments |= {name: x for name, x in arguments.items() if x is not None}
    tools = from_cell(cells.get("tools"))
    if are_tools(tools):
        chat.arguments["tools"] = _as_data(tools)
    elif tools is not None:
        return "'tools' is no list of JSON schemas, so it goes to the reward, not to the template."
    return None


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text holds {text[error.start]!r}, half of a character; remove it."
        ) from None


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


def is_chat_as_text(value: Any) -> bool:
    """A table's cell can hold a chat only as text."""
    return isinstance(value, str) and bool(_CHAT_AS_TEXT.match(value))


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
