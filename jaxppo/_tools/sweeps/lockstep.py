"""Trains members that share a program, a chunk at a time.

A member with a folder is the `Run` that `train` makes, and only its iterations are pooled. The
others are `PackedRuns`, which are also checked, logged and saved together. A chunk may have both.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxppo._config.fields import chosen_by_preset
from jaxppo._config.settings import Settings
from jaxppo._devices import sharding
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps.folder import SweepFolder
from jaxppo._tools.sweeps.grid import Point, caption, setting_of
from jaxppo._tools.sweeps.stack import Inputs, Stack, most_with_folders, take, to_host
from jaxppo._utils.messages import TrainingWarning
from jaxppo.run import (
    AnyRun,
    DeferredSignals,
    Display,
    Diverged,
    PackedRuns,
    PackMember,
    PackStart,
    PackStarter,
    Run,
    Starter,
    check_same_task,
    declared_in,
    open_run,
    plan,
    run_to_the_end,
    stacked,
    train_with,
    warn_of_a_gap,
)
from jaxppo.task import Task

_ONLY_AT_THE_START = ("seed", "init_from")
# The states of members with folders come to the host after each call, so calls are longer.
_PATIENCE = 4
_PATIENCE_PER_RUN = 1 / 64  # A call costs the host nearly half a millisecond for each.
_Chunk = dict[AnyRun, list[Point]]


def program_of(point: Point) -> tuple[str | None, ...]:
    """Members for which this is equal can share a program."""
    free = {*swept_coefficients(point), *_ONLY_AT_THE_START}
    labels = tuple(None if path in free else text for path, text in point.labels.items())
    # An agent brings its networks, which count as a preset's choices.
    return (
        (*labels, repr(chosen_by_preset(point.config))) if "init_from" in point.labels else labels
    )


def swept_coefficients(point: Point) -> dict[str, Any]:
    """The swept values that are data in a state. None and schedules change the program."""
    held = getattr(point.config, "coefficients", {})
    return {
        path: np.float32(held[path])
        for path in point.labels
        if path in held and not callable(held[path])
    }


def train_members(
    points: Sequence[Point], task: Task, folder: SweepFolder, devices: int, chunk_size: int | None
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
        _Pool(points, alone, folder, devices, chunk_size).train()
        return
    folder.unpack(points)
    starter = Starter(task)
    for point in points:
        with _around(point):
            train_with(point.config, starter, swept_coefficients(point))


class _Pool:
    def __init__(
        self,
        points: Sequence[Point],
        task: Task,
        folder: SweepFolder,
        devices: int,
        limit: int | None,
    ) -> None:
        self._points, self._task, self._devices, self._limit = points, task, devices, limit
        self._starter, self._folder = Starter(task), folder
        self._packer = self._packer_for(points[0].config) if folder.packs_members else None
        self._stack: Stack | None = None
        self._packed: dict[str, PackMember] = {}
        own = folder.with_folders()
        self._done = {point.name: self._progress(point, point.name in own) for point in points}
        self._display = Display(len(points) * task.iterations, points[0].config.quiet)
        self._pace, self._members_going = 1, 1.0

    def _packer_for(self, config: Settings) -> PackStarter | None:
        """Returns None if the members have more to keep than a pack holds."""
        hooks = self._task.hooks
        if hooks.pretraining or hooks.read_variables or config.keep_every or config.wandb_project:
            return None
        packer = PackStarter(self._starter, self._folder.packs)
        return None if jax.tree.leaves(packer.shapes[1]) else packer

    def _progress(self, point: Point, has_folder: bool) -> int:
        """Returns a member's iterations so far, and notes whether it can do without a folder.

        A member whose resume has anything to decide or to tell does that as a `Run`.
        """
        if has_folder:
            return _done(point, self._task)
        run, planned = self._folder.packs.read(point.name), self._task.iterations
        done = min(run.iteration, planned) - int(run.row["counts.unevaluated"]) if run else 0
        if self._packer:
            record = self._packer.record_for(point.config, setting_of(point))
            member = PackMember(point.name, point.config, record, functools.partial(_around, point))
            if not run or self._packer.can_resume(member, run):
                self._packed[point.name] = member
                return done
        if done < planned:
            return done
        self._folder.unpack([point])
        return _done(point, self._task)

    def train(self) -> None:
        task, members = self._task, len(self._points)
        lines = plan(task)
        del lines["devices"]
        self._display.say(lines | {"plan": f"{members} members, each {lines['plan']}"})
        waiting = collections.deque(p for p in self._points if self._done[p.name] < task.iterations)
        if any(self._done.values()):
            self._display.say({"resumed": f"{members - len(waiting)} of {members} are finished"})
        if waiting and self._packer:
            self._stack = self._stack_for(Inputs(*self._packer.shapes))
        with contextlib.closing(self._display):
            while waiting:
                with DeferredSignals() as signals, contextlib.ExitStack() as resources:
                    self._train_chunk(self._open(waiting, resources), signals)

    def _open(self, waiting: collections.deque[Point], resources: contextlib.ExitStack) -> _Chunk:
        """Starts or resumes the next chunk's runs. The first of all shows how many fit."""
        runs: dict[Run, list[Point]] = {}
        packed: list[Point] = []
        while waiting and len(runs) < most_with_folders():
            if self._stack and len(runs) + len(packed) == self._stack.width:
                break
            if (point := waiting.popleft()).name in self._packed:
                packed.append(point)
                continue
            self._folder.unpack([point])
            config, swept = point.config.replace(quiet=True), swept_coefficients(point)
            with _naming(point):
                run = open_run(config, resources, self._starter, swept, len(self._points))
            runs[run] = [point]
            self._stack = self._stack or self._stack_for(Inputs(run.state, run.frozen))
        assert self._stack
        for run in runs:
            run.pool_size = max(len(runs), 2)
        chunk: _Chunk = dict(runs.items())
        blocks = [stacked(to_host([Inputs(x.state, x.frozen) for x in runs]))] if runs else []
        for points, start in self._starts_of(packed):
            members = [self._packed[point.name] for point in points]
            chunk[PackedRuns(members, self._task, start, self._folder.packs)] = points
            blocks.append(Inputs(start.state, start.frozen))
        self._stack.load(blocks)
        return chunk

    def _starts_of(self, points: list[Point]) -> Iterator[tuple[list[Point], PackStart]]:
        """Groups packed members by the iteration that they have reached."""
        saved = {
            point.name: run for point in points if (run := self._folder.packs.read(point.name))
        }
        groups = collections.defaultdict[int, list[Point]](list)
        for point in points:
            groups[saved[point.name].iteration if point.name in saved else 0].append(point)
        for done, group in groups.items():
            assert self._packer
            assert self._stack
            if done:
                yield group, self._packer.resume([saved[point.name] for point in group])
            else:
                members = [self._packed[point.name] for point in group]
                swept = list(map(swept_coefficients, group))
                yield group, self._packer.begin(members, swept, self._stack.share)

    def _stack_for(self, example: Inputs) -> Stack:
        # Sized for all members, finished or not, so that a resumed sweep rounds as it did before.
        members, packed = len(self._points), bool(self._packer)
        stack = Stack(self._task, example, members, self._devices, self._limit, packed)
        kind = self._task.mesh.devices.item().device_kind
        self._display.say({"devices": f"{stack.devices} x {kind}, {stack.width} members at a time"})
        return stack

    def _train_chunk(self, chunk: _Chunk, signals: DeferredSignals) -> None:
        def around(run: AnyRun) -> contextlib.AbstractContextManager[None]:
            return _around(*chunk[run]) if isinstance(run, Run) else contextlib.nullcontext()

        with_folders = sum(isinstance(run, Run) for run in chunk)
        self._pace = run_to_the_end(
            list(chunk),
            functools.partial(self._advance, chunk),
            signals,
            pace=self._pace,
            patience=max(_PATIENCE, _PATIENCE_PER_RUN * with_folders),
            around=around,
            report=functools.partial(self._show, chunk),
        )

    def _advance(self, chunk: _Chunk, counts: list[int]) -> list[tuple[Any, list[Any]]]:
        """Gives each run, or each pack of them, its own part of the stack's results."""
        assert self._stack
        each = [
            [count] if isinstance(run, Run) else (count * run.going).tolist()
            for run, count in zip(chunk, counts, strict=True)
        ]
        states, table = self._stack.advance([count for own in each for count in own])
        self._members_going = sum(map(sum, each)) / max(counts)
        results: list[tuple[Any, list[Any]]] = []
        first = 0
        for (run, points), count in zip(chunk.items(), counts, strict=True):
            if isinstance(run, Run):
                results.append((take(states(), first), take(table, first).rows(count)))
            else:
                own = slice(first, first + len(points))
                columns = take(table, own).columns(count)
                results.append((lambda own=own: take(states(), own), columns))
            first += len(points)
        return results

    def _show(self, chunk: _Chunk, seconds: float) -> None:
        task, shown = self._task, collections.defaultdict[str, list[Any]](list)
        for run, points in chunk.items():
            reached = [run.counts.iteration] if isinstance(run, Run) else run.iterations.tolist()
            self._done.update(zip((point.name for point in points), reached, strict=True))
            for label, metric in task.hooks.reporting.progress.items():
                shown[label] += (
                    [run.shown.get(label)] if isinstance(run, Run) else run.shown(metric)
                )
        means = {}
        for label, values in shown.items():
            known = [x for x in values if x is not None and math.isfinite(x)]
            means[label] = statistics.fmean(known) if known else None
        done, steps = sum(self._done.values()), task.steps_per_iteration
        seconds_each = seconds / self._members_going
        left = (len(self._points) * task.iterations - done) * seconds_each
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
def _around(point: Point) -> Iterator[None]:
    with _naming(point), outliving_divergence():
        yield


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
