"""Watches the metrics for signs of trouble, and names the field to change."""

import math

from jaxppo import _processes
from jaxppo._settings import Settings
from jaxppo._task import Task
from jaxppo._warn import Once
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.run import _advice, _rates
from jaxppo.run._diagnosis import first_cause
from jaxppo.run._flat_rewards import FlatEnvRewards, Streak
from jaxppo.types import Metrics

_LOW_THROTTLE = 0.1
_MAX_LOST_ITERATIONS = 5
# Far above rounding error, also in bfloat16.
_MAX_INITIAL_KL = 0.01

_SIGNS = {
    "clamp/log_std_upper": (
        lambda share: share > 0.1,
        f"log-std sits at its upper bound of {MAX_LOG_STD}, so actions are mostly noise.",
        _advice.for_wide_policy,
    ),
    "clamp/log_std_lower": (
        lambda share: share > 0.1,
        f"log-std sits at its lower bound of {MIN_LOG_STD}, so the policy hardly explores.",
        _advice.for_narrow_policy,
    ),
    "update/throttle": (
        lambda throttle: throttle < _LOW_THROTTLE,
        "the KL brake keeps biting, and has cut the policy's rate to under a tenth.",
        _advice.for_brake,
    ),
    "policy/initial_kl": (
        lambda kl: kl > _MAX_INITIAL_KL,
        "the policy scored its own actions differently before any learning.",
        _advice.for_initial_kl,
    ),
}


class Diverged(RuntimeError):
    """The run can make no more progress."""


class Health:
    def __init__(self, config: Settings, task: Task) -> None:
        self._config, self._inspect, self._once = config, task.inspect, Once()
        pretrained = bool(config.init_from or task.pretrain)
        self._flat, self._equal = (
            FlatEnvRewards(task.iterations, pretrained),
            Streak(task.iterations),
        )
        self._lost: list[str] = []
        self.verdict: str | None = None
        """Why the run cannot go on. Its weights are still good, and should be saved first."""
        for doubt in _rates.doubts(config, task.iterations):
            self._warn(doubt, doubt)

    def check(self, iteration: int, metrics: Metrics) -> None:
        self._inspect(metrics)
        if metrics.get("rollout/empty_action_masks"):
            raise ValueError(
                f"In iteration {iteration} the env gave an action mask that allows no action. "
                "Allow at least one, or end the episode."
            )
        self._check_finite(iteration, metrics)
        for name, (is_present, sign, advise) in _SIGNS.items():
            if name in metrics and is_present(metrics[name]):
                self._warn(name, f"At iteration {iteration}, {sign} {advise(self._config)}")
        self._check_rewards(iteration, metrics)

    def _check_rewards(self, iteration: int, metrics: Metrics) -> None:
        if cause := self._flat.cause(iteration, metrics):
            self._warn(
                "flat rewards",
                f"Up to iteration {iteration}, {cause}, whatever the actions, so there is nothing "
                "to learn from yet. Check that the env's reward depends on the action. If it is "
                "sparse, shape it, or start from demonstrations.",
            )
        equal_groups = metrics.get("rollout/equal_groups") == 1
        if self._equal.reached(equal_groups or metrics.get("rollout/score_std") == 0):
            same = "each group's completions" if equal_groups else "all completions"
            self._warn(
                "equal scores",
                f"For {self._equal.needed} iterations, up to iteration {iteration}, {same} have "
                f"had equal scores, which teach nothing. {_advice.FOR_EQUAL_SCORES}",
            )
        if math.isfinite(reward := metrics.get("clamp/reward", math.nan)):
            self._warn(
                "clamp/reward",
                f"At iteration {iteration}, the env gave a reward of {reward:.7g}, thousands of "
                "times any other. The learner cut it down, or it would have flattened all others "
                "for the rest of the run. If such rewards recur, they will count in full, and "
                "drown the rest: bring the rewards nearer in size.",
            )

    def _check_finite(self, iteration: int, metrics: Metrics) -> None:
        if not math.isfinite(metrics["update/weight_norm"]):
            raise Diverged(
                f"In iteration {iteration} the weights stopped being finite, and were not saved. "
                "The gradients were finite, so look at "
                f"{'optimizer' if self._config.optimizer else 'learning_rate'}."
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
        if _processes.is_first():
            self._once.warn(kind, message)
