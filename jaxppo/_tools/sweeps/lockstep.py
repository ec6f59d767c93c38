"""Trains members that share a program, a chunk at a time.

Each member is the `Run` that `train` makes, so it logs, evaluates, saves and resumes as a single
run does. Only the iterations themselves are pooled.
"""

import collections
import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxppo._devices import sharding
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps.grid import Point, caption
from jaxppo._tools.sweeps.stack import Inputs, Stack
from jaxppo._utils.messages import TrainingWarning
from jaxppo.run import (
    DeferredSignals,
    Display,
    Diverged,
    Run,
    Starter,
    check_same_task,
    declared_in,
    open_run,
    plan,
    run_to_the_end,
    train_with,
    warn_of_a_gap,
)
from jaxppo.task import Task

_ONLY_AT_THE_START = ("seed", "init_from")
# Between calls every member's state comes to the host, so calls are longer than a single run's.
_PATIENCE = 4
_PATIENCE_PER_MEMBER = 1 / 64  # A call costs the host nearly half a millisecond for each.


def program_of(point: Point) -> tuple[str | None, ...]:
    """Members for which this is equal can share a program."""
    free = {*swept_coefficients(point), *_ONLY_AT_THE_START}
    return tuple(None if path in free else text for path, text in point.labels.items())


def swept_coefficients(point: Point) -> dict[str, Any]:
    """The swept values that are data in a state. None and schedules change the program."""
    held = getattr(point.config, "coefficients", {})
    return {
        path: np.float32(held[path])
        for path in point.labels
        if path in held and not callable(held[path])
    }


def train_members(
    points: Sequence[Point], task: Task, devices: int, chunk_size: int | None
) -> None:
    """Trains members of one program on an open task."""
    # A callback may count on seeing one run from its start to its end.
    if (
        task.collector.traceable
        and len(points) > 1
        and not points[0].config.callbacks
        and task.mesh.shape[sharding.MODEL] == 1
    ):
        # A member lives on one device, but shuffles as its single run would on all of its own.
        alone = dataclasses.replace(task, mesh=sharding.make_mesh(1))
        _Pool(points, alone, devices, chunk_size).train()
        return
    starter = Starter(task)
    for point in points:
        with _naming(point), outliving_divergence():
            train_with(point.config, starter, swept_coefficients(point))


class _Pool:
    def __init__(
        self, points: Sequence[Point], task: Task, devices: int, limit: int | None
    ) -> None:
        self._points, self._task, self._devices, self._limit = points, task, devices, limit
        self._starter = Starter(task)
        self._stack: Stack | None = None
        self._done = {point.name: _done(point, task) for point in points}
        self._display = Display(len(points) * task.iterations, points[0].config.quiet)
        self._pace = 1

    def train(self) -> None:
        task, members = self._task, len(self._points)
        lines = plan(task)
        del lines["devices"]
        self._display.say(lines | {"plan": f"{members} members, each {lines['plan']}"})
        waiting = collections.deque(p for p in self._points if self._done[p.name] < task.iterations)
        if any(self._done.values()):
            self._display.say({"resumed": f"{members - len(waiting)} of {members} are finished"})
        with contextlib.closing(self._display):
            while waiting:
                with DeferredSignals() as signals, contextlib.ExitStack() as resources:
                    self._train_chunk(*self._open(waiting, resources), signals)

    def _open(
        self, waiting: collections.deque[Point], resources: contextlib.ExitStack
    ) -> tuple[Stack, dict[Run, Point]]:
        """Starts or resumes the next chunk's runs. The first of all shows how many fit."""
        chunk: dict[Run, Point] = {}
        inputs = []
        while waiting and (self._stack is None or len(chunk) < self._stack.width):
            point = waiting.popleft()
            config, swept = point.config.replace(quiet=True), swept_coefficients(point)
            with _naming(point):
                run = open_run(config, resources, self._starter, swept, len(self._points))
            chunk[run] = point
            inputs.append(Inputs(run.state, run.frozen))
            self._stack = self._stack or self._compile(inputs[0])
        assert self._stack
        self._stack.load(inputs)
        for run in chunk:
            run.pool_size = len(chunk)
        return self._stack, chunk

    def _compile(self, example: Inputs) -> Stack:
        # Sized for all members, finished or not, so that a resumed sweep rounds as it did before.
        stack = Stack(self._task, example, len(self._points), self._devices, self._limit)
        kind = self._task.mesh.devices.item().device_kind
        self._display.say({"devices": f"{stack.devices} x {kind}, {stack.width} members at a time"})
        return stack

    def _train_chunk(self, stack: Stack, chunk: dict[Run, Point], signals: DeferredSignals) -> None:
        @contextlib.contextmanager
        def around(run: Run) -> Iterator[None]:
            with _naming(chunk[run]), outliving_divergence():
                yield
            self._done[chunk[run].name] = run.counts.iteration

        self._pace = run_to_the_end(
            list(chunk),
            stack.advance,
            signals,
            pace=self._pace,
            patience=max(_PATIENCE, _PATIENCE_PER_MEMBER * len(chunk)),
            around=around,
            report=lambda seconds: self._show(list(chunk), seconds),
        )

    def _show(self, runs: list[Run], seconds_each: float) -> None:
        done, steps = sum(self._done.values()), self._task.steps_per_iteration
        left = (len(self._points) * self._task.iterations - done) * seconds_each
        means = {}
        for label in self._task.hooks.reporting.progress:
            values = [x for run in runs if (x := run.shown.get(label)) is not None]
            means[label] = statistics.fmean(values) if values else None
        self._display.show(done, done * steps, means, steps / seconds_each, left)


def _done(point: Point, task: Task) -> int:
    """A member that is finished is never opened as a `Run`, so it is checked here."""
    folder = RunFolder(str(point.config.run_dir))
    saved = max(folder.latest.iterations(), default=0)
    if saved < task.iterations:
        return saved
    if folder.is_outdated():
        return task.iterations - 1
    checkpoint = folder.latest.at(saved)
    if checkpoint.damage() or (
        task.hooks.evaluator.evaluate and checkpoint.notes().get("unevaluated")
    ):
        return task.iterations - 1
    with _naming(point):
        check_same_task(folder, point.config, task, declared_in(point.config))
        warn_of_a_gap(folder, saved)
    return task.iterations


@contextlib.contextmanager
def outliving_divergence() -> Iterator[None]:
    """A grid is meant to hold bad settings too, and the other members should still finish."""
    try:
        yield
    except Diverged as error:
        warnings.warn(str(error), TrainingWarning, stacklevel=3)


@contextlib.contextmanager
def _naming(point: Point) -> Iterator[None]:
    """Says which member a warning or an error is about."""
    member = caption(point.labels)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except Exception as error:
        error.add_note(f"This happened in the member {member}.")
        raise
    finally:
        for warning in caught:
            warnings.warn(f"{member}: {warning.message}", warning.category, stacklevel=3)
