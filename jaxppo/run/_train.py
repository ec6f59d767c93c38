"""`train`: starts or resumes a run, and loops until it is over."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxppo import _processes
from jaxppo._settings import Settings
from jaxppo._task import TrainState
from jaxppo.run import _program
from jaxppo.run._agreement import check_same_everywhere
from jaxppo.run._describe import describe
from jaxppo.run._display import Display, plan
from jaxppo.run._folder import Claim
from jaxppo.run._health import Diverged, Health
from jaxppo.run._journal import Journal, check_loggers
from jaxppo.run._logs import read_history
from jaxppo.run._memory import check_fits
from jaxppo.run._signals import DeferredSignals
from jaxppo.run._start import Starter, begin
from jaxppo.types import Metrics

_SECONDS_PER_CHECKPOINT = 60.0
_TRAINING_PER_SAVING = 50  # A large model is saved less often, so that saving costs 2% at most.


@dataclasses.dataclass(frozen=True)
class Result:
    """What `train` returns. The counts and the history include what came before a resume."""

    agent: Any
    steps: int
    iterations: int
    run_dir: Path
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """Each metric's value in each iteration, or NaN where that iteration has none."""


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback gets after each iteration."""

    iteration: int
    steps: int
    metrics: Metrics
    """What this iteration logged. `episode/return` is absent if no episode ended."""
    _make_agent: Callable[[], Any] = dataclasses.field(repr=False)

    @functools.cached_property
    def agent(self) -> Any:
        """A snapshot of the policy. Ask for it during the callback; it can then be kept."""
        return self._make_agent()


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
        self._described = describe(config)  # Now, because a reward or an env may change itself.
        check_loggers(config)
        self._claim = resources.enter_context(Claim(config))
        if starter is None:
            own = self._claim.existing
            build = config._build_resumed(own.read()["agent"]) if own else config._build()
            starter = Starter(resources.enter_context(build))
            check_fits(starter.task)
        self.task = starter.task
        if self._claim.existing:
            self._claim.existing.check_same_data(self.task.stored())
        self._display = Display(self.task.iterations, config.quiet)
        resources.callback(self._display.close)
        self._display.say(plan(self.task))
        self.state, self.frozen, self.counts, self._imitated = begin(
            config, starter, self._claim.existing, lambda x: self._display.say({"imitated": x})
        )
        if self.counts.iteration:
            where = f"at iteration {self.counts.iteration:,}, step {self.counts.steps:,}"
            self._display.say({"resumed": where})
        self._health, self._saved = Health(config, self.task), self.counts.iteration
        self._save_at = time.monotonic() + _SECONDS_PER_CHECKPOINT

    @property
    def finished(self) -> bool:
        return self.counts.iteration >= self.task.iterations

    @functools.cached_property
    def _journal(self) -> Journal:
        """Opened after the first iteration, so that a faulty env or loss leaves no files."""
        folder, compact = self._claim.folder, self.company > 1
        _processes.by_first(lambda: folder.write(self._described, self.task.stored(), compact))
        self._display.say({"folder": folder.path})
        journal = Journal(folder, self.counts, self._config, compact)
        return self._resources.enter_context(contextlib.closing(journal))

    def loop(self, advance: _program.Advance, signals: DeferredSignals) -> None:
        pace, going, clock = 1, True, time.monotonic()
        while going:
            count = min(_processes.gather(self.next_count(pace)))
            with self._saving_on_error():
                state, rows = advance(self.state, count)
            seconds, clock = (time.monotonic() - clock) / len(rows), time.monotonic()
            going = self.take(state, rows, seconds, signals)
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
        config, self.state = self._config, state
        progress = self._report(rows, seconds)
        with self._saving_on_error(), _processes.together():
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

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """A reward, an env or a callback that raises leaves the last iteration's state whole."""
        try:
            yield
        except Exception as error:
            donated = any(
                isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self.state)
            )
            usable = not (donated or isinstance(error, jax.errors.JaxRuntimeError))
            if usable and self.counts.iteration > self._saved:
                self._save()
            raise

    def result(self) -> Result:
        folder, counts = self._claim.folder, self.counts
        self._display.close()
        outcome = "done" if self.finished else "stopped"
        self._display.say({outcome: f"{counts.steps:,} steps, saved in {folder.path}"})
        agent, history = self.task.make_agent(self.state.weights), read_history(folder.metrics)
        return Result(agent, counts.steps, counts.iteration, folder.path, history)

    def _report(self, rows: list[Metrics], seconds: float) -> Progress:
        """Checks, evaluates, logs and shows the latest iterations, which took `seconds` each."""
        task, counts = self.task, self.counts
        for iteration, metrics in enumerate(rows, counts.iteration + 1):
            self._health.check(iteration, metrics)
        left = task.iterations - iteration
        if task.evaluate and (not left or _due(iteration, self._config.eval_every)):
            rows[-1] |= _processes.gather(task.evaluate(self.state.weights, self.frozen))[0]
        if self._imitated:
            (weights, outcome), self._imitated = self._imitated, None
            self._journal.folder.imitation.save(0, {"weights": weights}, outcome)
            rows[0] |= outcome
        for metrics in rows:
            steps = int(metrics.pop("rollout/steps", task.steps_per_iteration))
            logged = self._journal.record(metrics, steps, seconds)
        self._journal.offer_best(self.state, "eval/return", logged.get("eval/return"))
        speed = steps / seconds
        self._display.show(iteration, counts.steps, counts.recent_return, speed, seconds * left)
        if task.evaluate and not left:
            self._display.close()
            names = [name for name in ("return", "kl", "length") if f"eval/{name}" in logged]
            self._display.say({"eval": ", ".join(f"{n} {logged[f'eval/{n}']:.4g}" for n in names)})
        agent = functools.partial(task.make_agent, self.state.weights)
        return Progress(iteration, counts.steps, logged, agent)

    def _save(self) -> None:
        began = time.monotonic()
        # The best goes first: a kill between the two then costs a repeat, not the best.
        if not self.task.evaluate:
            self._journal.offer_best(self.state, "episode/return", self.counts.recent_return)
        self._journal.save_latest(self.state)
        self._saved = self.counts.iteration
        cost = (time.monotonic() - began) * self.company
        self._save_at = began + max(_SECONDS_PER_CHECKPOINT, _TRAINING_PER_SAVING * cost)


def _due(iteration: int, every: int | None) -> bool:
    return every is not None and iteration % every == 0
