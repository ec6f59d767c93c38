"""Hands chats to a model's template as TRL does, and finds what the template leaves out.

A value goes over as it was given. Only if the template would fail on it, drop it or quote it twice
does it go in its other form, which a small chat shows once for each template.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxppo.lm.data import chats
from jaxppo.lm.data.chats import Message

# transformers lets no function into a template, so this macro hides its clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{% set text = namespace(value=part) %}{% for code, value in date_of_run.items() %}"
    "{% set text.value = text.value.replace(code, value) %}{% endfor %}"
    "{{ text.value }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
_PROBE = "probe_of_the_template"
_MAX_OUTLINES = 1024


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """Returns the template with those of the `arguments` that it reads as its defaults."""
    lines, words = [], set(re.findall(r"[A-Za-z_]\w*", template))
    for name in sorted(words & arguments.keys()):
        # transformers passes None for these two.
        absent = f"not {name}" if name in ("tools", "documents") else f"{name} is not defined"
        value = json.loads(json.dumps(arguments[name]))  # Jinja's literals are Python's.
        lines.append(f"{{% if {absent} %}}{{% set {name} = {value!r} %}}{{% endif %}}\n")
    return "".join(lines) + template


class ChatTemplate:
    """One of a tokenizer's templates, which takes `date` for today."""

    def __init__(self, pretrained: Any, text: str, date: datetime.date) -> None:
        self._pretrained, self._text = pretrained, text
        self._options: dict[str, Any] = {"chat_template": text, "return_dict": False}
        if "strftime_now" in text:
            codes = set(re.findall(r"(?<!{)%[-_0^]?[A-Za-z]", text))
            self._options["chat_template"] = _FIXED_CLOCK + text
            self._options["date_of_run"] = {code: date.strftime(code) for code in codes}
        self._checked_outlines = set[str]()

    def apply(self, messages: Sequence[Message], **arguments: Any) -> Any:
        """Calls `apply_chat_template` on messages as they are. By default it gives text."""
        options = {"tokenize": False} | arguments | self._options
        return self._pretrained.apply_chat_template(list(messages), **options)

    def prepared(self, message: Message) -> Message:
        """Returns the message in the form that this template writes."""
        given, ready = chats.calls_of(message), chats.for_template(message)
        for key in (*chats.REASONING_KEYS, *chats.CONTENT_KEYS):
            if not chats.is_filled(ready.get(key)):
                ready.pop(key, None)
        if named := chats.reasoning_key(ready):
            ready = dict.fromkeys(chats.REASONING_KEYS, ready[named]) | ready
        if not isinstance(data := ready["content"], str):
            kind = dict if isinstance(data, dict) else list if isinstance(data, list) else int
            ready["content"] = data if kind in self._kinds_of_results else chats.text_of(ready)
        if given:
            ready["tool_calls"] = list(map(self._prepared_call, given, ready["tool_calls"]))
            if not ready["content"] and self._omits_content(message.get("content") is None):
                del ready["content"]
        return self._in_parts(ready) if self._needs_parts else ready

    def first_left_out(
        self, messages: Sequence[Message], arguments: Mapping[str, Any]
    ) -> str | None:
        """Names a message, a key, a call or the tools if the template does not write them.

        It renders the chat's outline, with a label for each text, so that no likeness misleads it.
        """
        if unknown := next(filter(None, map(self.unknown_in, messages)), None):
            return unknown
        labels: dict[str, str] = {}

        def label(description: str) -> str:
            labels[text := f"label_{len(labels)}_of_the_outline"] = description
            return text

        outline = [_outlined(message, label) for message in messages]
        told = chats.as_text(x for x in messages if x["role"] in ("system", "developer"))
        tools = [x for x in arguments.get("tools") or () if not callable(x)]
        names = [str(chats.function_of(tool).get("name", "")) for tool in tools]
        labels |= {name: "the tools" for name in names if name not in told}
        flags = {name: x for name, x in arguments.items() if isinstance(x, str | int)}
        key = repr(([(x["role"], *x) for x in outline], labels, flags))
        if key in self._checked_outlines:
            return None
        text = self._try_apply(list(map(self.prepared, outline)), **arguments)
        found = set(re.findall(r"label_\d+_of_the_outline", text))
        lost = [x for name, x in labels.items() if name not in found and name not in text]
        if text and lost:
            return lost[0]
        if len(self._checked_outlines) < _MAX_OUTLINES:
            self._checked_outlines.add(key)
        return None

    def unknown_in(self, message: Message) -> str | None:
        """Names a role that the template never mentions, or a key that it ignores."""
        role = message["role"]
        if role not in (*chats.ROLES, *chats.RESULT_ROLES) and not re.search(
            rf"""role[^%}}]*["']{re.escape(role)}["']""", self._text
        ):
            return f"the role {role!r}, which is none of {chats.ROLES}"
        for key in chats.CONTENT_KEYS:
            if chats.is_filled(message.get(key)) and not re.search(
                rf"""[.'"]{key}\b""", self._text
            ):
                return f"a message's {key!r}"
        return None

    def _prepared_call(self, given: Message, parsed: Message) -> Message:
        arguments = chats.function_of(given).get("arguments")
        is_text = isinstance(arguments, str) and bool(arguments.strip())
        takes_text, takes_objects = self._argument_forms
        if not takes_text or (takes_objects and not is_text):
            return parsed
        function = chats.function_of(parsed)
        text = arguments if is_text else json.dumps(function["arguments"], ensure_ascii=False)
        written = function | {"arguments": text}
        return written if function is parsed else parsed | {"function": written}

    @functools.cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether it writes arguments that are JSON text as it should, and whether objects."""
        text = json.dumps(arguments := {_PROBE: "b"})
        for content in ({"content": ""}, {}):
            of_text, of_object = (
                self._probed(chats.calling("f", x) | content) for x in (text, arguments)
            )
            if _PROBE in of_object:
                return of_text == of_object, True
            if text in of_text:
                return True, False
        return False, True

    def _omits_content(self, is_missing: bool) -> bool:
        """Returns whether a message that only calls tools goes over with no `content`."""
        without, blank = self._writes_a_call_by_content
        return without and (is_missing or not blank)

    @functools.cached_property
    def _writes_a_call_by_content(self) -> tuple[bool, bool]:
        arguments = {_PROBE: "b"}
        calling = chats.calling(
            "f", arguments if self._argument_forms[1] else json.dumps(arguments)
        )
        return _PROBE in self._probed(calling), _PROBE in self._probed(calling | {"content": ""})

    @functools.cached_property
    def _kinds_of_results(self) -> list[type]:
        """The kinds of a tool's result that it writes whole. `int` stands for any scalar."""
        calling, number = self.prepared(chats.calling("f", {"a": "b"})), "8675309"
        results = {"a": number}, [number, {"a": number}], int(number)
        answer = {"role": "tool", "name": "f", "tool_call_id": "call00000"}
        return [
            type(x)
            for x in results
            if self._probed(calling, answer | {"content": x}).count(number) == str(x).count(number)
        ]

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether it reads only a list of parts, as some vision models' templates do."""
        plain = chats.user(_PROBE)
        return _PROBE not in self._try_apply([plain]) and _PROBE in self._try_apply(
            [self._in_parts(plain)]
        )

    @staticmethod
    def _in_parts(message: Message) -> Message:
        return message | {"content": [{"type": "text", "text": chats.text_of(message)}]}

    def _probed(self, *messages: Message) -> str:
        return self._try_apply([chats.user("a"), *messages])

    def _try_apply(self, messages: Sequence[Message], **arguments: Any) -> str:
        try:
            return self.apply(messages, **arguments)
        except Exception:  # A template is a program, and may raise anything.
            return ""


def _outlined(message: Message, label: Callable[[str], str]) -> Message:
    outline = chats.for_template(message)
    calls = outline.get("tool_calls", ())
    # Beside a call, text counts as reasoning for some templates, which drop it once it is past.
    if chats.text_of(message).strip() and not calls:
        outline["content"] = label(f"text of a message whose role is {message['role']!r}")
    for number, call in enumerate(calls):
        function = chats.function_of(call)
        named = function | {"name": label(f"the call of the tool {function['name']!r}")}
        outline["tool_calls"][number] = named if function is call else call | {"function": named}
    return outline
