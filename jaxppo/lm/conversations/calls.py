"""Finds the tool calls in a reply: by the model's response template, or else as JSON objects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxppo.lm.data import Tokenizer, chats, common_length

_END_OF_THOUGHT = "</think>"
_HERMES = "<tool_call>", "</tool_call>"
_LLAMA_TAG = "<|python_tag|>"
_PROBE = "probe_of_the_form"
_CALLING = chats.calling(_PROBE, {"a": "b"})
_ADVICE = (
    "Use a model that is made for tools, fine-tune one with SFTConfig(chat_template=...), or read "
    "the replies in an env."
)


class Call(NamedTuple):
    name: str = ""
    arguments: Mapping[str, Any] = {}
    problem: str | None = None
    """Why it cannot be parsed, if it is malformed."""

    def as_tool_call(self, number: int) -> dict[str, Any]:
        function = {"name": self.name, "arguments": dict(self.arguments)}
        return {"type": "function", "id": call_id(number), "function": function}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template wants nine letters or digits.


class Reply(NamedTuple):
    text: str
    """The generated text, without its stop token."""
    ids: list[int]
    before: list[int]
    """All tokens that the model had read."""


def make_call_parser(tokenizer: Tokenizer, schemas: Sequence[Mapping[str, Any]]) -> "CallParser":
    """Returns a parser of the model's tool calls, or raises ValueError if it can make none."""
    chat = chats.Chat([chats.user("a")], {"tools": list(schemas)})
    prompt = tokenizer.render(chat)
    if not all(schema["function"]["name"] in prompt for schema in schemas):
        raise ValueError(f"The chat template of '{tokenizer.source}' has no tools. {_ADVICE}")
    return ResponseParser.of(tokenizer, chat) or JsonCallParser.of(tokenizer, chat)


class ResponseParser(NamedTuple):
    """transformers' own parser, for a tokenizer that has a `response_template`."""

    pretrained: Any
    schemas: list[Mapping[str, Any]]
    example: str

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: chats.Chat) -> "ResponseParser | None":
        """Returns None unless it parses what the chat template, perhaps a user's, writes."""
        pretrained = tokenizer.pretrained
        template = getattr(pretrained, "response_template", None)
        if not template or tokenizer.tokenization.edition == 1:
            return None
        prompt, calling = tokenizer.render(chat), tokenizer.render(chat, [_CALLING])
        start = common_length(*(ids := tokenizer.ids_of([prompt, calling])))
        text = tokenizer.spell(ids[1][start:])
        written = text.rpartition(_END_OF_THOUGHT)[2].replace(_PROBE, "...")
        # Error messages show it, so it goes without the end of the turn.
        for stop in tokenizer.stop_tokens():
            written = written.replace(tokenizer.spell([stop]), "")
        parser = cls(pretrained, chat.arguments["tools"], written.strip())
        found = parser.message(Reply(text, ids[1][start:], ids[1][:start]))[1]
        return parser if found == [Call(_PROBE, {"a": "b"})] else None

    def message(self, reply: Reply) -> tuple[chats.Message, list[Call]]:
        """Returns the reply's message without its calls, and the calls."""
        size = len(self.pretrained)  # A model may have more tokens than its tokenizer.
        ids, before = ([x for x in part if x < size] for part in (reply.ids, reply.before))
        try:
            parsed = self.pretrained.parse_response(ids, prefix=before, tools=self.schemas)
            calls = list(map(_parsed_call, chats.calls_of(parsed)))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return {}, [Call(problem=f"a call must be written as in {self.example}")]
        return {"content": ""} | {k: x for k, x in parsed.items() if k != "tool_calls"}, calls


def _parsed_call(call: Any) -> Call:
    function = chats.function_of(call)
    name, arguments = function["name"], chats.parse_json(function.get("arguments")) or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("It is no call.")
    json.dumps(arguments, allow_nan=False)
    return Call(name, arguments)


class JsonCallParser(NamedTuple):
    """Parses a JSON object, or a list of them, between two tags or as the whole reply."""

    opening: str
    closing: str
    arguments_key: str

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: chats.Chat) -> "JsonCallParser":
        """Has the template write a call, and takes the tags and the keys from that."""
        prompt, calling = tokenizer.render(chat), tokenizer.render(chat, [_CALLING])
        plain = tokenizer.render(chat, [chats.assistant(_PROBE)])
        before, found, _ = calling[(start := common_length(plain, calling)) :].partition(_PROBE)
        if not found and _HERMES[0] in prompt:  # It asks for that form, and leaves calls as text.
            return cls(*_HERMES, "arguments")
        brace = start + before.rfind("{")
        written, length = _json_at(calling[brace:] if found and "{" in before else "")
        keys = [x for x in written if written[x] == {"a": "b"}] if isinstance(written, dict) else []
        if not keys or written.get("name") != _PROBE:
            raise ValueError(
                f"The chat template of '{tokenizer.source}' does not write a tool call as a JSON "
                "object with a name and arguments, and the tokenizer has no response_template "
                f"that reads its form. {_ADVICE}"
            )
        opening = calling[start:brace].rpartition(_END_OF_THOUGHT)[2]
        rest, ending = calling[brace + length :], plain.rpartition(_PROBE)[2]
        closing = rest.removesuffix(ending) if rest.endswith(ending) else ""
        if opening.rstrip().endswith("["):
            opening, closing = opening.rstrip()[:-1], closing.lstrip().removeprefix("]")
        return cls(opening.strip(), closing.strip(), keys[0])

    @property
    def example(self) -> str:
        return f'{self.opening}{{"name": "...", "{self.arguments_key}": {{...}}}}{self.closing}'

    def message(self, reply: Reply) -> tuple[chats.Message, list[Call]]:
        text, calls = self.read(reply.text)
        return {"content": text}, calls

    def read(self, reply: str) -> tuple[str, list[Call]]:
        """Returns the text before the first call, and the calls that follow any reasoning."""
        thought, mark, answer = reply.rpartition(_END_OF_THOUGHT)
        if not self.opening:
            answer = answer.strip().removeprefix(_LLAMA_TAG).lstrip()
            is_call = answer.startswith("{") and '"name"' in answer
            return (thought + mark, self._calls(answer)[0]) if is_call else (reply, [])
        before, opened, rest = answer.partition(self.opening)
        calls = []
        while opened:
            found, length = self._calls(rest)
            calls += found
            _, opened, rest = rest[length:].partition(self.opening)
        return thought + mark + before, calls

    def _calls(self, text: str) -> tuple[list[Call], int]:
        written, length = _json_at(text)
        rest = text[length:].strip()
        ends = not rest or rest.startswith(self.closing or self.opening or "\0")
        items = written if isinstance(written, list) and written else [written]
        return [self._call(item if ends else None) for item in items], length

    def _call(self, item: Any) -> Call:
        key = self.arguments_key
        if isinstance(item, dict) and isinstance(item.get("name"), str):
            arguments = item.get(key, item.get("arguments", item.get("parameters", {})))
            if isinstance(arguments := chats.parse_json(arguments), dict):
                return Call(item["name"], arguments)
        return Call(problem=f"a call must be valid JSON, as in {self.example}")


CallParser = ResponseParser | JsonCallParser


def _json_at(text: str) -> tuple[Any, int]:
    """Returns the JSON value at the start of a text and where it ends, or None and 0."""
    try:
        start = len(text) - len(text.lstrip())
        return json.JSONDecoder(parse_constant=_refuse).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
