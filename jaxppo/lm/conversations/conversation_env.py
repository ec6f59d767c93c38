"""The env and tools that a model talks to, and how each conversation starts."""

import concurrent.futures
import contextlib
import copy
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxppo.lm.conversations.calls import make_call_parser
from jaxppo.lm.conversations.conversation import Conversation, TextEnv
from jaxppo.lm.conversations.tools import Tool, Toolbox
from jaxppo.lm.data import ROWS, Prompt, Prompts, Tokenizer, chats

_CLOSE_TIMEOUT = 5.0


def placeholder_prompts(count: Any, origin: str) -> Prompts | None:
    """Returns `count` empty prompts for an env to fill in, or None if it is not a number."""
    if not isinstance(count, numbers.Integral) or isinstance(count, bool):
        return None
    if not 0 < int(count) <= ROWS:
        raise ValueError(f"{origin} is {count}, but a number of them must be from 1 to {ROWS:,}.")
    return Prompts([""] * int(count), {})


class ConversationEnv:
    """Opens conversations with a user's env, tools, or both."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        env: Callable[[], TextEnv] | None,
        tools: Sequence[Tool],
        max_turns: int,
        tool_timeout: float,
    ) -> None:
        self._tokenizer, self._make_env, self.max_turns = tokenizer, env, max_turns
        self._tools = Toolbox.of(tools, tool_timeout) if tools else None
        self.form = self._tools and make_call_parser(tokenizer, list(self._tools.schemas.values()))

    @property
    def gives_reward(self) -> bool:
        return self._make_env is not None

    @contextlib.contextmanager
    def open(
        self, rows: Prompts, seeds: Sequence[int]
    ) -> Iterator[tuple[list[Conversation], list[Prompt]]]:
        """Starts a conversation for each row, side by side, and gives what the model reads."""
        conversations = [Conversation(self._make_env, self.form) for _ in seeds]
        try:
            opening = []
            for row, (conversation, seed) in enumerate(zip(conversations, seeds, strict=True)):
                offered = _columns_of(rows, row) | {"prompt": rows.prompts[row] or None}
                # An env may change what it is given, as a board that it plays on.
                for name, value in offered.items():
                    if isinstance(value, list | dict | set):
                        offered[name] = copy.deepcopy(value)
                opening.append(conversation.open({"seed": seed} | offered))
            prompts = [self.first_messages(rows, n, x.result()) for n, x in enumerate(opening)]
            for conversation, prompt in zip(conversations, prompts, strict=True):
                conversation.tools = self._offered_by(prompt)
            yield conversations, prompts
        except BaseException:
            # Another env may be stuck in its step.
            concurrent.futures.wait([x.close() for x in conversations], _CLOSE_TIMEOUT)
            raise
        for closing in [conversation.close() for conversation in conversations]:
            closing.result()

    def first_messages(self, rows: Prompts, number: int, first: Prompt | None = None) -> Prompt:
        """Returns the row's prompt with the env's `first` observation and the tools' schemas."""
        row = rows.prompts[number]
        prompt = row if first is None else first
        if row and first is not None and self._tokenizer.tokenization.edition > 1:
            prompt = _with_first_observation(row, first)
        if not prompt:
            raise ValueError(
                "The env's reset gave no first message, and there is no prompt to begin with."
            )
        if not self._tokenizer.has_chat_template:
            prompt = getattr(prompt, "plain", None) or prompt
            if isinstance(prompt, str):
                return prompt
        messages = [chats.user(prompt)] if isinstance(prompt, str) else prompt
        chat = chats.Chat(messages, chats.arguments_of(row))
        if isinstance(row, str):  # Only a chat has taken its arguments from the columns already.
            chats.add_arguments(chat, _columns_of(rows, number))
        if self._tools:
            chat.arguments.setdefault("tools", list(self._tools.schemas.values()))
            self._offered_by(chat)  # So that a row with a tool that is missing stops the run early.
        return chat

    def _offered_by(self, prompt: Prompt) -> Toolbox | None:
        return self._tools and self._tools.limited_to(chats.arguments_of(prompt)["tools"])


def _with_first_observation(row: Prompt, first: Prompt) -> Prompt:
    """Appends text, as TRL does. Messages replace all but the row's system messages."""
    if isinstance(row, str):
        return row + first if isinstance(first, str) else first
    if not isinstance(first, str):
        instructions = [] if _is_system(first[0]) else itertools.takewhile(_is_system, row)
        return [*instructions, *first]
    if _is_system(last := row[-1]):
        chat = chats.Chat([*row, chats.user(first)])
    else:
        chat = chats.Chat([*row[:-1], last | {"content": chats.text_of(last) + first}])
    chat.plain = (plain := getattr(row, "plain", None)) and plain + first
    return chat


def _is_system(message: chats.Message) -> bool:
    return message["role"] in ("system", "developer")


def _columns_of(rows: Prompts, number: int) -> dict[str, Any]:
    return {name: values[number] for name, values in rows.columns.items()}
