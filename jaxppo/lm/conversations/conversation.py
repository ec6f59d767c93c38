"""Steps one row's env and tools, and gives their answer to each reply as messages."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxppo._utils import functions
from jaxppo._utils.functions import names_taken
from jaxppo.lm.conversations.calls import Call, CallParser, Reply, call_id
from jaxppo.lm.conversations.tools import Toolbox
from jaxppo.lm.data import chats

COUNTS = ("turns", "tool_calls", "malformed_calls", "failed_calls", "timed_out_calls")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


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


class StepResult(NamedTuple):
    """What follows from one reply. It is plain JSON data, which processes can exchange."""

    message: chats.Message
    """The model's reply."""
    messages: list[chats.Message]
    """The observation that follows it. With none, the conversation is over."""
    reward: float = 0.0
    done: bool = False
    """Whether it terminated, and was not truncated by a limit."""
    counters: tuple[str, ...] = ()


class Conversation:
    """One episode. Its env lives in one thread, as a database's connection may demand."""

    def __init__(self, make_env: Callable[[], TextEnv] | None, reader: CallParser | None) -> None:
        self._make_env, self._reader, self._calls = make_env, reader, 0
        self._env: TextEnv | None = None
        self._worker = functions.Worker()
        self._closed: Future = Future()
        self.tools: Toolbox | None = None
        """The tools that its first messages offer."""

    def open(self, offered: Mapping[str, Any]) -> Future:
        """Resets the env. The future gives its first messages, if it has any."""
        return self._worker.submit(lambda: self._open(offered))

    def answer(self, reply: Reply, is_last: bool) -> Future:
        """Starts one step, and gives a `StepResult`. No tool runs after the last allowed reply.

        If a tool needs the caller's thread, it gives a function to call there for the `StepResult`.
        """
        message = chats.assistant(reply.text)
        parsed, calls = self._reader.message(reply) if self._reader else ({}, [])
        if not calls:
            return self._worker.submit(lambda: self._step(message))
        first, self._calls = self._calls, self._calls + len(calls)
        if not any(call.problem for call in calls):
            parts = [call.as_tool_call(n) for n, call in enumerate(calls, first)]
            message |= parsed | {"tool_calls": parts}
        if is_last:
            return functions.awaited(StepResult(message, []))
        return self._worker.submit(lambda: self._run_tools(message, calls, first))

    def close(self) -> Future:
        """Closes the env, and stops a tool that is still running."""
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

    def _run_tools(
        self, message: chats.Message, calls: list[Call], first: int
    ) -> StepResult | Callable[[], StepResult]:
        tools = self.tools
        assert tools
        done = tools.run(calls, self._closed)

        def finish() -> StepResult:
            results = tools.finish(calls, done)
            messages = [
                {"role": "tool", "name": call.name, "tool_call_id": call_id(n), "content": x.text}
                for n, (call, x) in enumerate(zip(calls, results, strict=True), first)
            ]
            counters = ["tool_calls"] * len(calls) + [x.counter for x in results if x.counter]
            return StepResult(message, messages, counters=tuple(counters))

        return finish if len(done) < len(calls) else finish()

    def _step(self, message: chats.Message) -> StepResult:
        if self._env is None:
            return StepResult(message, [], done=True)
        with _noting(f"step, for the reply {message['content']!r:.200}"):
            result = functions.awaited(self._env.step(message["content"])).result()
            if not (isinstance(result, tuple | list) and len(result) == 3):
                raise ValueError(f"step returned {result!r:.200}; return (answer, reward, done).")
            reward, done = (x.tolist() if hasattr(x, "tolist") else x for x in result[1:])
            if not (isinstance(reward, numbers.Real) and abs(float(reward)) <= _FLOAT32_MAX):
                raise ValueError(f"step returned the reward {reward!r:.100}; give a finite number.")
            if not isinstance(done, bool):
                raise ValueError(
                    f"step returned {done!r:.100} for done; return (answer, reward, done), with "
                    "True or False last."
                )
            messages = [] if done else _checked(result[0], "step")
        if isinstance(messages, str):
            messages = [chats.user(messages)]
        messages = [x | {"content": chats.text_of(x)} for x in messages]
        return StepResult(message, messages, float(reward), done)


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


@contextlib.contextmanager
def _noting(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"In the env's {place}.")
        raise
