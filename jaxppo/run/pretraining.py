"""A task's pretraining: an ordinary run of its own, in a folder inside the main run's."""

import contextlib
import functools

import jax
import numpy as np

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, sharding
from jaxppo._store.folder import RunFolder
from jaxppo.run.bookkeeping import Run
from jaxppo.run.display import Display
from jaxppo.run.folder_guard import check_usable
from jaxppo.run.logs import read_history
from jaxppo.run.loop import run_alone
from jaxppo.run.record import LazyFolder, Record
from jaxppo.run.signals import DeferredSignals
from jaxppo.run.start import Starter, begin_with, placed, resume
from jaxppo.task import Pretraining, Task, Weights, weights_of
from jaxppo.types import Metrics


class Pretrainer:
    def __init__(
        self,
        config: RunSettings,
        starter: Starter,
        place: LazyFolder,
        display: Display,
        pool_size: int,
    ) -> None:
        self._config, self._starter, self._place = config, starter, place
        self._display, self._pool_size = display, pool_size
        self.outcome: Metrics = {}
        """For the main run's first log."""

    @property
    def _hooks(self) -> Pretraining:
        assert self._starter.task.hooks.pretraining
        return self._starter.task.hooks.pretraining

    def train(self, weights: Weights) -> Weights:
        """Returns the weights after it, on the host. It resumes, and is never done twice."""
        main, mesh = self._place.existing, self._starter.task.mesh
        if main and processes.by_first(main.pretrained.iterations):
            checkpoint = main.pretrained.at(processes.by_first(main.pretrained.newest))
            self.outcome = checkpoint.notes()
            return sharding.to_host(checkpoint.restore("weights", self._starter.input_shapes[0]))
        with contextlib.ExitStack() as resources:
            run = self._open(weights, resources)
            while not run.finished:  # A signal that the user's own handler takes stops nothing.
                with DeferredSignals() as signals:
                    run_alone(run, signals)
        trained = sharding.to_host(weights_of(run.state))
        weights = weights._replace(params=trained.params, stats=trained.stats)
        compact = self._pool_size > 1
        folder = self._place.open(self._starter.task)
        self.outcome, lines = processes.by_first(
            lambda: self._hooks.summary(run.task, read_history(folder.pretraining.metrics))
        )
        folder.pretrained.save(0, {"weights": placed(weights, mesh)}, self.outcome, compact)
        self._display.say(lines)
        return weights

    def _open(self, weights: Weights, resources: contextlib.ExitStack) -> Run:
        config, main = self._config, self._place.existing
        existing = None
        if path := main.path if main else config.run_dir:
            folder = RunFolder(path).pretraining
            processes.by_first(lambda: check_usable(folder, config))
            existing = folder if main and processes.by_first(folder.record.exists) else None
        key = jax.random.key(np.uint32(config.seed))
        starter = self._starter_for(self._hooks.task(key))
        if existing and existing.latest.iterations():
            start = resume(config, starter, existing, {})
            done = start.counts.iteration
            self._display.say({"resumed": f"{self._hooks.name} after epoch {done:,}"})
        else:
            start = begin_with(weights, starter.new_variables(key).frozen, config.seed, starter, {})
        place = LazyFolder(Record(config), existing, functools.cache(self._make_folder))
        display = Display(starter.task.iterations, config.quiet)
        resources.callback(place.close)
        resources.callback(display.close)
        run = Run(config, starter, start, place, display, resources, is_pretraining=True)
        run.pool_size = self._pool_size
        return run

    def _starter_for(self, task: Task) -> Starter:
        """A sweep's members have data of their own, but mostly of the same shapes."""
        new, last = Starter(task), self._starter.of_pretraining
        if last and last.task.learner is task.learner and last.input_shapes == new.input_shapes:
            # That saves tracing them again.
            new.program, new.make_state = last.program, last.make_state
        self._starter.of_pretraining = new
        return new

    def _make_folder(self) -> RunFolder:
        folder = self._place.open(self._starter.task).pretraining
        processes.by_first(lambda: folder.path.mkdir(exist_ok=True))
        return folder
