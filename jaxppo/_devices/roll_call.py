"""Lets processes wait for each other without a limit, between runs and at exit.

JAX ends with a barrier that aborts every process if one comes late. No setting lifts that limit:
in JAX 0.10, a client gives up after five minutes whatever the coordinator allows. A collective has
limits of its own. So each process posts where it is with the coordinator, and reads the others'
posts. Heartbeats go on meanwhile, so a process that dies still ends the rest.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

_FOLDER = "jaxppo/stage/"
_EXITING = -1
_LONGEST_PAUSE = 1.0


class RollCall:
    """A stage counts a process's entries to `train` and its returns, so it is odd inside."""

    def __init__(self, store: Any, count: int, index: int, patience: float) -> None:
        """The others have `patience` seconds to follow this process out of a failed run."""
        self._store, self._count, self._index, self._patience = store, count, index, patience
        self._stage, self._failed = 0, False

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Waits until all processes are here, or raises if one never will be."""
        self._wait_out_failure()
        entered = self._stage + 1
        self._post(entered)
        self._failed = True
        try:
            stages = self._wait(lambda s: _EXITING in s or min(s) >= entered)
            if _EXITING in stages:
                raise RuntimeError(
                    f"Process {stages.index(_EXITING)} is exiting, so this run cannot start. "
                    "Every process must make the same calls to train."
                )
            yield
            self._failed = False
        finally:
            self._post(entered + 1)

    def leave(self) -> None:
        """Returns when all processes are exiting, or sooner if this one has failed alone."""
        with contextlib.suppress(RuntimeError):
            self._store.key_value_set(self._key, str(_EXITING), allow_overwrite=True)
            # Python sets this for an uncaught error. The others may be waiting in a collective.
            if not hasattr(sys, "last_value"):
                self._wait_out_failure()
                self._wait(lambda stages: set(stages) == {_EXITING})

    @property
    def _key(self) -> str:
        return f"{_FOLDER}{self._index}"

    def _wait_out_failure(self) -> None:
        """Those that did not share this process's error are waiting for it, inside that run."""
        if self._failed:
            inside, end = self._stage - 1, time.monotonic() + self._patience
            stages = self._wait(lambda stages: inside not in stages or time.monotonic() > end)
            if inside in stages:
                raise RuntimeError(
                    f"Process {stages.index(inside)} is still in the run that failed here. Start "
                    "all processes again to resume from the last checkpoint."
                )

    def _post(self, stage: int) -> None:
        self._stage = stage
        # A coordinator that has died must not hide the error that the run ended with.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(self._key, str(stage), allow_overwrite=True)

    def _wait(self, enough: Callable[[list[int]], bool]) -> list[int]:
        pause = 0.01
        while True:
            posts = dict(self._store.key_value_dir_get(_FOLDER))
            stages = [int(posts.get(f"{_FOLDER}{index}", 0)) for index in range(self._count)]
            if enough(stages):
                return stages
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
