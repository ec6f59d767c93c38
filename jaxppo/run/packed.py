"""Many runs between their iterations: what `Run` does for one, on arrays with a member axis."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxppo._config.run_settings import RunSettings
from jaxppo._store.packs import Listing, Packs
from jaxppo.run.best import TRAINED
from jaxppo.run.bookkeeping import is_due, iterations_until_due, next_save
from jaxppo.run.health import Diverged, Health
from jaxppo.run.journal import RECENT_EPISODES, named_arrays
from jaxppo.run.record import Record
from jaxppo.run.signals import DeferredSignals
from jaxppo.task import Columns, Task, TrainState, weights_of
from jaxppo.types import Tree

States = Callable[[], TrainState]
"""Fetches the members' states to the host, with their keys as bits."""
_COUNTS, _STEPS = "counts.", "rollout/steps"
_RECENT = {TRAINED: "counts.recent_return", "episode/length": "counts.recent_length"}


class PackMember(NamedTuple):
    name: str
    config: RunSettings
    record: Record
    """Members that differ only in their seeds share one."""
    around: Callable[[], contextlib.AbstractContextManager[object]]
    """Gives a context for work on this member alone, which may let it outlive `Diverged`."""


class PackStart(NamedTuple):
    """Some members at the same iteration."""

    state: TrainState
    frozen: Tree
    tallies: dict[str, np.ndarray]
    """Their counts, first coefficients and best weights, by their names in a pack."""
    log: list[Columns]


class PackedRuns:
    """Runs of one task that go in step, and are saved in one pack. It needs one process.

    A run's own checks see its rows only once their screens have picked it out.
    """

    postponed = ()

    def __init__(
        self, members: Sequence[PackMember], task: Task, start: PackStart, packs: Packs
    ) -> None:
        self._members, self._task, self._packs = members, task, packs
        self._config, self._evaluator = members[0].config, task.hooks.evaluator
        state, self._frozen, self._tallies, self._log = start
        self._states: States = lambda: state
        self._last_sound: dict[int, dict[str, np.ndarray]] = {}
        """The arrays of members whose states on the device have gone on past a failed check."""
        self._first, self._unsaved = len(self._log), False
        self._healths: dict[int, tuple[Health, int]] = {}
        self._unlogged = {_STEPS}
        self.going = np.ones(len(members), bool)
        """False for a member that has diverged."""
        with members[0].around():
            self._screen = self._health_of(0)[0].screen
        if self._evaluator.evaluate and self._tallies["counts.unevaluated"].any():
            self._evaluate(None)
            self._save()
        self._save_at = next_save(time.monotonic(), 0)

    @property
    def finished(self) -> bool:
        return len(self._log) >= self._task.iterations or not self.going.any()

    @property
    def iterations(self) -> np.ndarray:
        return self._tallies["counts.iteration"]

    def shown(self, metric: str) -> list[float]:
        """Returns the members' values for the progress line."""
        last = self._log[-1] if self._log else {}
        values = self._tallies[_RECENT[metric]] if metric in _RECENT else last.get(metric)
        return [] if values is None else values.tolist()

    def next_count(self, pace: int) -> int:
        return min(pace, iterations_until_due(self._config, len(self._log), self._task.iterations))

    def record(
        self, states: States, rows: list[Columns], seconds: float, signals: DeferredSignals
    ) -> bool:
        """Takes in iterations that took `seconds` each, and returns whether any run goes on."""
        self.record_and_stop(states, rows, seconds)
        if self._evaluator.evaluate:
            self._evaluate(signals)
        every = self._config.checkpoint_every
        due = is_due(len(self._log), every) if every else time.monotonic() > self._save_at
        stop = bool(self.finished or signals.received)
        if stop or due:
            self._save()
        return not stop

    def record_and_stop(self, states: States, rows: list[Columns], seconds: float) -> None:
        """Checks and counts. If a member's check raises, the others' iterations count first."""
        counted, errors = self.going.copy(), list[Exception]()
        for index in np.flatnonzero(self._screened(rows) & self.going).tolist():
            counted[index] = self.going[index] = False
            try:
                with self._members[index].around():
                    verdict = self._check(index, rows)
                    counted[index], self.going[index] = True, not verdict
                    if verdict:
                        raise Diverged(verdict)
            except Exception as error:
                errors.append(error)
            if not counted[index]:
                own = jax.tree.map(
                    functools.partial(np.take, indices=index, axis=0), self._states()
                )
                self._last_sound[index] = named_arrays(own)
        self._states, self._unsaved = functools.cache(states), True
        for row in rows:
            self._log.append(self._count(row, counted, seconds))
        done = len(self._log)
        if self._evaluator.evaluate and (
            done == self._task.iterations or is_due(done, self._config.eval_every)
        ):
            self._tallies["counts.unevaluated"] |= counted
        if errors:
            raise errors[0]

    def save_postponed(self) -> None:
        """It postpones none."""

    @contextlib.contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._unsaved:
                self._save()

    def _screened(self, rows: list[Columns]) -> np.ndarray:
        picked = np.zeros(len(self._members), bool)
        for iteration, row in enumerate(rows, len(self._log) + 1):
            picked |= self._screen(iteration, left := dict(row))
            self._unlogged |= row.keys() - left.keys()
        return picked

    def _health_of(self, index: int) -> tuple[Health, int]:
        """Also returns the last iteration that it has checked."""
        if index not in self._healths:
            self._healths[index] = Health(self._members[index].config, self._task), self._first
        return self._healths[index]

    def _check(self, index: int, rows: list[Columns]) -> str | None:
        """Shows a member's checks all that they have not seen, and returns their verdict."""
        health, checked = self._health_of(index)
        for iteration, row in enumerate([*self._log[checked:], *rows], checked + 1):
            metrics = {name: column.item(index) for name, column in row.items()}
            health.check(iteration, metrics)
            self._unlogged |= row.keys() - metrics.keys()
        self._healths[index] = health, len(self._log) + len(rows)
        return health.verdict

    def _count(self, row: Columns, counted: np.ndarray, seconds: float) -> Columns:
        """Moves the counts on as a `Journal` does, and returns the row with its own metrics."""
        tallies, size = self._tallies, len(counted)
        steps = row.get(_STEPS, np.full(size, self._task.steps_per_iteration))
        steps = np.where(counted, steps, 0).astype(np.int64)
        for name, more in {"iteration": 1, "steps": steps, "seconds": seconds}.items():
            tallies[_COUNTS + name] = tallies[_COUNTS + name] + more * counted
        if TRAINED in row and (ended := counted & np.isfinite(row[TRAINED])).any():
            new, before = row.get("episode/count", np.ones(size)), tallies["counts.recent_episodes"]
            new = np.where(np.isfinite(new) & (new != 0), new, 1)
            episodes = np.minimum(before, RECENT_EPISODES) + new
            tallies["counts.recent_episodes"] = np.where(ended, episodes, before)
            for metric in _RECENT.keys() & row.keys():
                old, known = tallies[_RECENT[metric]], ended & np.isfinite(row[metric])
                now = np.where(known, row[metric], 0)
                moved = np.where(np.isnan(old), now, old + (now - old) * (new / episodes))
                tallies[_RECENT[metric]] = np.where(known, moved, old)
        return row | {
            "iteration": tallies["counts.iteration"],
            "steps": tallies["counts.steps"],
            "time/seconds": tallies["counts.seconds"],
            "time/steps_per_second": steps / seconds,
        }

    def _evaluate(self, signals: DeferredSignals | None) -> None:
        """Evaluates the members that wait for it, in turn."""
        waiting, evaluate = self._tallies["counts.unevaluated"], self._evaluator.evaluate
        if not (evaluate and waiting.any()):
            return
        weights, row = weights_of(self._states()), self._log[-1]
        scores = np.full(len(waiting), np.nan)
        try:
            for index in np.flatnonzero(waiting).tolist():
                own = jax.tree.map(functools.partial(np.take, indices=index, axis=0), weights)
                guard = signals.abandonable(lambda: True) if signals else contextlib.nullcontext()
                with self._members[index].around(), guard:
                    for name, x in evaluate(own, self._frozen).items():
                        row.setdefault(name, np.full(len(waiting), np.nan))[index] = x
                    scores[index], waiting[index] = row[self._evaluator.metric][index], False
        finally:
            self._offer(self._arrays(), scores, self._evaluator.lower_is_better)

    def _offer(self, arrays: Columns, scores: np.ndarray, lower_is_better: bool = False) -> None:
        """Keeps the weights of the members whose scores are their best so far."""
        tallies, sign = self._tallies, -1 if lower_is_better else 1
        better = np.isfinite(scores) & ~(sign * scores <= sign * tallies["best.score"])
        offered = {name: x for name, x in arrays.items() if name.startswith("weights.")}
        offered |= {"score": scores, "iteration": self.iterations, "steps": tallies["counts.steps"]}
        for name, x in offered.items():
            tallies[f"best.{name}"][better] = x[better]

    def _arrays(self) -> Columns:
        arrays = named_arrays(self._states())
        if self._last_sound:
            arrays = {name: x.copy() for name, x in arrays.items()}
            for index, own in self._last_sound.items():
                for name, x in own.items():
                    arrays[name][index] = x
        return arrays

    def _save(self) -> None:
        began, self._unsaved = time.monotonic(), False  # A save that fails is not tried again.
        if not (begun := self.iterations > 0).any():
            return
        arrays = self._arrays()
        if not self._evaluator.evaluate:
            self._offer(arrays, self._tallies[_RECENT[TRAINED]])
        metrics = sorted({TRAINED}.union(*self._log) - self._unlogged)
        log = np.full((len(begun), len(metrics), len(self._log)), np.nan)
        for place, name in enumerate(metrics):
            logged = [n for n, row in enumerate(self._log) if name in row]
            if logged:
                log[:, place, logged] = np.stack([self._log[n][name] for n in logged], axis=1)
        log[~np.isfinite(log)] = np.nan  # Also NaNs of other signs, which a resume would not keep.
        arrays |= self._tallies | {"log": log}
        members = [member for member, kept in zip(self._members, begun, strict=True) if kept]
        records = {record: record.in_full() for record in {x.record for x in members}}
        self._packs.save(
            [Listing(x.name, x.config.seed, records[x.record]) for x in members],
            arrays if begun.all() else {name: x[begun] for name, x in arrays.items()},
            metrics,
            self._evaluator.metric if self._evaluator.evaluate else TRAINED,
        )
        self._save_at = next_save(began, time.monotonic() - began)
