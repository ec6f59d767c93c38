"""The tokens between two of a model's replies. No reply is ever rendered or tokenised again."""

import re
from typing import Any

from jaxppo.lm.conversations.calls import Call
from jaxppo.lm.data import Prompt, Tokenizer, chats

# Far more than a token stands for. An answer past this many for each token of room cannot fit.
_CHARACTERS_PER_TOKEN = 64
_STAND_IN, _SEAM = "\ue000\ue001", "\ue002"
_ANCHOR = "a"


class Gaps:
    def __init__(self, tokenizer: Tokenizer, follows_calls: bool = False) -> None:
        """With `follows_calls`, a tool's result is rendered after a call, and not after text."""
        self._follows_calls = follows_calls
        self._tokenizer, self._ends = tokenizer, set(tokenizer.stop_tokens())
        texts = [text for text in tokenizer.special_texts if len(text) > 1]
        self._special = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._anchor = tokenizer.ids_of([_ANCHOR])[0]

    def between(
        self,
        prompt: Prompt,
        last: int,
        messages: list[chats.Message],
        room: int,
        said: chats.Message,
    ) -> list[int] | None:
        """What closes the reply `said`, which ended in `last`, the messages, and the next opening.

        None if that takes over `room` tokens.
        """
        if sum(len(x.get("content") or "") for x in messages) > _CHARACTERS_PER_TOKEN * room:
            return None
        safe = [x | {"content": self._with_seams(x.get("content") or "")} for x in messages]
        text = (
            chats.as_text(safe)
            if isinstance(prompt, str)
            else self._rendered(prompt, said, last, safe)
        )
        ids = [token for piece in text.split(_SEAM) for token in self._within_a_text(piece)]
        if not isinstance(prompt, str):
            ids = self._without_closing(ids, last)
        self._tokenizer.check_known(ids, f"The answer {messages!r:.200}")
        return ids if len(ids) <= room else None

    def _with_seams(self, text: str) -> str:
        """Text that spells a special token is tokenised in two pieces, and so stays text."""
        return self._special.sub(lambda found: found[0][0] + _SEAM + found[0][1:], text)

    def _rendered(
        self, prompt: Prompt, said: chats.Message, last: int, messages: list[chats.Message]
    ) -> str:
        chat = chats.Chat(prompt, chats.arguments_of(prompt))
        plain = {"role": "assistant", "content": _STAND_IN}
        if not (self._follows_calls and all("tool_call_id" in x for x in messages)):
            return self._after(chat, plain, messages)
        # Some templates write a result only after its call. A malformed call has none to show.
        calls = said.get("tool_calls") or [
            Call(x.get("name") or "unknown").as_part_of_a_message(0) | {"id": x["tool_call_id"]}
            for x in messages
        ]
        try:
            calling, closing = self._calling(chat, calls)
        except ValueError:  # Some take only one call in a message.
            calling, closing = self._calling(chat, calls[:1])
        ends = {*self._ends, *filter(self._tokenizer.only_ends, [last])}
        places = [closing.find(self._tokenizer.spell([end])) for end in ends]
        written = min((x for x in places if x >= 0), default=len(closing.rstrip()))
        return self._after(chat, calling, messages)[written:]

    def _calling(self, chat: chats.Chat, calls: list[Any]) -> tuple[chats.Message, str]:
        """A message with the stand-in in its last call, and what the template writes after that."""
        marked = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"a": _STAND_IN}}}
        calling = {"role": "assistant", "tool_calls": [*calls[:-1], marked]}
        _, found, closing = self._tokenizer.render(chat, [calling]).partition(_STAND_IN)
        if not found:
            raise self._tokenizer.leaves_out("a call's arguments")
        return calling, closing

    def _after(self, chat: chats.Chat, reply: chats.Message, messages: list[chats.Message]) -> str:
        """The template's text from the stand-in in `reply` on."""
        whole = chats.Chat([*chat, reply, *messages], chat.arguments)
        _, found, text = self._tokenizer.render(whole).partition(_STAND_IN)
        if lost := chats.first_unwritten(messages, text) if found else "earlier replies":
            raise ValueError(
                f"The chat template of '{self._tokenizer.source}' leaves out {lost}, so the "
                "model would not read its answer."
            )
        return text

    def _within_a_text(self, text: str) -> list[int]:
        """At the start of one, SentencePiece would add a space."""
        joined, alone = self._tokenizer.ids_of([_ANCHOR + text, text])
        start = len(self._anchor)
        return joined[start:] if joined[:start] == self._anchor else alone

    def _without_closing(self, ids: list[int], last: int) -> list[int]:
        """The template's end of a turn is left out if the model has written one itself."""
        spell = self._tokenizer.spell
        place = next((n for n, token in enumerate(ids) if spell([token]).strip()), None)
        if place is None or not self._tokenizer.only_ends(last):
            return ids
        return ids[place + 1 :] if ids[place] == last or {ids[place], last} <= self._ends else ids
