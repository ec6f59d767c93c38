"""Keeps a run's counts, and writes its logs and checkpoints in step with each other."""

import contextlib
import dataclasses
import functools
import math
import time
from typing import Any

from jaxppo import _processes
from jaxppo._settings import Settings
from jaxppo._task import TrainState
from jaxppo.run import _wandb
from jaxppo.run._folder import RunFolder
from jaxppo.run._logs import JsonLines, Logger
from jaxppo.types import Metrics, Tree

# The recent return is an average over about this many episodes.
_RECENT_EPISODES = 30


@dataclasses.dataclass
class Counts:
    """Stored with each checkpoint. These are Python numbers, so they cannot overflow."""

    iteration: int = 0
    steps: int = 0
    seconds: float = 0.0
    recent_return: float | None = None
    recent_episodes: float = 0.0


def restore(folder: RunFolder, like: TrainState) -> tuple[TrainState, Counts]:
    checkpoints = folder.latest
    iteration = _processes.by_first(lambda: folder.newest(whole=True)[1])
    parts = {n: checkpoints.restore(iteration, n, tree) for n, tree in _parts(like).items()}
    training = parts["training"]
    collector, key = training.pop("collector"), training.pop("key")
    learner = like.learner.replace(**parts["weights"]._asdict(), **training)
    return TrainState(learner, collector, key), Counts(**checkpoints.notes(iteration))


def _parts(state: TrainState) -> dict[str, Tree]:
    learner = state.learner
    return {
        "weights": state.weights,
        "training": {
            "optimizer": learner.optimizer,
            "running_return": learner.running_return,
            "throttle": learner.throttle,
            "iteration": learner.iteration,
            "collector": state.collector,
            "key": state.key,
        },
    }


def check_loggers(config: Settings) -> None:
    """The journal opens only after the first iteration, which is late to miss a package."""
    if config.wandb_project:
        _wandb.check(config.wandb_project)


class Journal:
    def __init__(self, folder: RunFolder, counts: Counts, config: Settings, compact: bool) -> None:
        self.folder, self.counts, self._compact = folder, counts, compact
        self._best: dict[str, Any] = {}
        for saved in folder.best.iterations():
            if not _processes.by_first(functools.partial(folder.best.damage, saved)):
                self._best = folder.best.notes(saved)
        self._loggers: list[Logger] = []
        self._flushed = time.monotonic()
        if _processes.is_first():
            self._open_loggers(config)

    def _open_loggers(self, config: Settings) -> None:
        from jaxppo.run._tensorboard import TensorBoard  # Slow, and not needed before now.

        folder, counts = self.folder, self.counts
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._loggers.append(JsonLines(folder.metrics, counts.iteration))
            self._loggers.append(TensorBoard(folder.tensorboard, counts.steps))
            if config.wandb_project:
                self._loggers.append(_wandb.WeightsAndBiases(folder, config.wandb_project))
            on_failure.pop_all()

    def record(self, metrics: Metrics, steps: int, seconds: float) -> Metrics:
        """Logs one iteration, and returns what was logged."""
        counts = self.counts
        counts.iteration += 1
        counts.steps += steps
        counts.seconds += seconds
        row = {"iteration": counts.iteration}
        row |= {name: x for name, x in metrics.items() if isinstance(x, str) or math.isfinite(x)}
        row |= {"time/seconds": counts.seconds, "time/steps_per_second": steps / seconds}  # type: ignore[dict-item]
        if "episode/return" in row:
            new = row["episode/count"]
            counts.recent_episodes = min(counts.recent_episodes, _RECENT_EPISODES) + new
            old = counts.recent_return or 0.0
            counts.recent_return = (
                old + (row["episode/return"] - old) * new / counts.recent_episodes
            )
        for logger in self._loggers:
            logger.log(counts.steps, row)
        if time.monotonic() - self._flushed > 2:
            self._flush()
        return row

    def save_latest(self, state: TrainState) -> None:
        # The logs go first, so that they never end before the checkpoint.
        _processes.by_first(self._flush)
        self.folder.latest.save(
            self.counts.iteration, _parts(state), vars(self.counts), self._compact
        )

    def offer_best(self, state: TrainState, metric: str, score: float | None) -> None:
        """Keeps the weights if they have the highest score yet."""
        if score is None or (self._best.get("metric") == metric and score <= self._best["score"]):
            return
        self._best = {"metric": metric, "score": score, "steps": self.counts.steps}
        parts = {"weights": state.weights}
        self.folder.best.save(self.counts.iteration, parts, self._best, self._compact)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for logger in self._loggers:
                stack.callback(logger.close)

    def _flush(self) -> None:
        self._flushed = time.monotonic()
        for logger in self._loggers:
            logger.flush()
