"""Examples as tokens, with a mark on those that are trained on.

An answer is trained in just the context in which the model would generate it, up to its end token.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxppo.lm.data import chats
from jaxppo.lm.data.chats import Chat, Message, Prompt
from jaxppo.lm.data.encoding import common_length
from jaxppo.lm.data.layouts import Answer
from jaxppo.lm.data.tokenizer import Tokenizer

# Far more than a token stands for. Text past this many for each token of room is not tokenised.
_CHARACTERS_PER_TOKEN = 32
_USUAL_CHARACTERS = 4
_SPARE_CHARACTERS = 16  # An answer may begin as the opening that it replaces does.
_STAND_IN = "\ue000"


class Turn(NamedTuple):
    before: str | list[int]
    after: str | list[int]
    """The same, with the answer."""
    templated: bool
    shortened: bool


class Marked(NamedTuple):
    ids: list[int]
    trained: bytes
    cut: bool


class TemplateWatch:
    """Refuses a template that drops part of an answer, and warns once if it drops anything else."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._subject, self._warned = f"the chat template of '{tokenizer.source}'", set[str]()

    def check(self, chat: Chat, before: str, reply: list[Message], written: str) -> None:
        if lost := chats.first_unwritten(reply, written):
            raise ValueError(
                f"{self._subject} leaves out {lost}. Give a chat_template that writes it."
            )
        doubts = [chats.first_unwritten((x for x in chat if x["role"] != "assistant"), before)]
        tools = [x.get("function", x) for x in chat.arguments.get("tools", ()) if not callable(x)]
        if any(str(tool.get("name", "")) not in before for tool in tools):
            doubts.append("the rows' tools")
        if not all(chats.is_within(str(x.get("reasoning_content") or ""), written) for x in reply):
            doubts.append("reasoning_content")
        for doubt in set(filter(None, doubts)) - self._warned:
            self._warned.add(doubt)
            warnings.warn(f"In some rows, {self._subject} leaves out {doubt}.", stacklevel=2)


class TurnMarker:
    """First `turns`, then the tokenizer for many texts at once, and then `marked`."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._is_marker = functools.cache(tokenizer.only_ends)
        self._is_space = functools.cache(lambda token: not tokenizer.spell([token]).strip())
        self._watch = TemplateWatch(tokenizer)
        self._most_characters = _CHARACTERS_PER_TOKEN * max_length
        self._own_stops = set(tokenizer.stop_tokens())
        self.stop_tokens = set(self._own_stops)
        """It gains those with which the template ends an answer, if the model has others."""
        self._end = tokenizer.pretrained.eos_token_id
        if self._end is None:
            raise ValueError(f"The tokenizer of '{tokenizer.source}' has no end token for answers.")

    def turns(self, prompt: Prompt, answer: Answer) -> list[Turn]:
        if isinstance(answer, str):
            return [self._turn(str(prompt), f"{prompt}{answer}", False)]
        assert isinstance(prompt, Chat)
        if prompt.plain and not self._tokenizer.has_chat_template:
            space = " " * (not prompt.plain[-1].isspace())
            return self.turns(prompt.plain, space + answer[0]["content"])
        turns, so_far = [], Chat(prompt, prompt.arguments)
        for message in answer:
            if message["role"] == "assistant" and so_far and message.get("weight") != 0:
                turns.append(self._chat_turn(so_far, message))
                if turns[-1].shortened or self._fills_a_row(turns[-1].before):
                    break
            so_far.append(message)
        return turns

    def marked(self, turns: Sequence[Turn], ids: Iterator[list[int]]) -> list[Marked]:
        """Takes two lists from `ids` for each turn.

        Returns one sequence, or several if the template rewrites a turn once another follows.
        """
        sequences: list[Marked] = []
        for turn in turns:
            start, whole = self._answered(turn, next(ids), next(ids))
            earlier = b""
            if sequences and whole[: len(last := sequences[-1].ids)] == last and len(last) <= start:
                earlier = sequences.pop().trained
            trained = earlier.ljust(start, b"\0").ljust(len(whole), b"\1")
            sequences.append(Marked(whole, trained, turn.shortened))
        room = self._max_length
        return [Marked(x[:room], y[:room], cut or len(x) > room) for x, y, cut in sequences]

    def _fills_a_row(self, text: str | list[int]) -> bool:
        """Spares a long chat's later turns. Only a text that is likely to fill one is measured."""
        is_long = len(text) > _USUAL_CHARACTERS * self._max_length
        return is_long and len(self._tokenizer.ids_of([text])[0]) > self._max_length

    def _turn(self, before: str, after: str, templated: bool) -> Turn:
        most = self._most_characters
        return Turn(before[:most], after[:most], templated, len(after) > most)

    def _chat_turn(self, chat: Chat, message: Message) -> Turn:
        render = self._tokenizer.render
        before, after = render(chat), render(chat, [message])
        start = common_length(before, after)
        # If only the answer's opening differs, the finished chat is right. But a template may also
        # move things, as Mistral's does the system message, and then the answer is grafted on.
        if start < len(before) and start < common_length(before, render(chat, [])):
            head = render(chat, [{"role": "assistant", "content": _STAND_IN}])
            head = after[: common_length(head.rpartition(_STAND_IN)[0], after)]
            answer = after[len(head if before[-1].isspace() else head.rstrip()) :]
            start, after = len(before), before + answer
        self._watch.check(chat, before, [message], after[max(start - _SPARE_CHARACTERS, 0) :])
        if self._tokenizer.hides_control_tokens:
            each = (render(chat, reply, tokenize=True) for reply in (None, [message]))
            return Turn(next(each), next(each), True, False)
        return self._turn(before[:start], after, True)

    def _answered(self, turn: Turn, before: list[int], after: list[int]) -> tuple[int, list[int]]:
        """The answer's first position, and all tokens up to its end token."""
        tokenizer = self._tokenizer
        if after[: len(before)] != before and isinstance(turn.after, str):
            # A token spans the seam. A model that generates has the prompt's tokens as they are.
            apart = before + tokenizer.ids_of([turn.after[len(turn.before) :]])[0]
            after = apart if tokenizer.spell(apart) == tokenizer.spell(after) else after
        start = common_length(before, after)
        if not turn.templated and after[: len(opening := tokenizer.opening)] != opening:
            start, after = start + len(opening), opening + after
        if not turn.shortened:
            after = self._ended(after, start, turn.templated)
        return max(start, 1), after

    def _ended(self, ids: list[int], start: int, templated: bool) -> list[int]:
        """A template may write more after the end token, such as a newline."""
        closing = list[int]()
        for index in reversed(range(start, len(ids))):
            if ids[index] in self._own_stops or (templated and self._is_marker(ids[index])):
                closing.append(index)
            elif not (templated and self._is_space(ids[index])):
                break
        if not closing:
            return [*ids, self._end]
        # A special token that is the whole answer, such as a label, is not its end.
        end = next((x for x in reversed(closing) if ids[x] in self._own_stops), closing[0])
        self.stop_tokens.add(ids[end])
        return ids[: end + 1]
