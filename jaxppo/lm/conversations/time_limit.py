"""Runs a user's function, and stops it when its time is up."""

import asyncio
import contextlib
import ctypes
import inspect
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from jaxppo._utils import functions
from jaxppo.lm.conversations.sqlite import TrackedCall

_SECONDS_TO_CLEAN_UP = 0.5
_TRIES = 10
_left_running: set[int] = set()
"""Processes of calls that ended in time. Linux hands them to the main thread."""


class TimedOut(BaseException):
    """The time is up. A function's own `except Exception` lets this through."""


class HeldTheGil(TimedOut):
    """The call overran while it held the GIL, so only the main thread could have stopped it."""


def run_within(
    seconds: float, function: Callable[[], Any], *, here: bool = False, closed: Future | None = None
) -> Any:
    """Returns the function's result, awaited if need be. It gets its own thread, unless `here`.

    Raises:
        TimedOut: after stopping it and its processes, when time is up or `closed` is done.
        WrongThread: if it has its own thread, and uses a SQLite connection of another.
    """
    deadline, closed = time.monotonic() + seconds, closed or Future()
    if inspect.iscoroutinefunction(function):
        result = function()
    else:
        call = TrackedCall(function, check_thread=not here)
        result = _call_here(seconds, call) if here else _call_in_thread(seconds, call, closed)
    if inspect.isawaitable(result):
        return _await_within(deadline - time.monotonic(), result, closed)
    return result


def _await_within(seconds: float, awaitable: Awaitable[Any], closed: Future) -> Any:
    started: list[tuple[object, asyncio.AbstractEventLoop, int]] = []

    async def tracked() -> Any:
        started.append((asyncio.current_task(), asyncio.get_running_loop(), threading.get_ident()))
        return await awaitable

    running = functions.awaited(tracked())
    try:
        wait([running, closed], max(seconds, 0), FIRST_COMPLETED)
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


def _call_in_thread(seconds: float, function: TrackedCall, closed: Future) -> Any:
    outcome: Future = Future()
    began, cpu_seconds, is_running = time.monotonic(), 0.0, True

    def call() -> None:
        nonlocal cpu_seconds, is_running
        try:
            try:
                result = function()
            finally:
                is_running = False  # Before any call, at which an interrupt could land.
                cpu_seconds = time.thread_time()
                _left_running.update(_children(threading.get_native_id()))
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
        wait([outcome, closed], seconds, FIRST_COMPLETED)
    finally:
        is_late, waited = not outcome.done(), time.monotonic() - began
        for tries in range(_TRIES):
            if is_running and thread.ident:
                with _killing(_children(thread.native_id)):
                    _raise_in(thread.ident, TimedOut)
                if tries == _TRIES // 2:
                    function.interrupt_query()
                thread.join(_SECONDS_TO_CLEAN_UP / _TRIES)
    if min(waited, cpu_seconds) > seconds + _SECONDS_TO_CLEAN_UP:
        raise HeldTheGil
    if is_late:
        raise TimedOut
    return outcome.result()


def _call_here(seconds: float, function: TrackedCall) -> Any:
    thread, task = threading.get_ident(), threading.get_native_id()
    older = _children(task)
    # Only a signal ends a sleep or a read, and only the main thread handles one.
    by_signal = os.name == "posix" and threading.current_thread() is threading.main_thread()
    ended, is_late, is_running = threading.Event(), False, False
    overdue = time.monotonic() + seconds + _SECONDS_TO_CLEAN_UP

    def interrupt(*_: Any) -> None:
        if is_running and (is_late or time.monotonic() > overdue):
            raise TimedOut

    def watch() -> None:
        nonlocal is_late
        timeout = seconds
        while not ended.wait(timeout):
            if is_late:
                function.interrupt_query()
            is_late, timeout = True, _SECONDS_TO_CLEAN_UP
            with _killing(_children(task) - older - _left_running):
                if by_signal:
                    signal.pthread_kill(thread, signal.SIGVTALRM)
                elif is_running:
                    _raise_in(thread, TimedOut)

    with _cpu_timer(seconds, interrupt) if by_signal else contextlib.nullcontext():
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
def _cpu_timer(seconds: float, handler: Callable[..., None]) -> Iterator[None]:
    """Sets a kernel timer, which fires even if work holds the GIL. SIGALRM stays the user's."""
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


def _children(task: int | None, process: int | str = "self") -> set[int]:
    """Returns the processes that one thread started. Only Linux reports them."""
    try:
        return set(map(int, Path(f"/proc/{process}/task/{task}/children").read_text().split()))
    except OSError:
        return set()


@contextlib.contextmanager
def _killing(processes: set[int]) -> Iterator[None]:
    """Finds their descendants while each still has its parent, and kills all afterwards."""
    tree = list(processes)
    for process in tree:
        with contextlib.suppress(OSError):
            for task in os.listdir(f"/proc/{process}/task"):
                tree.extend(_children(int(task), process))
    yield
    for process in tree:
        with contextlib.suppress(OSError):
            os.kill(process, signal.SIGKILL)
