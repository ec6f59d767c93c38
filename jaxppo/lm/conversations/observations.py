"""Tokenises the observation between two replies. No reply is rendered or tokenised again."""

import re
from typing import Any

from jaxppo.lm.conversations.calls import Call
from jaxppo.lm.data import Prompt, Tokenizer, chats

# Far more than a token stands for. An answer past this many for each token of room cannot fit.
_CHARACTERS_PER_TOKEN = 64
_PLACEHOLDER, _SPLIT = "\ue000\ue001", "\ue002"
_ANCHOR = "a"


class ObservationEncoder:
    def __init__(self, tokenizer: Tokenizer, follows_calls: bool = False) -> None:
        """With `follows_calls`, a tool's result is rendered after a call, and not after text."""
        self._follows_calls = follows_calls
        self._tokenizer, self._ends = tokenizer, set(tokenizer.stop_tokens())
        texts = [text for text in tokenizer.decoding.special_texts if len(text) > 1]
        self._special = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._anchor = tokenizer.ids_of([_ANCHOR])[0]

    def between(
        self,
        prompt: Prompt,
        last: int,
        messages: list[chats.Message],
        room: int,
        reply: chats.Message,
    ) -> list[int] | None:
        """Returns the tokens that close `reply`, spell `messages`, and open the next reply.

        `last` is the reply's last token. Returns None if they are more than `room`.
        """
        if sum(len(x.get("content") or "") for x in messages) > _CHARACTERS_PER_TOKEN * room:
            return None
        safe = [x | {"content": self._escaped(x.get("content") or "")} for x in messages]
        if isinstance(prompt, str):
            ids = self._encode(chats.as_text(safe))
        else:
            text = self._rendered(chats.Chat(prompt), reply, last, safe)
            ids = self._without_closing(self._encode(text), last)
        self._tokenizer.check_known(ids, f"The answer {messages!r:.200}")
        return ids if len(ids) <= room else None

    def _escaped(self, text: str) -> str:
        """Splits text that spells a special token in two, so that it is tokenised as text."""
        return self._special.sub(lambda found: found[0][0] + _SPLIT + found[0][1:], text)

    def _rendered(
        self, chat: chats.Chat, reply: chats.Message, last: int, messages: list[chats.Message]
    ) -> str:
        if not (self._follows_calls and all("tool_call_id" in x for x in messages)):
            return self._after(chat, chats.assistant(_PLACEHOLDER), messages)
        # Some templates write a result only after its call. A malformed call has none to show.
        calls = reply.get("tool_calls") or [
            Call(x.get("name") or "unknown").as_tool_call(0) | {"id": x["tool_call_id"]}
            for x in messages
        ]
        try:
            calling, closing = self._calling(chat, calls)
        except ValueError:  # Some take only one call in a message.
            calling, closing = self._calling(chat, calls[:1])
        ends = {*self._ends, *filter(self._tokenizer.is_control_token, [last])}
        places = [closing.find(self._tokenizer.spell([end])) for end in ends]
        written = min((x for x in places if x >= 0), default=len(closing.rstrip()))
        return self._after(chat, calling, messages)[written:]

    def _calling(self, chat: chats.Chat, calls: list[Any]) -> tuple[chats.Message, str]:
        """Returns a message with the placeholder in its last call, and the text after that."""
        marked = calls[-1] | {
            "function": calls[-1]["function"] | {"arguments": {"a": _PLACEHOLDER}}
        }
        calling = {"role": "assistant", "tool_calls": [*calls[:-1], marked]}
        _, found, closing = self._tokenizer.render(chat, [calling]).partition(_PLACEHOLDER)
        if not found:
            raise self._tokenizer.leaves_out("a call's arguments")
        return calling, closing

    def _after(self, chat: chats.Chat, reply: chats.Message, messages: list[chats.Message]) -> str:
        """Returns the template's text after the placeholder in `reply`."""
        whole = chats.Chat([*chat, reply, *messages], chat.arguments)
        _, found, text = self._tokenizer.render(whole).partition(_PLACEHOLDER)
        if lost := chats.first_unwritten(messages, text) if found else "earlier replies":
            raise self._tokenizer.leaves_out(lost)
        return text

    def _encode(self, text: str) -> list[int]:
        """Encodes as in the middle of a text. At the start, SentencePiece would add a space."""
        ids, start = [], len(self._anchor)
        for piece in text.split(_SPLIT):
            joined, alone = self._tokenizer.ids_of([_ANCHOR + piece, piece])
            ids += joined[start:] if joined[:start] == self._anchor else alone
        return ids

    def _without_closing(self, ids: list[int], last: int) -> list[int]:
        """Drops the template's end-of-turn token if the model has written one itself."""
        spell = self._tokenizer.spell
        place = next((n for n, token in enumerate(ids) if spell([token]).strip()), None)
        if place is None or not self._tokenizer.is_control_token(last):
            return ids
        return ids[place + 1 :] if ids[place] == last or {ids[place], last} <= self._ends else ids
