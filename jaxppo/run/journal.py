"""Keeps a run's counts, and writes its logs and checkpoints in step with each other."""

import contextlib
import dataclasses
import importlib
import math
import time
from pathlib import Path
from typing import Any

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._store.checkpoint import Checkpoint, flatten
from jaxppo._store.folder import RunFolder
from jaxppo._utils import files
from jaxppo.run import wandb_logger
from jaxppo.run.completion_log import CompletionLog, take_lines
from jaxppo.run.logs import JsonLines, Logger
from jaxppo.task import TrainState, weights_of
from jaxppo.types import Metrics, Tree

# The recent return and length are averages over about this many episodes.
RECENT_EPISODES = 30


@dataclasses.dataclass
class RunCounters:
    """Stored with each checkpoint. These are Python numbers, so they cannot overflow."""

    iteration: int = 0
    steps: int = 0
    seconds: float = 0.0
    recent_return: float | None = None
    recent_length: float | None = None
    recent_episodes: float = 0.0
    unevaluated: bool = False
    """This iteration's evaluation was due, and did not end."""


def restore(checkpoint: Checkpoint, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
    """Returns the checkpoint's notes too. They, and no array, hold the coefficients."""
    parts = {name: checkpoint.restore(name, tree) for name, tree in parts_of(like).items()}
    return from_parts(parts, like), dict(checkpoint.notes())


def from_parts(parts: dict[str, Tree], like: TrainState) -> TrainState:
    training = parts["training"]
    collector, key = training.pop("collector"), training.pop("key")
    learner = like.learner.replace(**parts["weights"]._asdict(), **training)
    return TrainState(learner, collector, key)


def named_arrays(state: TrainState) -> dict[str, Any]:
    """Names a state's arrays as a pack does: by their part, and their name in a checkpoint."""
    return flatten(parts_of(state) | {"coefficients": state.coefficients})


def parts_of(state: TrainState) -> dict[str, Tree]:
    """These names are stored. So are the field names of the NamedTuples within."""
    learner = state.learner
    return {
        "weights": weights_of(state),
        "training": {
            "optimizer": learner.optimizer,
            "running_return": learner.running_return,
            "throttle": learner.throttle,
            "iteration": learner.iteration,
            "methods": learner.methods,
            "collector": state.collector,
            "key": state.key,
        },
    }


def check_loggers(config: RunSettings) -> None:
    """The journal opens only after the first iteration, which is late to miss a package.

    Importing one then would also count as training time.
    """
    importlib.import_module("jaxppo.run.tensorboard_logger")
    if config.wandb_project:
        wandb_logger.check(config.wandb_project)


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        counts: RunCounters,
        wandb_project: str | None,
        compact: bool,
        late: Metrics,
    ) -> None:
        """`late` holds metrics that belong to the last iteration before a resume."""
        self.folder, self.counts, self._compact = folder, counts, compact
        self._loggers: list[Logger] = []
        self._completions: CompletionLog | None = None
        self._unwritten: list[tuple[int, Metrics]] = []
        self._flushed = time.monotonic()
        processes.by_first(lambda: self._open_loggers(wandb_project, loggable(late)))

    def _open_loggers(self, wandb_project: str | None, late: Metrics) -> None:
        from jaxppo.run.tensorboard_logger import TensorBoard  # Slow, and only a run needs it.

        folder, counts = self.folder, self.counts
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._completions = CompletionLog(folder.completions, counts.iteration)
            self._completions.write(counts.steps, counts.iteration, take_lines(late))
            self._loggers.append(JsonLines(folder.metrics, counts.iteration, late))
            self._loggers.append(TensorBoard(folder.tensorboard, counts.steps))
            if wandb_project:
                self._loggers.append(wandb_logger.WeightsAndBiases(folder, wandb_project))
            for logger in self._loggers[1:] if late else ():
                logger.log(counts.steps, late)
            on_failure.pop_all()

    def count(self, rows: list[Metrics], steps: list[int], seconds: float) -> Metrics:
        """Counts some iterations, and returns the last one's row, which can grow until `write`.

        The counts then fit the run's state even if a logger fails.
        """
        self._unwritten += [self._count(*pair, seconds) for pair in zip(rows, steps, strict=True)]
        return self._unwritten[-1][1]

    def write(self) -> None:
        rows, self._unwritten = self._unwritten, []
        if self._completions:
            for total, row in rows:
                self._completions.write(total, row["iteration"], take_lines(row))
        for logger in self._loggers:
            for total, row in rows:
                logger.log(total, row)
        if time.monotonic() - self._flushed > 2:
            self._flush()

    def _count(self, metrics: Metrics, steps: int, seconds: float) -> tuple[int, Metrics]:
        counts = self.counts
        counts.iteration += 1
        counts.steps += steps
        counts.seconds += seconds
        row: Metrics = {"iteration": counts.iteration} | loggable(metrics)
        row |= {"time/seconds": counts.seconds, "time/steps_per_second": steps / seconds}
        if "episode/return" in row:
            new = row.get("episode/count") or 1
            counts.recent_episodes = min(counts.recent_episodes, RECENT_EPISODES) + new
            share = new / counts.recent_episodes
            counts.recent_return = _toward(counts.recent_return, row["episode/return"], share)
            if "episode/length" in row:
                counts.recent_length = _toward(counts.recent_length, row["episode/length"], share)
        return counts.steps, row

    def save_latest(self, state: TrainState, notes: dict[str, Any]) -> None:
        try:
            # The logs go first, so that they never end before the checkpoint.
            processes.by_first(self._sync)
        finally:
            self.folder.latest.save(
                self.counts.iteration, parts_of(state), vars(self.counts) | notes, self._compact
            )

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for logger in self._loggers:
                stack.callback(logger.close)

    def _sync(self) -> None:
        self._flush()
        logs = filter(Path.is_file, (self.folder.metrics, self.folder.completions))
        files.sync(*logs, self.folder.path)

    def _flush(self) -> None:
        self._flushed = time.monotonic()
        for logger in self._loggers:
            logger.flush()


def _toward(old: float | None, new: float, share: float) -> float:
    return new if old is None else old + (new - old) * share


def loggable(metrics: Metrics) -> Metrics:
    return {name: x for name, x in metrics.items() if isinstance(x, str) or math.isfinite(x)}
