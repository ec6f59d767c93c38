"""Users' functions, plain or async, run beside the caller."""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

_STARTING = threading.Lock()


def in_background(function: Callable[[], Any]) -> Future:
    """Calls it in a thread of its own, which cannot keep the process alive if it never returns.

    A result that can be awaited is, until the future is cancelled.
    """
    future: Future = Future()

    def run() -> None:
        with contextlib.suppress(InvalidStateError):  # It has been cancelled.
            try:
                running = awaited(function())
                future.add_done_callback(lambda _: running.cancel())
                future.set_result(running.result())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def awaited(value: Any) -> Future:
    """The future of a value that may be awaitable.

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
