"""`train`: starts or resumes a run, and loops until it is over."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import jax

from jaxppo import _processes
from jaxppo._settings import Settings
from jaxppo._task import TrainState, Weights
from jaxppo.run import _program
from jaxppo.run._agreement import check_same_everywhere
from jaxppo.run._best import EVALUATED, TRAINED, Best
from jaxppo.run._claim import Claim, check_same_task, warn_of_a_gap
from jaxppo.run._display import Display, plan
from jaxppo.run._health import Diverged, Health
from jaxppo.run._journal import Journal, check_loggers
from jaxppo.run._logs import read_history
from jaxppo.run._memory import check_fits
from jaxppo.run._record import Record
from jaxppo.run._results import Progress, Result
from jaxppo.run._signals import Abandoned, DeferredSignals
from jaxppo.run._start import Starter, begin
from jaxppo.types import Metrics

_SECONDS_PER_CHECKPOINT = 60.0
_TRAINING_PER_SAVING = 50  # A large model is saved less often, so that saving costs 2% at most.


def train(config: Settings) -> Result:
    """Trains with PPO. If `config.run_dir` holds a run with the same settings, it resumes."""
    if not isinstance(config, Settings):
        raise TypeError(f"train takes a config, not a {type(config).__name__}.")
    _processes.connect(config.coordinator, config.num_processes, config.process_id)
    # Outermost, so that a held signal is raised only after the envs and logs have closed.
    with DeferredSignals() as signals, contextlib.ExitStack() as resources, _processes.attending():
        resources.enter_context(_processes.naming_a_lost_process())
        check_same_everywhere(config)
        run = Run(config, resources)
        if not run.finished:
            advance = _program.compile_task(run.task, run.state, run.frozen)
            signals.hold()
            run.loop(advance, signals)
        return run.result()


class Run:
    """One run's folder, state and counts. A sweep holds several, which share a `Starter`."""

    company = 1
    """How many runs wait while this one saves."""

    def __init__(
        self, config: Settings, resources: contextlib.ExitStack, starter: Starter | None = None
    ) -> None:
        self._config, self._resources = config, resources
        self._record = Record(config)
        check_loggers(config)
        self._claim = resources.enter_context(Claim(config))
        resources.callback(self._update_record_at_the_end)  # After the envs have closed.
        if starter is None:
            own = self._claim.existing
            build = config._build_resumed(own.read()["agent"]) if own else config._build()
            starter = Starter(resources.enter_context(build))
            check_fits(starter.task)
        self.task, self._starter = starter.task, starter
        self._record.details |= self.task.details
        if existing := self._claim.existing:
            with _processes.together():
                check_same_task(existing, self.task.stored(), self._record.details)
        self._display = Display(self.task.iterations, config.quiet)
        resources.callback(self._display.close)
        self._display.say(plan(self.task))
        self.state, self.frozen, self.counts, self._imitated = begin(
            config, starter, existing, lambda x: self._display.say({"imitated": x})
        )
        self._health, self._saved = Health(config, self.task), self.counts.iteration
        self._checked = self.counts.iteration
        self._late: Metrics = {}
        if not self.finished:
            _processes.by_first(lambda: self._claim.check_room(self.state))
        if existing and self.counts.iteration:
            where = f"at iteration {self.counts.iteration:,}, step {self.counts.steps:,}"
            self._display.say({"resumed": where})
            _processes.by_first(lambda: warn_of_a_gap(existing, self.counts.iteration))
            if self.counts.unevaluated and self.task.evaluate:
                self._evaluate_late()
        self._save_at = time.monotonic() + _SECONDS_PER_CHECKPOINT

    @property
    def finished(self) -> bool:
        return self.counts.iteration >= self.task.iterations

    @functools.cached_property
    def _journal(self) -> Journal:
        """Opened after the first iteration, so that a faulty env or loss leaves no files."""
        folder, compact = self._claim.folder, self.company > 1
        _processes.by_first(lambda: self._record.open(folder, self.task.stored(), compact))
        journal = Journal(folder, self.counts, self._config, compact, self._late)
        self._resources.enter_context(contextlib.closing(journal))
        self._display.say({"folder": folder.path})
        return journal

    @functools.cached_property
    def _best(self) -> Best:
        return Best(self._claim.folder.best, self.company > 1)

    def loop(self, advance: _program.Advance, signals: DeferredSignals) -> None:
        pace, going, clock = 1, True, time.monotonic()
        with contextlib.suppress(Abandoned), self.saving_on_exit():
            while going:
                count = min(_processes.gather(self.next_count(pace)))
                with self._record.noting_failure(), self._abandonable(signals):
                    state, rows = advance(self.state, count)
                seconds, clock = (time.monotonic() - clock) / len(rows), time.monotonic()
                try:
                    going = self.take(state, rows, seconds, signals)
                except Exception:
                    # One of these iterations failed its checks. Those before it are run again.
                    sound = self._checked - self.counts.iteration
                    if 0 < sound < len(rows) and self._state_is_whole():
                        self._log(*advance(self.state, sound), seconds)
                    raise
                pace = _program.iterations_per_call(seconds)

    def next_count(self, pace: int) -> int:
        """How many iterations, `pace` at most, can pass before the run needs its state."""
        config, done = self._config, self.counts.iteration
        periods = [n for n in (config.eval_every, config.checkpoint_every) if n]
        limits = self.task.iterations - done, *(n - done % n for n in periods)
        return 1 if config.callbacks else min(pace, *limits)

    def take(
        self, state: TrainState, rows: list[Metrics], seconds: float, signals: DeferredSignals
    ) -> bool:
        """Records iterations that took `seconds` each, and returns whether the run goes on."""
        config = self._config
        self._check(rows)
        progress = self._report(state, rows, seconds, signals)
        with _processes.together(), self._abandonable(signals):
            answers = [callback(progress) for callback in config.callbacks]
        by_clock = config.checkpoint_every is None and time.monotonic() > self._save_at
        due = by_clock or _due(progress.iteration, config.checkpoint_every)
        # Clocks, signals and callbacks differ between processes, which must all do the same.
        wishes = _processes.gather([due, any(answers), signals.received or 0])
        due, asked, received = map(max, zip(*wishes, strict=True))
        signals.received = received or signals.received
        stop = bool(self.finished or asked or received or self._health.verdict)
        if stop or due:
            self._save()
        if self._health.verdict:
            raise Diverged(self._health.verdict)
        return not stop

    def take_and_stop(self, state: TrainState, rows: list[Metrics], seconds: float) -> None:
        """Records iterations without calling a user's code, for a run that is on its way out."""
        self._check(rows)
        self._log(state, rows, seconds)

    @contextlib.contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """Whatever ends the run, `state` is that of the last iteration that was counted."""
        try:
            yield
        except BaseException as error:
            # Processes save together, which they cannot once one is lost or out of step.
            in_step = not _processes.is_loss_of_a_process(error) and not (
                _processes.count() > 1 and isinstance(error, jax.errors.JaxRuntimeError)
            )
            if in_step:
                self._save_if_possible()
            raise
        self._save_if_possible()

    def result(self) -> Result:
        folder, counts = self._claim.folder, self.counts
        self._display.close()
        outcome = "done" if self.finished else "stopped"
        saved = f"{counts.steps:,} steps, saved in {folder.path}"
        self._display.say({outcome: saved if counts.iteration else "in the first iteration"})
        agent = self.task.make_agent(self.state.weights)
        history = read_history(folder.metrics, counts.iteration)
        return Result(agent, counts.steps, counts.iteration, folder.path, history)

    def _check(self, rows: list[Metrics]) -> None:
        for iteration, metrics in enumerate(rows, self.counts.iteration + 1):
            self._health.check(iteration, metrics)
            self._checked = iteration

    def _report(
        self, state: TrainState, rows: list[Metrics], seconds: float, signals: DeferredSignals
    ) -> Progress:
        """Evaluates, logs and shows the latest iterations, which took `seconds` each."""
        task, counts = self.task, self.counts
        try:
            if self._evaluates(counts.iteration + len(rows)):
                rows[-1] |= self._evaluate(state.weights, signals)
        finally:
            logged = self._log(state, rows, seconds)
        if EVALUATED in logged:
            self._offer_evaluated(logged[EVALUATED])
        left, speed = task.iterations - counts.iteration, logged["time/steps_per_second"]
        with _processes.together():
            status = counts.iteration, counts.steps, counts.recent_return, speed, seconds * left
            self._display.show(*status)
            if task.evaluate and not left:
                self._display.close()
                names = [name for name in ("return", "kl", "length") if f"eval/{name}" in logged]
                scores = ", ".join(f"{name} {logged[f'eval/{name}']:.4g}" for name in names)
                self._display.say({"eval": scores})
        agent = functools.partial(task.make_agent, self.state.weights)
        return Progress(counts.iteration, counts.steps, logged, agent)

    def _log(self, state: TrainState, rows: list[Metrics], seconds: float) -> Metrics:
        """Moves the state and the counts on together."""
        journal, counts = self._journal, self.counts
        if self._imitated:
            (weights, outcome), self._imitated = self._imitated, None
            journal.folder.imitation.save(0, {"weights": weights}, outcome)
            rows[0] |= outcome
        steps = [int(row.pop("rollout/steps", self.task.steps_per_iteration)) for row in rows]
        due = self._evaluates(counts.iteration + len(rows))
        self.state, counts.unevaluated = state, due and EVALUATED not in rows[-1]
        with _processes.together():
            return journal.record(rows, steps, seconds)

    def _evaluates(self, iteration: int) -> bool:
        due = iteration == self.task.iterations or _due(iteration, self._config.eval_every)
        return due and self.task.evaluate is not None

    def _evaluate(self, weights: Weights, signals: DeferredSignals | None = None) -> Metrics:
        assert self.task.evaluate
        guard = self._abandonable(signals, lambda: True) if signals else contextlib.nullcontext()
        with self._record.noting_failure(), _processes.together(), guard:
            scores = self.task.evaluate(weights, self.frozen)
        return _processes.gather(scores)[0]

    def _evaluate_late(self) -> None:
        """Makes up for the evaluation that ended the run, so that no score is missing."""
        self._late, self.counts.unevaluated = self._evaluate(self.state.weights), False
        self._offer_evaluated(self._late[EVALUATED])
        self._save()

    def _offer_evaluated(self, score: float) -> None:
        if self._claim.existing:
            like = self._starter.input_shapes[0]
            self._best.evaluate_if_new(like, lambda weights: self._evaluate(weights)[EVALUATED])
        self._best.offer(self.state.weights, self.counts, EVALUATED, score)

    def _abandonable(
        self, signals: DeferredSignals, safe: Callable[[], bool] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """A process that left a shared computation alone would leave the others waiting."""
        if _processes.count() > 1:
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
        began, counts = time.monotonic(), self.counts
        self._saved = counts.iteration  # A save that fails is not tried again on the way out.
        try:
            # The best goes first: a kill between the two then costs a repeat, not the best.
            if not self.task.evaluate:
                self._best.offer(self.state.weights, counts, TRAINED, counts.recent_return)
        finally:
            self._journal.save_latest(self.state)
        _processes.by_first(self._record.update)
        cost = (time.monotonic() - began) * self.company
        self._save_at = began + max(_SECONDS_PER_CHECKPOINT, _TRAINING_PER_SAVING * cost)

    def _update_record_at_the_end(self) -> None:
        with contextlib.suppress(OSError):  # It would hide the error that ended the run.
            self._record.update()


def _due(iteration: int, every: int | None) -> bool:
    return every is not None and iteration % every == 0
