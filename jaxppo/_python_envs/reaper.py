"""Ends the workers' process groups, and so all that their envs started, however the run ends.

A thread in the worker could not: native code that hangs may hold the interpreter's lock. So this
file also runs as a process of its own, and imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

_SECONDS_TO_CLOSE = 2.0
_SECONDS_TO_TERMINATE = 1.0
_SECONDS_BETWEEN_LOOKS = 0.25


@contextlib.contextmanager
def watching(groups: Sequence[int]) -> Iterator[None]:
    """Ends these process groups when the context ends, or when this process dies."""
    if os.name != "posix":
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, *map(str, (os.getpid(), *groups))]
    nothing = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=nothing, stdout=nothing, start_new_session=True) as reaper:
        try:
            yield
        finally:
            try:
                _end(groups)
            finally:
                reaper.kill()


def _end(groups: Sequence[int]) -> None:
    try:
        groups = _left_after(_SECONDS_TO_TERMINATE, _signal(groups, signal.SIGTERM))
    finally:
        _signal(groups, signal.SIGKILL)


def _left_after(seconds: float, groups: Sequence[int]) -> Sequence[int]:
    """Waits for the groups to empty, and returns those that have not."""
    deadline = time.monotonic() + seconds
    while (groups := _signal(groups, 0)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return groups


def _signal(groups: Sequence[int], number: int) -> list[int]:
    """Returns the groups that still had a process to get it."""
    reached = []
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            reached.append(group)
    return reached


def _watch(parent: int, groups: Sequence[int]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        groups = _signal(groups, 0)  # The number of an empty group may be given out again.
    _end(_left_after(_SECONDS_TO_CLOSE, groups))


if __name__ == "__main__":
    _watch(int(sys.argv[1]), [int(x) for x in sys.argv[2:]])
