"""Trains members that share a program, a chunk at a time.

Each member is the `Run` that `train` makes, so it logs, evaluates, saves and resumes as a single
run does. Only the iterations themselves are pooled.
"""

import collections
import contextlib
import dataclasses
import re
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxppo import _sharding
from jaxppo._study.grid import Point, caption
from jaxppo._study.stack import Inputs, Stack
from jaxppo._task import Task
from jaxppo._warn import TrainingWarning
from jaxppo.config import Config
from jaxppo.run import _program
from jaxppo.run._claim import check_same_task, warn_of_a_gap
from jaxppo.run._display import Display, plan
from jaxppo.run._folder import RunFolder
from jaxppo.run._health import Diverged
from jaxppo.run._sameness import details_of
from jaxppo.run._signals import Abandoned, DeferredSignals
from jaxppo.run._start import Starter
from jaxppo.run._train import Run

_COEFFICIENT = re.compile(
    r"(critic_)?learning_rate|max_grad_norm|target_kl|gamma|gae_lambda|(dual_|value_)?clip"
    r"|(value|entropy)_coef|loss_terms\.[^.]+\.weight"
)
_ONLY_AT_THE_START = ("seed", "init_from")
# Between calls every member's state comes to the host, so calls are longer than a single run's.
_PATIENCE = 4
_PATIENCE_PER_MEMBER = 1 / 64  # A call costs the host nearly half a millisecond for each.


def program_of(point: Point) -> tuple[str | None, ...]:
    """Members for which this is equal can share a program."""
    free = {*_coefficients(point), *_ONLY_AT_THE_START}
    return tuple(None if path in free else text for path, text in point.labels.items())


def can_share(config: Any) -> bool:
    """Also opens the env and builds the policy, so that a fault in them shows at once."""
    if not isinstance(config, Config) or config.model_shards > 1:
        return False
    with config.replace(devices=1)._build() as task:
        return task.collector.traceable


def runnable_alone(config: Any) -> Any:
    """A sweep spreads whole members, so it can use devices that a single run could not."""
    if not isinstance(config, Config) or config.model_shards > 1:
        return config
    mesh = _sharding.make_mesh(config.devices)
    try:
        _sharding.check_rows("num_envs", config._rows, mesh)
        config._check_split(*config._shuffled, mesh.size)
    except ValueError:
        return config.replace(devices=1)
    return config


def train_together(points: Sequence[Point], devices: int, chunk_size: int | None) -> None:
    config: Any = points[0].config
    alone = config.replace(devices=1)
    folders = (RunFolder(str(point.config.run_dir)) for point in points)
    begun = next((folder for folder in folders if folder.record.exists()), None)
    with alone._build_resumed(begun.read()["agent"]) if begun else alone._build() as task:
        # A member lives on one device, but shuffles as its single run would on all of its own.
        shards = _sharding.make_mesh(config.devices).size
        task = dataclasses.replace(task, learner=dataclasses.replace(task.learner, shards=shards))
        # A callback may count on seeing one run from its start to its end.
        _Group(points, task, devices, 1 if config.callbacks else chunk_size).train()


class _Group:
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
                    stack, chunk = self._open(waiting, resources)
                    signals.hold()
                    with contextlib.suppress(Abandoned), contextlib.ExitStack() as saving:
                        for _, run in chunk:
                            saving.enter_context(run.saving_on_exit())
                        self._loop(stack, chunk, signals)

    def _open(
        self, waiting: collections.deque[Point], resources: contextlib.ExitStack
    ) -> tuple[Stack, list[tuple[Point, Run]]]:
        """Starts or resumes the next chunk's runs. The first of all shows how many fit."""
        chunk: list[tuple[Point, Run]] = []
        inputs = []
        while waiting and (self._stack is None or len(chunk) < self._stack.width):
            point = waiting.popleft()
            with _naming(point):
                run = Run(point.config.replace(quiet=True), resources, self._starter)
            chunk.append((point, run))
            inputs.append(Inputs(run.state, run.frozen, _coefficients(point)))
            self._stack = self._stack or self._compile(inputs[0])
        assert self._stack
        self._stack.load(inputs)
        for _, run in chunk:
            run.company = len(chunk)
        return self._stack, chunk

    def _compile(self, example: Inputs) -> Stack:
        # Sized for all members, finished or not, so that a resumed sweep rounds as it did before.
        config: Any = self._points[0].config
        stack = Stack(config, self._task, example, len(self._points), self._devices, self._limit)
        kind = self._task.mesh.devices.item().device_kind
        self._display.say({"devices": f"{stack.devices} x {kind}, {stack.width} members at a time"})
        return stack

    def _loop(self, stack: Stack, chunk: list[tuple[Point, Run]], signals: DeferredSignals) -> None:
        going, clock = [not run.finished for _, run in chunk], time.monotonic()
        patience = max(_PATIENCE, _PATIENCE_PER_MEMBER * len(chunk))
        while any(going):
            counts = [
                run.next_count(self._pace) if goes else 0
                for (_, run), goes in zip(chunk, going, strict=True)
            ]
            results = stack.advance(counts)
            seconds, clock = (time.monotonic() - clock) / max(counts), time.monotonic()
            untaken = collections.deque(index for index, count in enumerate(counts) if count)
            try:
                while untaken:
                    point, run = chunk[index := untaken.popleft()]
                    going[index] = False
                    with _naming(point), outliving_divergence():
                        going[index] = run.take(*results[index], seconds, signals)
                    self._done[point.name] = run.counts.iteration
            finally:
                for index in untaken:  # Another member has failed.
                    with contextlib.suppress(Exception):
                        chunk[index][1].take_and_stop(*results[index], seconds)
            self._show([run for _, run in chunk], seconds * max(counts) / sum(counts))
            self._pace = _program.iterations_per_call(seconds / patience)

    def _show(self, runs: list[Run], seconds_each: float) -> None:
        done, steps = sum(self._done.values()), self._task.steps_per_iteration
        scores = [run.counts.recent_return for run in runs if run.counts.recent_return is not None]
        left = (len(self._points) * self._task.iterations - done) * seconds_each
        score = statistics.fmean(scores) if scores else None
        self._display.show(done, done * steps, score, steps / seconds_each, left)


def _coefficients(point: Point) -> dict[str, Any]:
    """The swept values that can be traced. None and schedules change the program."""
    return {
        path: np.float32(value)
        for path, value in point.values.items()
        if _COEFFICIENT.fullmatch(path) and not callable(value) and value is not None
    }


def _done(point: Point, task: Task) -> int:
    """A member that is finished is never opened as a `Run`, so it is checked here."""
    folder = RunFolder(str(point.config.run_dir))
    saved = max(folder.latest.iterations(), default=0)
    if saved < task.iterations:
        return saved
    checkpoint = folder.latest.at(saved)
    if checkpoint.damage() or (task.evaluate and checkpoint.notes().get("unevaluated")):
        return task.iterations - 1
    with _naming(point):
        check_same_task(folder, task.stored(), details_of(point.config))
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
    for warning in caught:
        warnings.warn(f"{member}: {warning.message}", warning.category, stacklevel=3)
