"""Watches the metrics for signs of trouble, and names the field to change."""

import math
import warnings

from jaxppo import _processes
from jaxppo._settings import Settings
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.run._diagnosis import first_cause
from jaxppo.types import Metrics

_LOW_THROTTLE = 0.1
_MAX_LOST_ITERATIONS = 5
# Far above rounding error, also in bfloat16.
_MAX_INITIAL_KL = 0.01

_ADVICE = {
    "clamp/log_std_upper": (
        f"log-std sits at its upper bound of {MAX_LOG_STD}, so actions are mostly noise. "
        "Lower entropy_coef."
    ),
    "clamp/log_std_lower": (
        f"log-std sits at its lower bound of {MIN_LOG_STD}, so the policy hardly explores. "
        "Raise entropy_coef or lower learning_rate."
    ),
    "update/throttle": (
        "the KL brake keeps biting, and has cut the policy's rate to under a tenth. Lower "
        "learning_rate or epochs, or raise target_kl."
    ),
    "policy/initial_kl": (
        "the policy scored its own actions differently before any learning. Look for randomness "
        "or batch statistics in network."
    ),
}


class TrainingWarning(UserWarning):
    """The run goes on, but probably not well. Each kind is given once in a run."""


class Diverged(RuntimeError):
    """The run can make no more progress."""


class Health:
    def __init__(self, config: Settings) -> None:
        self._config = config
        self._warned: set[str] = set()
        self._lost: list[str] = []
        self.verdict: str | None = None
        """Why the run cannot go on. Its weights are still good, and should be saved first."""

    def check(self, iteration: int, metrics: Metrics) -> None:
        if metrics.get("rollout/empty_action_masks"):
            raise ValueError(
                f"In iteration {iteration} the env gave an action mask that allows no action. "
                "Allow at least one, or end the episode."
            )
        self._check_finite(iteration, metrics)
        signs = {
            "clamp/log_std_upper": metrics.get("clamp/log_std_upper", 0) > 0.1,
            "clamp/log_std_lower": metrics.get("clamp/log_std_lower", 0) > 0.1,
            "update/throttle": metrics["update/throttle"] < _LOW_THROTTLE,
            "policy/initial_kl": metrics["policy/initial_kl"] > _MAX_INITIAL_KL,
        }
        for name, present in signs.items():
            if present:
                self._warn(name, f"At iteration {iteration}, {_ADVICE[name]}")

    def _check_finite(self, iteration: int, metrics: Metrics) -> None:
        if not math.isfinite(metrics["update/weight_norm"]):
            raise Diverged(
                f"In iteration {iteration} the weights stopped being finite, and were not saved. "
                "The gradients were finite, so look at optimizer and learning_rate."
            )
        cause = first_cause(iteration, metrics)
        if cause:
            self._warn(
                cause.partition(" was ")[0],
                f"{cause.capitalize()[0]}{cause[1:]}. Nothing is learned from such rollouts or "
                "gradient steps; the metrics under nonfinite/ count them.",
            )
        learned = metrics["update/gradient_steps"] > 0
        self._lost = [*self._lost, cause] if cause and not learned else []
        if len(self._lost) == _MAX_LOST_ITERATIONS:
            self.verdict = (
                f"The run stopped after {_MAX_LOST_ITERATIONS} iterations without a finite update. "
                f"First, {self._lost[0]}. The last good weights are saved."
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned and _processes.is_first():
            self._warned.add(kind)
            warnings.warn(message, TrainingWarning, 2)
