"""Runs a user's function in the calling thread, and stops it when its time is up."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import psutil

from jaxppo._common import background

_SECONDS_TO_CLEAN_UP = 0.5


class TimedOut(BaseException):
    """No `Exception`, so that a function's own `except Exception` lets it through."""


def run_within(seconds: float, function: Callable[[], Any]) -> Any:
    """The function's result, awaited if need be.

    Raises:
        TimedOut: once the function has stopped, and the processes that it started are gone.
    """
    deadline = time.monotonic() + seconds
    if inspect.iscoroutinefunction(function):
        return _await_within(seconds, function())
    result = _call_within(seconds, function)
    if inspect.isawaitable(result):
        return _await_within(deadline - time.monotonic(), result)
    return result


def _await_within(seconds: float, awaitable: Awaitable[Any]) -> Any:
    started: list[tuple[object, asyncio.AbstractEventLoop, int]] = []

    async def tracked() -> Any:
        started.append((asyncio.current_task(), asyncio.get_running_loop(), threading.get_ident()))
        return await awaitable

    running = background.awaited(tracked())
    try:
        concurrent.futures.wait([running], max(seconds, 0))
    finally:
        is_cancelled = running.cancel()
    if not is_cancelled:
        return running.result()
    for task, loop, thread in started:
        # One that never awaits cannot be cancelled, and would hold up the loop for ever.
        if asyncio.current_task(loop) is task:
            time.sleep(_SECONDS_TO_CLEAN_UP / 10)
            if asyncio.current_task(loop) is task:
                _raise_in(thread, asyncio.CancelledError)
    raise TimedOut


def _call_within(seconds: float, function: Callable[[], Any]) -> Any:
    thread, older = threading.get_ident(), _descendants()
    # Only a signal ends a sleep or a read, and only the main thread handles one.
    by_signal = os.name == "posix" and threading.current_thread() is threading.main_thread()
    ended, is_late, is_running = threading.Event(), False, False
    overdue = time.monotonic() + seconds + _SECONDS_TO_CLEAN_UP

    def interrupt(*_: Any) -> None:
        if is_running and (is_late or time.monotonic() > overdue):
            raise TimedOut

    def watch() -> None:
        nonlocal is_late
        patience = seconds
        while not ended.wait(patience):
            if is_late:
                _interrupt_queries()
            started = _descendants() - older  # Now, while each still has its parent.
            is_late, patience = True, _SECONDS_TO_CLEAN_UP
            if by_signal:
                signal.pthread_kill(thread, signal.SIGVTALRM)
            elif is_running:
                _raise_in(thread, TimedOut)
            for process in started:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    with _on_processor_time(seconds, interrupt) if by_signal else contextlib.nullcontext():
        (watchdog := threading.Thread(target=watch, daemon=True)).start()
        try:
            try:
                is_running = True
                result = function()
            finally:
                is_running = False  # Before any call, at which a signal could be handled.
        except Exception:
            if not is_late:
                raise
        finally:
            ended.set()
            watchdog.join()
    if is_late:
        raise TimedOut
    return result


@contextlib.contextmanager
def _on_processor_time(seconds: float, handler: Callable[..., None]) -> Iterator[None]:
    """The kernel's timer fires even if work holds the GIL. This one leaves SIGALRM to the user."""
    earlier = signal.signal(signal.SIGVTALRM, handler)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_TO_CLEAN_UP)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        # By default, a signal that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, earlier if callable(earlier) else signal.SIG_IGN)


def _raise_in(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _descendants() -> set[psutil.Process]:
    if sys.platform == "linux":
        try:  # Far quicker than a search of all processes. It reaps none.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    return set(psutil.Process().children(recursive=True))


def _interrupt_queries() -> None:
    """SQLite heeds no signal, and a model can write a query that never ends."""
    if sqlite3 := sys.modules.get("sqlite3"):
        for connection in (x for x in gc.get_objects() if issubclass(type(x), sqlite3.Connection)):
            with contextlib.suppress(sqlite3.Error):
                connection.interrupt()
