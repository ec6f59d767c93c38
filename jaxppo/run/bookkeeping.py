"""One run between its iterations: checks, evaluations, logs, callbacks and checkpoints."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

import jax

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._utils import files
from jaxppo._utils.cache_scope import uncached
from jaxppo.run.best import TRAINED, Best
from jaxppo.run.display import Display
from jaxppo.run.health import Diverged, Health
from jaxppo.run.journal import Journal, loggable
from jaxppo.run.logs import read_history
from jaxppo.run.progress import Access, Progress
from jaxppo.run.record import LazyFolder
from jaxppo.run.results import Result, state_getter
from jaxppo.run.signals import DeferredSignals
from jaxppo.run.start import Start, Starter
from jaxppo.task import TrainState, Weights, weights_of
from jaxppo.types import Metrics

_SECONDS_PER_CHECKPOINT = 60.0
_TRAINING_PER_SAVING = 50  # A large model is saved less often, so that saving costs 2% at most.


class Run:
    """A run that only pretrains for another calls no callback, and logs to its own files alone."""

    pool_size = 1
    """How many runs share its program, and so wait while it saves."""

    def __init__(
        self,
        config: RunSettings,
        starter: Starter,
        start: Start,
        place: LazyFolder,
        display: Display,
        resources: contextlib.ExitStack,
        is_pretraining: bool = False,
    ) -> None:
        self.task, self._program, self._config = starter.task, starter.program, config
        self.state, self.frozen, self.counts, self._changes = start
        self._place, self._display, self._resources = place, display, resources
        self._callbacks, self._is_pretraining = (
            () if is_pretraining else config.callbacks,
            is_pretraining,
        )
        self._keep_every = None if is_pretraining else config.keep_every
        self._health, self._evaluator = Health(config, self.task), self.task.hooks.evaluator
        self._score = self._evaluator.metric
        self._saved = self._checked = self.counts.iteration
        self._first, self._advances_itself = self.counts.iteration + 1, False
        self._late: Metrics = {}
        self.postponed: list[Callable[[], None]] = []
        """The saves that a run in a pool leaves to the loop, which makes all runs' together."""
        self.first_metrics: Metrics = {}
        """For the first iteration's log."""
        self.shown: dict[str, float | None] = {}
        """The progress line's values, by label."""
        if self.counts.unevaluated and self._evaluator.evaluate:
            self._evaluate_late()
        self._save_at = next_save(time.monotonic(), 0)

    @property
    def finished(self) -> bool:
        return self.counts.iteration >= self.task.iterations

    def next_count(self, pace: int) -> int:
        """How many iterations, `pace` at most, can pass before the run needs its state."""
        limit = iterations_until_due(self._config, self.counts.iteration, self.task.iterations)
        return min(processes.gather(1 if self._callbacks else min(pace, limit)))

    def compile(self) -> None:
        self._advances_itself = True
        self._program.prepare(self.state, self.frozen)

    def advance(self, count: int, signals: DeferredSignals) -> tuple[TrainState, list[Metrics]]:
        """Runs iterations on its own. They count only once they are recorded."""
        with self._abandonable(signals):
            return self._program.advance(self.state, self.frozen, count)

    def record(
        self, state: TrainState, rows: list[Metrics], seconds: float, signals: DeferredSignals
    ) -> bool:
        """Takes in iterations that took `seconds` each, and returns whether the run goes on."""
        config = self._config
        self._check(rows, seconds)
        with self._logging():
            try:
                if self._evaluates(self.counts.iteration + len(rows)):
                    rows[-1] |= self._evaluate(weights_of(state), signals)
            finally:
                row = self._count(state, rows, seconds)
            if self._score in row:
                self._offer_evaluated(row[self._score])
            self._show(row, seconds)
            asked = any(processes.gather(self._call_back(row, signals)))
            if asked and self._evaluator.evaluate and not self.finished:
                self._evaluate_last(row, signals)
        by_clock = config.checkpoint_every is None and time.monotonic() > self._save_at
        periods = config.checkpoint_every, self._keep_every
        due = by_clock or any(is_due(self.counts.iteration, every) for every in periods)
        # Clocks and signals differ between processes, which must all do the same.
        wishes = processes.gather([due, signals.received or 0])
        due, received = map(max, zip(*wishes, strict=True))
        signals.received = received or signals.received
        stop = bool(self.finished or asked or received or self._health.verdict)
        if stop or due:
            self._write(self._save)
        if self._health.verdict:
            raise Diverged(self._health.verdict)
        return not stop

    def record_and_stop(self, state: TrainState, rows: list[Metrics], seconds: float) -> None:
        """Takes in iterations without calling a user's code, for a run that is on its way out."""
        self._check(rows, seconds)
        with self._logging():
            self._count(state, rows, seconds)

    def save_postponed(self) -> None:
        saves, self.postponed = self.postponed, []
        for save in saves:
            save()

    @contextlib.contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """Whatever ends the run, `state` is that of the last iteration that was counted."""
        try:
            yield
        except BaseException as error:
            # Processes save together, which they cannot once one is lost or out of step.
            in_step = not processes.is_loss_of_a_process(error) and not (
                processes.count() > 1 and isinstance(error, jax.errors.JaxRuntimeError)
            )
            if in_step:
                self._save_if_possible()
            raise
        self._save_if_possible()

    def result(self) -> Result:
        folder, counts = self._place.folder(), self.counts
        self._display.close()
        outcome = "done" if self.finished else "stopped"
        saved = f"{counts.steps:,} steps, saved in {folder.path}"
        self._display.say({outcome: saved if counts.iteration else "in the first iteration"})
        agent = self.task.hooks.make_agent(weights_of(self.state))
        history = read_history(folder.metrics, counts.iteration)
        state = state_getter(self.state, folder.latest, counts.iteration)
        totals = counts.steps, counts.iteration
        return Result(agent, *totals, folder.path, history, counts.recent_return, state)

    @functools.cached_property
    def _journal(self) -> Journal:
        """Opened after the first iteration, so that a faulty env or loss leaves no files."""
        compact = self.pool_size > 1
        folder = self._place.open(self.task)
        project = None if self._is_pretraining else self._config.wandb_project
        journal = Journal(folder, self.counts, project, compact, self._late)
        self._resources.enter_context(contextlib.closing(journal))
        self._display.say({"folder": folder.path})
        return journal

    @functools.cached_property
    def _best(self) -> Best:
        return Best(self._place.folder().best, self.pool_size > 1, self._evaluator)

    def _check(self, rows: list[Metrics], seconds: float) -> None:
        try:
            for iteration, metrics in enumerate(rows, self.counts.iteration + 1):
                self._health.check(iteration, metrics)
                self._checked = iteration
        except Exception:
            # The iterations before the one that failed are run again, to have their state.
            sound = self._checked - self.counts.iteration
            if sound and self._advances_itself and self._state_is_whole():
                state, _ = self._program.advance(self.state, self.frozen, sound)
                with self._logging():
                    self._count(state, rows[:sound], seconds)
            raise

    def _count(self, state: TrainState, rows: list[Metrics], seconds: float) -> Metrics:
        """Moves the state and the counts on together, and returns the last iteration's row."""
        journal, counts = self._journal, self.counts
        if not counts.iteration:
            rows[0] |= self.first_metrics
        steps = [int(row.pop("rollout/steps", self.task.steps_per_iteration)) for row in rows]
        due = self._evaluates(counts.iteration + len(rows))
        self.state, counts.unevaluated = state, due and self._score not in rows[-1]
        return journal.count(rows, steps, seconds)

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        """Writes what has been counted, whatever follows."""
        try:
            yield
        except BaseException:
            if "_journal" in vars(self):
                self._journal.write()
            raise
        with processes.sharing_failures():
            self._journal.write()

    def _show(self, row: Metrics, seconds: float) -> None:
        counts, left = self.counts, self.task.iterations - self.counts.iteration
        recent = row | {TRAINED: counts.recent_return, "episode/length": counts.recent_length}
        self.shown = {x: recent.get(name) for x, name in self.task.hooks.reporting.progress.items()}
        compiled_in_it = counts.iteration == self._first and not self.task.collector.traceable
        with processes.sharing_failures():
            speed = None if compiled_in_it and left else row["time/steps_per_second"]
            self._display.show(counts.iteration, counts.steps, self.shown, speed, seconds * left)
            if self._evaluator.evaluate and not left:
                self._show_evaluation(row)

    def _show_evaluation(self, row: Metrics) -> None:
        self._display.close()
        shown = {x.removeprefix("eval/"): row[x] for x in self._evaluator.shown if x in row}
        numbers = [f"{name} {x:.4g}" for name, x in shown.items() if not isinstance(x, str)]
        texts = [x for x in shown.values() if isinstance(x, str)]
        self._display.say({"eval": "\n".join([", ".join(numbers), *texts])})

    def _evaluate_last(self, row: Metrics, signals: DeferredSignals) -> None:
        """For a run that a callback has stopped."""
        if not self._evaluates(self.counts.iteration):
            self.counts.unevaluated = True
            scores = self._evaluate(weights_of(self.state), signals)
            self.counts.unevaluated = False
            row |= loggable(scores)
            if self._score in row:
                self._offer_evaluated(row[self._score])
        with processes.sharing_failures():
            self._show_evaluation(row)

    def _call_back(self, row: Metrics, signals: DeferredSignals) -> bool:
        """Returns whether a callback asked to stop."""
        if not self._callbacks and processes.count() == 1:
            return False
        access = Access(self._config, self.task, self.state, self._changes)
        progress: Progress = Progress(
            self.counts.iteration, self.counts.steps, dict(row), row, access
        )
        try:
            with processes.sharing_failures(), self._abandonable(signals):
                return any([uncached(call)(progress) for call in self._callbacks])  # noqa: C419
        finally:
            access.is_open = False
            self.state = self._changes.applied(self.state)

    def _evaluates(self, iteration: int) -> bool:
        due = iteration == self.task.iterations or is_due(iteration, self._config.eval_every)
        return due and self._evaluator.evaluate is not None

    def _evaluate(self, weights: Weights, signals: DeferredSignals | None = None) -> Metrics:
        assert self._evaluator.evaluate
        guard = self._abandonable(signals, lambda: True) if signals else contextlib.nullcontext()
        with processes.sharing_failures(), guard:
            scores = self._evaluator.evaluate(weights, self.frozen)
        return processes.gather(scores)[0]

    def _evaluate_late(self) -> None:
        """Makes up for the evaluation that ended the run, so that no score is missing."""
        self._late, self.counts.unevaluated = self._evaluate(weights_of(self.state)), False
        self._offer_evaluated(self._late[self._score])
        self._save()

    def _offer_evaluated(self, score: float) -> None:
        weights = weights_of(self.state)
        if self._place.existing:
            self._best.evaluate_if_new(weights, self._evaluate)
        self._write(lambda: self._best.offer(weights, self.counts, self._score, score))

    def _write(self, save: Callable[[], None]) -> None:
        if self.pool_size > 1:
            self.postponed.append(save)
        else:
            save()

    def _abandonable(
        self, signals: DeferredSignals, safe: Callable[[], bool] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """A process that left a shared computation alone would leave the others waiting."""
        if processes.count() > 1:
            return contextlib.nullcontext()
        return signals.abandonable(safe or self._state_is_whole)

    def _state_is_whole(self) -> bool:
        """A large state is overwritten by the update that follows it."""
        leaves = jax.tree.leaves(self.state)
        return not any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves)

    def _save_if_possible(self) -> None:
        if self.counts.iteration > self._saved and self._state_is_whole():
            self._save()

    def _save(self) -> None:
        began, counts, record = time.monotonic(), self.counts, self._place.record
        self._saved = counts.iteration  # A save that fails is not tried again on the way out.
        try:
            # These go first: a kill before the latest then costs a repeat, and loses neither.
            if is_due(counts.iteration, self._keep_every):
                weights, steps = {"weights": weights_of(self.state)}, {"steps": counts.steps}
                self._place.folder().kept.save(counts.iteration, weights, steps, self.pool_size > 1)
            if not self._evaluator.evaluate:
                self._best.offer(weights_of(self.state), counts, TRAINED, counts.recent_return)
        finally:
            notes = self._changes.notes(self.state)
            self._journal.save_latest(self.state, notes)
        processes.by_first(record.note_checkpoint)
        cost = (time.monotonic() - began) * math.ceil(self.pool_size / files.JOBS_AT_ONCE)
        self._save_at = next_save(began, cost)


def next_save(last: float, cost: float) -> float:
    """Returns when the clock asks for a checkpoint, after one that took `cost` seconds."""
    return last + max(_SECONDS_PER_CHECKPOINT, _TRAINING_PER_SAVING * cost)


def iterations_until_due(config: RunSettings, done: int, iterations: int) -> int:
    """Counts those before the next evaluation, checkpoint or end."""
    periods = [n for n in (config.eval_every, config.checkpoint_every, config.keep_every) if n]
    return min([iterations - done, *(n - done % n for n in periods)])


def is_due(iteration: int, every: int | None) -> bool:
    return every is not None and iteration % every == 0
