"""Chats: checking their messages, and the arguments that they give a template."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]
"""Plain text, or chat messages: [{"role": "user", "content": "..."}]."""

USUAL_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
"""Arguments that many templates take, and that users may give in the wrong place."""

ROLES = ("system", "developer", "user", "assistant", "tool")
RESULT_ROLES = ("tool", "ipython", "environment", "observation", "tool_results", "tool_response")
"""What templates call a tool's result."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""In the order in which transformers prefers them."""
CONTENT_KEYS = (
    *("function_calls", "functions", "tools", "tool_responses", "tool_plan", "response_format"),
    *("refusal", "reasoning_details", "thinking_blocks", "thought", "citations", "content_blocks"),
    *("image", "images", "audio", "audios", "video", "videos"),
)
"""A message's other keys that hold something for the model, which only some templates write."""

_SAME_ROLE = {"function": "tool", "human": "user"} | dict.fromkeys(
    ["model", "chatbot", "gpt"], "assistant"
)
# Each is 1 on a message that is trained on, except torchtune's `masked`.
_LOSS_KEYS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    *("train", "training", "trainable", "train_on_turn", "masked"),
)
_BAD_LABELS = ("false", "0", "0.0", "-1")  # Other labels are notes, as NeMo's are.
_SPAN_KEYS = ("train_detail", "training_detail", "train_details", "mask")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")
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


class Chat(list[dict[str, Any]]):
    """Messages, which carry their row's arguments for the chat template. A copy keeps them."""

    def __init__(self, messages: Iterable[Any] = (), arguments: Mapping[str, Any] | None = None):
        super().__init__(messages)
        self.arguments = dict(arguments or arguments_of(messages))
        self.plain: str | None = getattr(messages, "plain", None)
        """Its layout's own text for it, which a model without a template reads."""


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def calling(name: str, arguments: Any) -> Message:
    """Returns an answer that only calls a tool, with which to try a template."""
    function = {"name": name, "arguments": arguments}
    call = {"type": "function", "id": "call00000", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def arguments_of(prompt: object) -> Mapping[str, Any]:
    return prompt.arguments if isinstance(prompt, Chat) else {}


def as_text(messages: Iterable[Mapping[str, Any]]) -> str:
    """Joins the messages' texts, for a model that has no template."""
    return "\n\n".join(map(text_of, messages))


def text_of(message: Mapping[str, Any]) -> str:
    """Returns a message's content. A tool's result that is data becomes JSON."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False, default=str)


def is_filled(value: Any) -> bool:
    """Returns False for a null or a blank, with which a table pads a message's missing keys."""
    return bool(value.strip() if isinstance(value, str) else value)


def is_silent(message: Mapping[str, Any]) -> bool:
    keys = "tool_calls", *REASONING_KEYS, *CONTENT_KEYS
    return not text_of(message).strip() and not any(is_filled(message.get(x)) for x in keys)


def reasoning_key(message: Mapping[str, Any]) -> str | None:
    return next((key for key in REASONING_KEYS if is_filled(message.get(key))), None)


def is_trained(message: Mapping[str, Any]) -> bool:
    """Returns whether a message is the assistant's, and no key of a common trainer's masks it.

    Raises:
        ValueError: if a key asks for a loss that jaxppo cannot give.
    """
    if key := next((x for x in _SPAN_KEYS if message.get(x) not in (None, "", [])), None):
        raise ValueError(
            f"a message has {key!r}, which is not read. A message is trained on whole, or with "
            '"weight": 0 not at all.'
        )
    is_answer = message["role"] == "assistant"
    flags = {key: _flag(key, message.get(key)) for key in _LOSS_KEYS if key in message}
    if is_answer and str(message.get("label")).casefold() in _BAD_LABELS:
        flags["label"] = False
    on, off = ([key for key, flag in flags.items() if flag is x] for x in (True, False))
    if on and (off or not is_answer):
        cause = f"its {off[0]!r} says not to" if off else "only the assistant's are trained on"
        raise ValueError(
            f"{on[0]!r} asks to train on a message whose role is {message['role']!r}, but {cause}."
        )
    return is_answer and not off


def _flag(key: str, value: Any) -> bool | None:
    number = parse_json(value.casefold() if isinstance(value, str) else value)
    if number is None:
        return None
    if number not in (0, 1):
        raise ValueError(
            f"a message's {key!r} is {value!r:.100}, but a message is trained on in full or not at "
            "all. Give 1 or 0."
        )
    return bool(number) != (key == "masked")


def is_plain_message(message: Any) -> bool:
    """Returns whether it has only a usual role and text, as nearly all messages do."""
    if not (isinstance(message, dict) and len(message) == 2):
        return False
    role = message.get("role")
    return isinstance(role, str) and role in ROLES and isinstance(message.get("content"), str)


def checked_message(message: Any) -> Message:
    """Returns a message with its role's usual name, and its text in one piece. Other keys stay."""
    if is_plain_message(message):
        return {"role": str(message["role"]), "content": str(message["content"])}
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise _no_message(message)
    checked = {key: plain(value) for key, value in message.items()}
    role = checked["role"].strip()
    role = _SAME_ROLE.get(role.casefold(), role)
    role = role.casefold() if role.casefold() in ROLES else str(role)
    if checked.get("function_call") and not checked.get("content"):
        checked["tool_calls"] = [{"type": "function", "function": checked.pop("function_call")}]
    content = checked.get("content")
    is_data = role in RESULT_ROLES and content is not None and not _has_parts(content)
    if isinstance(content, list | tuple) and not is_data:
        content = joined_parts(content)
    if isinstance(content, str) or is_data:
        checked["content"] = str(content) if isinstance(content, str) else _as_data(content)
    elif content is not None or not any(
        map(checked.get, ("tool_calls", *REASONING_KEYS, *CONTENT_KEYS))
    ):
        raise _no_message(message)
    return {"role": role} | {key: x for key, x in checked.items() if key != "role"}


def _no_message(message: Any) -> ValueError:
    return ValueError(
        f"{message!r:.100} is no chat message. Each needs text for 'role' and 'content'."
    )


def _has_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and any(
        isinstance(x, Mapping)
        and x.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS)
        and (x["type"] in x or "text" in x or "source" in x)
        for x in content
    )


def joined_parts(parts: Iterable[Any]) -> str:
    return "".join(map(_text_of_part, parts))


def _text_of_part(part: Any) -> str:
    is_text = isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS
    if not isinstance(text := part.get("text") if is_text else part, str):
        raise ValueError(f"a message has the content part {part!r:.100}, but only text is read.")
    if is_text and (key := next((x for x in _LOSS_KEYS if _flag(x, part.get(x)) is False), None)):
        raise ValueError(
            f"a content part has {key!r}, but a message is trained on whole. Mark the message."
        )
    return text


def for_template(message: Message) -> Message:
    """Drops null keys and parses calls' arguments, as templates expect."""
    filled = {"content": ""} | {key: x for key, x in message.items() if x is not None}
    if calls := calls_of(filled):
        return filled | {"tool_calls": list(map(_call, calls))}
    filled.pop("tool_calls", None)
    return filled


def calls_of(message: Mapping[str, Any]) -> list[Any]:
    """Returns a message's tool calls, as they were given."""
    older = [{"type": "function", "function": x} for x in [message.get("function_call")] if x]
    calls = parse_json(message.get("tool_calls")) or older
    return list(calls) if isinstance(calls, list | tuple) else [calls]


def function_of(call: Message) -> Message:
    """Returns the part of a call, or of a tool's schema, that holds the name."""
    return call.get("function") or call


def first_unwritten(messages: Iterable[Message], text: str) -> str | None:
    """Names what a template's text lacks, as templates silently drop what they do not know."""
    for message in map(for_template, messages):
        content = text_of(message).strip()
        if not is_within(content, text):
            return f"text of a message whose role is {message['role']!r}"
        names = [function_of(call)["name"] for call in message.get("tool_calls", ())]
        for name in names:
            if text.count(name) < content.count(name) + names.count(name):
                return f"the call of the tool {name!r}"
    return None


def is_within(part: str, text: str) -> bool:
    """Returns whether the text has the part, allowing for other spacing and escapes."""
    return part in text or all(word in text for word in re.findall(r"\w+", part))


def _call(call: Any) -> Message:
    function = isinstance(call, Mapping) and (call.get("function") or call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"the tool call {call!r:.100} names no function.")
    given = function.get("arguments")
    parsed = {**function, "arguments": _as_data(parse_json(given) or {})}
    if not isinstance(parsed["arguments"], Mapping):
        raise ValueError(f"a tool call has the arguments {given!r:.100}, which are no JSON object.")
    return parsed if function is call else {**call, "function": parsed}


def _as_data(value: Any) -> Any:
    """Replaces pandas' arrays, which JSON cannot write, by lists."""
    if isinstance(value := plain(value), Mapping):
        return {name: _as_data(item) for name, item in value.items()}
    return list(map(_as_data, value)) if isinstance(value, list) else value


def add_arguments(chat: Chat, row: Mapping[str, Any]) -> None:
    """Gives the chat a row's `chat_template_kwargs`, and its `tools` if they are schemas."""
    if (arguments := parse_json(row.get("chat_template_kwargs"))) is not None:
        check_arguments(arguments)
        # Arrow gives each row the keys of all rows, with null for those that it lacks.
        chat.arguments |= {name: x for name, x in arguments.items() if x is not None}
    if are_tools(tools := parse_json(row.get("tools"))):
        chat.arguments["tools"] = _as_data(tools)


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
    """Turns pandas' NaN for a missing value into None, and its arrays into lists."""
    if isinstance(value, float) and value != value:
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def parse_json(value: Any) -> Any:
    """Parses a value if it is JSON text, which is how data sets keep nested values."""
    if not isinstance(value, str):
        return plain(value)
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        return value


def is_chat_as_text(value: Any) -> bool:
    """Returns whether it is a chat written as text, as a table's cell has to hold one."""
    return isinstance(value, str) and bool(_CHAT_AS_TEXT.match(value))


def unread(pretrained: Any, names: Iterable[str]) -> list[str]:
    """Returns the arguments that a tokenizer's templates never mention."""
    templates = pretrained.chat_template or ""
    text = " ".join(templates.values()) if isinstance(templates, Mapping) else templates
    return sorted(set(names) - set(re.findall(r"\w+", text)))
