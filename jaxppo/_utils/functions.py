"""Calls users' functions: with the arguments that they name, and plain or async."""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
import types
import typing
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any

_STARTING = threading.Lock()


class Worker:
    """A thread for calls in turn, which cannot keep the process alive if one never returns."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, function: Callable[[], Any], *, last: bool = False) -> Future:
        """Queues a call. If its result is awaitable, that is awaited until it is cancelled."""
        future: Future = Future()
        self._calls.put((function, future, last))
        return future

    def _serve(self) -> None:
        last = False
        while not last:
            function, future, last = self._calls.get()
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                _settle(future, function)


def _settle(future: Future, function: Callable[[], Any]) -> None:
    try:
        running = awaited(function())
        future.add_done_callback(lambda _: running.cancel())
        future.set_result(running.result())
    except BaseException as error:
        future.set_exception(error)


def awaited(value: Any) -> Future:
    """Returns the future of a value that may be awaitable.

    One event loop serves all, because a client that a user keeps is tied to its first loop, and a
    notebook's own is busy with the caller.
    """
    if inspect.isawaitable(value):
        with _STARTING:
            return asyncio.run_coroutine_threadsafe(_guarded(value), _loop())
    future: Future = Future()
    future.set_result(value)
    return future


async def _guarded(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except (SystemExit, KeyboardInterrupt) as error:  # These would end the loop.
        raise RuntimeError(f"An async function raised {error!r}.") from error


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def names_taken(function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Returns the offered names that a function takes, which is all if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [name for name in offered if takes_all or name in parameters]


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)
