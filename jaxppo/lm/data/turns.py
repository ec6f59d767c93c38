"""Tokenises examples, with a loss mask on the tokens that are trained on.

An answer is trained in just the context in which the model would generate it, up to its end token.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxppo.lm.data import chats, first_edition
from jaxppo.lm.data.chats import Chat, Message, Prompt
from jaxppo.lm.data.encoding import common_length
from jaxppo.lm.data.row_parts import Answer
from jaxppo.lm.data.tokenizer import Tokenizer

# Far more than a token stands for. Text past this many for each token of room is not tokenised.
_CHARACTERS_PER_TOKEN = 32
_USUAL_CHARACTERS = 4
_EXTRA_CHARACTERS = 16  # An answer may begin as the opening that it replaces does.
_PLACEHOLDER = "\ue000"
_FEW_TURNS = 4
_OVERLAP = 64  # Of a text's end, enough to tokenise what follows as the whole text would.
_QUESTION = Chat([chats.user("a")])
_THINK, _END_THINK = "<think>", "</think>"


class Turn(NamedTuple):
    before: str | list[int]
    after: str | list[int]
    """The same, with the answer."""
    templated: bool
    shortened: bool
    earlier: bytes = b""
    """The loss mask of the first tokens, if those hold earlier answers."""


class MaskedTokens(NamedTuple):
    ids: list[int]
    trained: bytes
    truncated: bool


class LossMasker:
    """Computes loss masks: call `turns`, tokenise many texts at once, and then call `marked`."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._is_control = functools.cache(tokenizer.is_control_token)
        self._is_space = functools.cache(lambda token: not tokenizer.spell([token]).strip())
        self._is_current = tokenizer.tokenization.edition > 1
        self._is_trained = chats.is_trained if self._is_current else first_edition.is_trained
        self._max_characters = _CHARACTERS_PER_TOKEN * max_length
        self._own_stops = set(tokenizer.stop_tokens())
        self.stop_tokens = set(self._own_stops)
        """The model's stop tokens, and any others with which the template ends an answer."""
        self._end = tokenizer.pretrained.eos_token_id
        if self._end is None:
            raise ValueError(f"The tokenizer of '{tokenizer.source}' has no end token for answers.")

    def turns(self, prompt: Prompt, answer: Answer, *, in_one_row: bool = False) -> list[Turn]:
        """Returns the texts to tokenise. A pair's side stays `in_one_row`, to have one score."""
        if isinstance(answer, str):
            return [self._turn(str(prompt), f"{prompt}{answer}", False)]
        assert isinstance(prompt, Chat)
        if prompt.plain and not self._tokenizer.has_chat_template:
            space = " " * (not prompt.plain[-1].isspace())
            return self.turns(prompt.plain, space + answer[0]["content"])
        chat = Chat([*prompt, *answer], prompt.arguments)
        numbers = [n for n, x in enumerate(answer, len(prompt)) if self._is_trained(x) and n]
        if len(numbers) > _FEW_TURNS and (joined := self._by_neighbours(chat, numbers)):
            return [joined]
        turns = []
        for number in numbers:
            turns.append(self._chat_turn(_subchat(chat, chat[:number]), chat[number]))
            if turns[-1].shortened or self._fills_a_row(turns[-1].before):
                break
        if in_one_row and len(turns) > 1 and self._is_current:
            return self._in_the_last_turn(turns, [chat[number] for number in numbers]) or turns
        return turns

    def marked(self, turns: Sequence[Turn], ids: Iterator[list[int]]) -> list[MaskedTokens]:
        """Builds the sequences and their loss masks, taking two lists from `ids` for each turn.

        Returns one sequence, or several if the template rewrites a turn once another follows.
        """
        sequences: list[MaskedTokens] = []
        for turn in turns:
            start, whole = self._answered(turn, next(ids), next(ids))
            if not turn.shortened:
                self.stop_tokens.add(whole[-1])
            earlier = turn.earlier
            if sequences and whole[: len(last := sequences[-1].ids)] == last and len(last) <= start:
                earlier = sequences.pop().trained
            trained = earlier.ljust(start, b"\0").ljust(len(whole), b"\1")
            sequences.append(MaskedTokens(whole, trained, turn.shortened))
        room = self._max_length
        return [MaskedTokens(x[:room], y[:room], was or len(x) > room) for x, y, was in sequences]

    def _by_neighbours(self, chat: Chat, numbers: list[int]) -> Turn | None:
        """Joins a long chat in linear time. Returns None if the template rewrites earlier turns.

        Each answer is rendered after only the chat's head and the answer before it. The pieces
        must then add up to the whole chat's tokens.
        """
        roles = itertools.pairwise(message["role"] for message in chat)
        firsts = (n for n, x in enumerate(roles, 1) if x == ("user", "assistant"))
        head = _subchat(chat, chat[: min(next(firsts, len(chat)), numbers[0])])
        start, ids = self._tokens(
            self._chat_turn(_subchat(chat, chat[: numbers[0]]), chat[numbers[0]])
        )
        trained, ends = bytearray(start).ljust(len(ids), b"\1"), {ids[-1]}
        for previous, number in itertools.pairwise(numbers):
            try:
                first = self._chat_turn(head, chat[previous])
                second = self._chat_turn(_subchat(chat, head + chat[previous:number]), chat[number])
            except ValueError:  # It may take the whole chat.
                return None
            skipped = max(common_length(first.before, second.before) - _OVERLAP, 0)
            (_, earlier), (start, whole) = (self._tokens(x, skipped) for x in (first, second))
            if whole[: len(earlier)] != earlier or start < len(earlier):
                return None
            ids += whole[len(earlier) :]
            trained += bytes(start - len(earlier)) + b"\1" * (len(whole) - start)
            ends.add(earlier[-1])
            if len(ids) > self._max_length:
                break
        last = self._chat_turn(_subchat(chat, chat[:number]), chat[number])
        (start, whole), room = self._tokens(last), self._max_length + 1
        if whole[:room] != ids[:room]:
            return None
        self.stop_tokens |= ends
        return last._replace(earlier=bytes(trained[:start]))

    def _in_the_last_turn(self, turns: list[Turn], answers: list[Message]) -> list[Turn] | None:
        """Returns the last turn, with a loss on earlier answers as the template rewrote them."""
        answered = list(map(self._tokens, turns))
        (last, whole), trained = answered[-1], bytearray()
        for (start, ids), answer in zip(answered[:-1], answers, strict=False):
            shared = common_length(ids, whole)
            start, ends = min(start, shared), {ids[-1], *self._own_stops}
            # Before another message, a turn may have another end token.
            if shared == len(ids) - 1 and self._is_control(whole[shared]):
                end = shared + 1
            else:
                end = next((n + 1 for n in range(start, last) if whole[n] in ends), 0)
            if not end or start < len(trained):
                return None
            self._tokenizer.check_reply([answer], self._tokenizer.spell(whole[start:end]))
            self.stop_tokens.add(ids[-1])
            trained = trained.ljust(start, b"\0").ljust(end, b"\1")
        return [turns[-1]._replace(earlier=bytes(trained))]

    def _tokens(self, turn: Turn, skipped: int = 0) -> tuple[int, list[int]]:
        turn = turn._replace(before=turn.before[skipped:], after=turn.after[skipped:])
        return self._answered(turn, *self._tokenizer.ids_of(turn[:2]))

    def _fills_a_row(self, text: str | list[int]) -> bool:
        """Returns whether later turns have no room. Only a text that looks long is tokenised."""
        is_long = len(text) > _USUAL_CHARACTERS * self._max_length
        return is_long and len(self._tokenizer.ids_of([text])[0]) > self._max_length

    def _turn(self, before: str, after: str, templated: bool) -> Turn:
        most = self._max_characters
        return Turn(before[:most], after[:most], templated, len(after) > most)

    def _chat_turn(self, chat: Chat, message: Message) -> Turn:
        render = self._tokenizer.render
        before, after = render(chat), render(chat, [message])
        start = common_length(before, after)
        # If only the answer's opening differs, the finished chat is right. But a template may also
        # move things, as Mistral's does the system message, and then the answer is grafted on.
        if start < len(before) and start < (opened := common_length(before, render(chat, []))):
            head = render(chat, [chats.assistant(_PLACEHOLDER)])
            head = after[: common_length(head.rpartition(_PLACEHOLDER)[0], after)]
            opening = before[opened:]
            if self._is_current and opening and opening in head[-_OVERLAP * 2 :]:
                head = head[: head.rindex(opening) + len(opening)]
            answer = after[len(head if before[-1].isspace() else head.rstrip()) :]
            start, after = len(before), before + answer
        self._tokenizer.check_written(chat, keys_of=message)
        try:
            self._tokenizer.check_reply([message], after[max(start - _EXTRA_CHARACTERS, 0) :])
        except ValueError:
            if not (written := self._with_reasoning(chat, before, message)):
                raise
            self._tokenizer.check_reply([message], written)
            return self._turn(before, before + written, True)
        if self._tokenizer.hides_control_tokens:
            each = (render(chat, reply, tokenize=True) for reply in (None, [message]))
            return Turn(next(each), next(each), True, False)
        if not self._is_current:
            return self._turn(before[:start], after, True)
        return self._turn(before, after.removesuffix(self._next_opening), True)

    def _with_reasoning(self, chat: Chat, before: str, message: Message) -> str:
        """Returns the text after `before`, if the template strips the last answer's reasoning."""
        text, key = chats.text_of(message), chats.reasoning_key(message)
        opened = re.search(rf"{_THINK}(\s*)$", before[-_OVERLAP:])
        if key and opened:
            text = f"{message[key]}{opened[1]}{_END_THINK}{opened[1] * 2}{text}"
        elif key or _END_THINK not in text or before.rstrip().endswith(_END_THINK):
            return ""
        elif opened:
            text = re.sub(rf"^\s*{_THINK}\s*", "", text)
        bare = {name: x for name, x in message.items() if name not in chats.REASONING_KEYS}
        finished = self._tokenizer.render(chat, [bare | {"content": _PLACEHOLDER}])
        _, found, closing = finished.rpartition(_PLACEHOLDER)
        return text + closing if found else ""

    def _answered(self, turn: Turn, before: list[int], after: list[int]) -> tuple[int, list[int]]:
        """Returns the answer's first position, and all tokens up to its end token."""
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
        """Ends the tokens at the end token. A template may write more, such as a newline."""
        closing = list[int]()
        for index in reversed(range(start, len(ids))):
            if self._is_end(ids[index], templated):
                closing.append(index)
            elif not ((templated or self._is_current) and self._is_space(ids[index])):
                break
        if not closing:
            return [*ids, self._end]
        # A special token that is the whole answer, such as a label, is not its end.
        end = next((x for x in reversed(closing) if ids[x] in self._own_stops), closing[0])
        return ids[: end + 1]

    def _is_end(self, token: int, templated: bool) -> bool:
        """Returns whether a token ends an answer, even in text that is a rendered chat."""
        if token in self._own_stops:
            return True
        return self._is_control(token) and (templated or token == self._end_of_turn)

    @functools.cached_property
    def _next_opening(self) -> str:
        """The generation prompt that some templates add after every chat, even unasked."""
        tokenizer = self._tokenizer
        try:
            text = tokenizer.render(_QUESTION, [chats.assistant(_PLACEHOLDER)])
        except ValueError:
            return ""
        closing = text.rpartition(_PLACEHOLDER)[2]
        ends = (tokenizer.spell([x]) for x in tokenizer.ids_of([closing])[0] if self._is_control(x))
        rest = closing.partition(next(ends, _PLACEHOLDER))[2]
        return rest if rest.strip() and tokenizer.render(_QUESTION).endswith(rest) else ""

    @functools.cached_property
    def _end_of_turn(self) -> int | None:
        if not (self._is_current and self._tokenizer.has_chat_template):
            return None
        try:
            turn = self._chat_turn(_QUESTION, chats.assistant("b"))
            return self._tokens(turn)[1][-1]
        except ValueError:  # Plain text needs no template that works.
            return None


def _subchat(chat: Chat, messages: list[Message]) -> Chat:
    return Chat(messages, chat.arguments)
