"""One row's env and tools: what they say to each reply, as messages."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxppo._utils import functions
from jaxppo._utils.functions import names_taken
from jaxppo.lm.conversations.calls import Call, CallReader, Reply, call_id
from jaxppo.lm.conversations.tools import Outcome, Toolbox
from jaxppo.lm.data import chats

COUNTS = ("turns", "tool_calls", "malformed_calls", "failed_calls", "timed_out_calls")
_LARGEST = float(np.finfo(np.float32).max)


class TextEnv(Protocol):
    """The other side of a conversation. Each has one of its own, and either method may be async.

    A class need not inherit from this. If it has a `close()`, that is called at the end.
    """

    def reset(self, *args: Any, **named: Any) -> Any:
        """Returns the first messages, text to append to the row's prompt, or None.

        It gets what it names of `seed`, `prompt` and the row's columns.
        """

    def step(self, reply: str) -> Any:
        """Returns `(answer, reward, done)`. The answer is a user's text, or messages."""


class Answer(NamedTuple):
    """It is plain JSON data, which processes can exchange."""

    said: chats.Message
    """The reply, as a message."""
    messages: list[chats.Message]
    """Those that follow it. With none, the conversation is over."""
    paid: float = 0.0
    done: bool = False
    """Whether it has come to its own end."""
    counted: tuple[str, ...] = ()


class Conversation:
    """All of its env's life passes in one thread, as a database's connection may demand."""

    def __init__(self, make_env: Callable[[], TextEnv] | None, form: CallReader | None) -> None:
        self._make_env, self._form, self._calls = make_env, form, 0
        self._env: TextEnv | None = None
        self._worker = functions.Worker()
        self._closed: Future = Future()
        self.tools: Toolbox | None = None
        """Those that its first messages offer."""

    def open(self, offered: Mapping[str, Any]) -> Future:
        """Gives the env's first messages, if it has any."""
        return self._worker.submit(lambda: self._open(offered))

    def answer(self, reply: Reply, is_last: bool) -> Future:
        """Gives an `Answer`. After the last reply that there is room for, no tool runs.

        If a tool needs the caller's thread, it gives a function to call there for the `Answer`.
        """
        said: chats.Message = {"role": "assistant", "content": reply.text}
        parsed, calls = self._form.message(reply) if self._form else ({}, [])
        if not calls:
            return self._worker.submit(
                lambda: Answer(said, [], done=True) if self._env is None else self._step(said)
            )
        first, self._calls = self._calls, self._calls + len(calls)
        if not any(call.problem for call in calls):
            parts = [call.as_part_of_a_message(n) for n, call in enumerate(calls, first)]
            said |= parsed | {"tool_calls": parts}
        if is_last:
            return functions.awaited(Answer(said, []))
        return self._worker.submit(lambda: self._run(said, calls, first))

    def close(self) -> Future:
        """Also stops a tool that is still running."""
        self._closed.set_result(None)
        return self._worker.submit(lambda: getattr(self._env, "close", lambda: None)(), last=True)

    def _open(self, offered: Mapping[str, Any]) -> str | list[chats.Message] | None:
        if self._make_env is None:
            return None
        self._env = env = self._make_env()
        if missing := [x for x in ("reset", "step") if not callable(getattr(env, x, None))]:
            raise TypeError(f"env() gave a {type(env).__name__}, which has no method {missing[0]}.")
        given = {name: offered[name] for name in names_taken(env.reset, offered)}
        try:
            inspect.signature(env.reset).bind(**given)
        except TypeError as error:
            raise TypeError(f"The env's reset can name only {list(offered)}: {error}.") from None
        with _noting(f"reset, with the seed {offered['seed']}"):
            first = functions.awaited(self._env.reset(**given)).result()
            return first if first is None else _checked(first, "reset")

    def _run(
        self, said: chats.Message, calls: list[Call], first: int
    ) -> Answer | Callable[[], Answer]:
        tools = self.tools
        assert tools
        done = tools.run(calls, self._closed)
        if len(done) < len(calls):
            return lambda: self._results(said, calls, first, tools.finish(calls, done))
        return self._results(said, calls, first, done)

    def _results(
        self, said: chats.Message, calls: list[Call], first: int, outcomes: list[Outcome]
    ) -> Answer:
        messages = [
            {"role": "tool", "name": call.name, "tool_call_id": call_id(n), "content": outcome.text}
            for n, (call, outcome) in enumerate(zip(calls, outcomes, strict=True), first)
        ]
        faults = [outcome.fault for outcome in outcomes if outcome.fault]
        return Answer(said, messages, counted=(*["tool_calls"] * len(calls), *faults))

    def _step(self, said: chats.Message) -> Answer:
        assert self._env is not None
        with _noting(f"step, for the reply {said['content']!r:.200}"):
            result = functions.awaited(self._env.step(said["content"])).result()
            if not (isinstance(result, tuple | list) and len(result) == 3):
                raise ValueError(f"step returned {result!r:.200}; return (answer, reward, done).")
            answer, paid, done = result[0], *(_plain(x) for x in result[1:])
            if not (isinstance(paid, numbers.Real) and abs(float(paid)) <= _LARGEST):
                raise ValueError(f"step returned the reward {paid!r:.100}; give a finite number.")
            if not isinstance(done, bool):
                raise ValueError(
                    f"step returned {done!r:.100} for done; return (answer, reward, done), with "
                    "True or False last."
                )
            messages = [] if done else _checked(answer, "step")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        messages = [x | {"content": chats.text_of(x)} for x in messages]
        return Answer(said, messages, float(paid), done)


def _checked(given: Any, method: str) -> str | list[chats.Message]:
    if isinstance(given, str):
        chats.check_text(given)
        return str(given)
    messages: Any = [given] if isinstance(given, Mapping) else given
    if not (isinstance(messages, list) and messages):
        raise ValueError(
            f"{method} gave {given!r:.200} for the model to read; give text or a chat."
        )
    messages = list(map(chats.checked_message, messages))
    chats.check_text(chats.as_text(messages))
    if messages[-1]["role"] == "assistant":
        raise ValueError(f"{method} gave messages that end with the assistant's, whose turn it is.")
    return messages


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@contextlib.contextmanager
def _noting(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"In the env's {place}.")
        raise
