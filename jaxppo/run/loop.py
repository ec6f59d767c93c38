"""The one loop: advances some runs, records their iterations, and saves them however it ends."""

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxppo._utils import files
from jaxppo.run import compilation
from jaxppo.run.bookkeeping import Run
from jaxppo.run.packed import PackedRuns
from jaxppo.run.signals import Abandoned, DeferredSignals

AnyRun = Run | PackedRuns
Advance = Callable[[list[int]], Sequence[tuple[Any, list[Any]]]]
"""Runs each run for its own number of iterations, and returns its state and their metrics."""


def run_alone(run: Run, signals: DeferredSignals) -> None:
    if not run.finished:
        run.compile()
        run_to_the_end([run], lambda counts: [run.advance(counts[0], signals)], signals)


def run_to_the_end(
    runs: Sequence[AnyRun],
    advance: Advance,
    signals: DeferredSignals,
    *,
    pace: int = 1,
    patience: float = 1.0,
    around: Callable[[AnyRun], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    report: Callable[[float], None] = lambda seconds: None,
) -> int:
    """Returns the last `pace`.

    Args:
        runs: those that `advance` serves, in its order.
        advance: what takes their iterations.
        signals: held from here on.
        pace: how many iterations the first call may take.
        patience: how many times longer than a single run's a call may take.
        around: gives a context for recording one run's iterations.
        report: gets the seconds that each iteration of the last call took.
    """
    signals.hold()
    going, clock = [not run.finished for run in runs], time.monotonic()
    with contextlib.suppress(Abandoned), contextlib.ExitStack() as saving:
        for run in runs:
            saving.enter_context(run.saving_on_exit())
        while any(going):
            results = advance(
                [r.next_count(pace) if g else 0 for r, g in zip(runs, going, strict=True)]
            )
            counts = [len(rows) for _, rows in results]
            seconds, clock = (time.monotonic() - clock) / max(counts), time.monotonic()
            unrecorded = collections.deque(index for index, count in enumerate(counts) if count)
            try:
                while unrecorded:
                    going[index := unrecorded.popleft()] = False
                    with around(runs[index]):
                        going[index] = runs[index].record(*results[index], seconds, signals)
            finally:
                for index in unrecorded:  # Another run has failed.
                    with contextlib.suppress(Exception):
                        runs[index].record_and_stop(*results[index], seconds)
                due = [run for run in runs if run.postponed]
                saves = files.with_shared_syncs([run.save_postponed for run in due])
                for run, save in zip(due, saves, strict=True):
                    with around(run):
                        save.result()
            report(seconds)
            pace = compilation.iterations_per_call(seconds / patience)
    return pace
