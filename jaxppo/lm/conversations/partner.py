"""Whom a model talks to, and how each conversation starts."""

import concurrent.futures
import contextlib
import copy
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from jaxppo._common import background
from jaxppo.lm.conversations.calls import CallForm
from jaxppo.lm.conversations.conversation import Conversation, TextEnv
from jaxppo.lm.conversations.tools import Tool, Toolbox
from jaxppo.lm.data import ROWS, Prompt, Prompts, Tokenizer, chats


def placeholders(count: Any, origin: str) -> Prompts | None:
    """If a number stands for the prompts: so many rows, to which an env gives first messages."""
    if not isinstance(count, numbers.Integral) or isinstance(count, bool):
        return None
    if not 0 < int(count) <= ROWS:
        raise ValueError(f"{origin} is {count}, but a number of them must be from 1 to {ROWS:,}.")
    return Prompts([""] * int(count), {})


class Partner:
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
        self.form = self._tools and CallForm.of(tokenizer, list(self._tools.schemas.values()))

    @property
    def pays(self) -> bool:
        return self._make_env is not None

    def open(
        self, rows: Prompts, seeds: Sequence[int], closing: contextlib.ExitStack
    ) -> tuple[list[Conversation], list[Prompt]]:
        """Starts a conversation for each row, side by side, and returns what the model reads."""
        conversations, offers = [], []
        for row, seed in enumerate(seeds):
            conversations.append(Conversation(self._new_env(), self.form))
            closing.callback(conversations[-1].close)
            offered = {name: values[row] for name, values in rows.columns.items()}
            # An env may change what it is given, as a board that it plays on.
            offers.append({"seed": seed} | _copied(offered | {"prompt": rows.prompts[row] or None}))
        opening = [
            background.in_background(functools.partial(x.open, offered))
            for x, offered in zip(conversations, offers, strict=True)
        ]
        concurrent.futures.wait(opening)
        prompts = list(map(self.first_messages, (x.result() for x in opening), rows.prompts))
        for conversation, prompt in zip(conversations, prompts, strict=True):
            conversation.tools = self._offered_by(prompt)
        return conversations, prompts

    def _new_env(self) -> TextEnv | None:
        if self._make_env is None:
            return None
        env = self._make_env()
        if missing := [x for x in ("reset", "step") if not callable(getattr(env, x, None))]:
            raise TypeError(f"env() gave {env!r:.100}, which has no method {missing[0]}.")
        return env

    def first_messages(self, first: Prompt | None, row: Prompt) -> Prompt:
        """The env's `first`, or else the row's, with the tools' schemas."""
        prompt = row if first is None else first
        if not prompt:
            raise ValueError(
                "The env's reset gave no first message, and there is no prompt to begin with."
            )
        if isinstance(prompt, str) and not self._tokenizer.has_chat_template:
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = chats.Chat(messages, chats.arguments_of(row))
        if self._tools:
            chat.arguments.setdefault("tools", list(self._tools.schemas.values()))
            self._offered_by(chat)  # So that a row with a tool that is missing stops the run early.
        return chat

    def _offered_by(self, prompt: Prompt) -> Toolbox | None:
        return self._tools and self._tools.limited_to(chats.arguments_of(prompt)["tools"])


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.deepcopy(x) if isinstance(x, list | dict | set) else x
        for name, x in values.items()
    }
