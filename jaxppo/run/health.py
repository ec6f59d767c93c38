"""Watches every run for numbers that are not finite, and runs its task's own checks."""

import math

import numpy as np

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._update.diagnostics import names_under
from jaxppo._utils.messages import Once
from jaxppo.task import Columns, Screened, Task
from jaxppo.types import Metrics

_MAX_LOST_ITERATIONS = 5
_PREFIX = "nonfinite/"
# Each can spoil those after it, so the first that is present is the cause.
_IN_ORDER = {
    "observation": "the env's {}",
    "reward": "the env's reward",
    "policy": "the log-probability that the network gave",
    "state/": "the method's {}, which therefore stays as it was,",
    "advantage": "an advantage or value target",
    "loss/": "the term {}",
    "gradient": "the gradient",
}


class Diverged(RuntimeError):
    """The run can make no more progress."""


class Health:
    def __init__(self, config: RunSettings, task: Task) -> None:
        self._once, self._lost = Once(), list[str]()
        self._checks = task.hooks.reporting.checks(task, config, self._warn)
        self._rate_field = "optimizer" if getattr(config, "optimizer", None) else "learning_rate"
        self.verdict: str | None = None
        """Why the run cannot go on. Its weights are still good, and should be saved first."""

    def check(self, iteration: int, metrics: Metrics) -> None:
        for check in self._checks:
            check(iteration, metrics)
        self._check_finite(iteration, metrics)

    def screen(self, iteration: int, metrics: Columns) -> np.ndarray:
        """Takes many runs' metrics, and picks out those to which `check` may have to object."""
        picked = ~np.isfinite(metrics["update/weight_norm"])
        for check in self._checks:
            picked |= check.screen(iteration, metrics) if isinstance(check, Screened) else True
        for name in names_under(_PREFIX, metrics):
            picked |= ~np.isnan(metrics[name])
        return picked

    def _check_finite(self, iteration: int, metrics: Metrics) -> None:
        if not math.isfinite(metrics.get("update/weight_norm", 0)):
            checked = f"{_PREFIX}gradient" in metrics
            raise Diverged(
                f"In iteration {iteration} the weights stopped being finite, and were not saved."
                + f" The gradients were finite, so look at {self._rate_field}." * checked
            )
        cause = first_cause(iteration, metrics)
        if cause:
            self._warn(
                cause.partition(" was ")[0],
                f"{cause.capitalize()[0]}{cause[1:]}. Nothing is learned from such rollouts or "
                "gradient steps; the metrics under nonfinite/ count them.",
            )
        learned = metrics.get("update/gradient_steps", 1) > 0
        self._lost = [*self._lost, cause] if cause and not learned else []
        if len(self._lost) == _MAX_LOST_ITERATIONS:
            self.verdict = (
                f"The run stopped after {_MAX_LOST_ITERATIONS} iterations without a finite update. "
                f"First, {self._lost[0]}. The last good weights are saved."
            )

    def _warn(self, kind: str, message: str) -> None:
        if processes.is_first():
            self._once.warn(kind, message)


def first_cause(iteration: int, metrics: Metrics) -> str | None:
    """Names the first quantity that was not finite in an iteration, and where, if any was."""
    found = {
        name.removeprefix(_PREFIX): metrics[name]
        for name in names_under(_PREFIX, metrics)
        if not math.isnan(metrics[name])
    }
    if not found:
        return None
    for start, wording in _IN_ORDER.items():
        for name in found:
            if name.startswith(start):
                place = f"in iteration {iteration}"
                if "first_env" in found:
                    env, time = int(found["first_env"]), int(found["first_time"])
                    place = f"in env {env}, at step {time + 1} of iteration {iteration}"
                return f"{wording.format(name)} was NaN or infinite {place}"
    return None
