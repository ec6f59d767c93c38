"""Holds back Ctrl-C, SIGTERM and SIGHUP until the run has saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

# Half of what `docker stop` allows, which leaves time to save.
_SECONDS_OF_GRACE = 5.0
_SECONDS_BETWEEN_NUDGES = 0.25


class Abandoned(BaseException):
    """Breaks out of work that a signal cannot wait for. An env's `except Exception` lets it by."""


class DeferredSignals:
    """After `hold`, a signal waits until the context ends.

    Work that is `abandonable` gets a few seconds to end, which a second signal cuts short. A third
    acts at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._count, self._nudged = 0, False
        self._may_abandon: Callable[[], bool] | None = None
        self._over = threading.Event()
        self._timer: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._release()
        if self.received and error_type is None:
            signal.raise_signal(self.received)

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        # A program that handles SIGHUP itself does not mean to stop.
        if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._receive)

    @contextlib.contextmanager
    def abandonable(self, safe: Callable[[], bool]) -> Iterator[None]:
        """For work that may hang. It raises `Abandoned`, but only at a moment that is `safe`."""
        self._may_abandon = safe
        try:
            yield
        finally:
            self._may_abandon = None

    def _receive(self, number: int, _: Any) -> None:
        nudged, self._nudged = self._nudged, False
        self._count += not nudged
        if self._count == 1 and not nudged:
            self.received = number
            self._timer = threading.Thread(target=self._nudge, args=[number], daemon=True)
            self._timer.start()
        elif self._count > 2:
            self._release()
            signal.raise_signal(number)
        elif self._may_abandon and self._may_abandon():
            raise Abandoned

    def _nudge(self, number: int) -> None:
        """Only a signal to the main thread itself wakes that from a sleep or a read."""
        pause = _SECONDS_OF_GRACE
        while not self._over.wait(pause):
            pause = _SECONDS_BETWEEN_NUDGES
            if self._may_abandon and not self._nudged:
                self._nudged = True
                if os.name == "posix":
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                else:
                    signal.raise_signal(number)

    def _release(self) -> None:
        self._over.set()
        if self._timer and self._timer.is_alive():
            self._timer.join()  # Its last nudge must not reach the earlier handler.
        for number, handler in self._previous.items():
            signal.signal(number, handler)
