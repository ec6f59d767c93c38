"""Signs of trouble in a run on an env."""

import math
from typing import Any

import numpy as np

from jaxppo._config.ppo_health import Sign, either, ppo_check, rate_field, watch
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD
from jaxppo.task import Check, Columns, Screened, Task, Warn, optionals
from jaxppo.types import Metrics

_NEAR_BOUND = 0.5
_EMPTY_MASKS = "rollout/empty_action_masks"
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 3, 30
_ACTED_OTHERWISE = Sign(
    lambda kl: kl > 0.01,  # Far above what two devices' rounding gives.
    "the policy acted otherwise than the learner scores it. Look for randomness or batch "
    "statistics in network.",
)


def checks(task: Task, config: Any, warn: Warn) -> list[Check]:
    flat = FlatEnvRewards(task.iterations, bool(config.init_from or config.imitation))

    def check_rewards(iteration: int, metrics: Metrics) -> None:
        # A method may bring a reward of its own, as those for exploration do.
        if not optionals(task.learner).methods and (cause := flat.cause(iteration, metrics)):
            warn(
                "flat rewards",
                f"Up to iteration {iteration}, {cause}, whatever the actions, so there is nothing "
                "to learn from yet. Check that the env's reward depends on the action. If it is "
                "sparse, shape it, or start from demonstrations.",
            )

    def check_first_lag(iteration: int, metrics: Metrics) -> None:
        if iteration == 1:  # The only rollout that the current weights have played.
            watch({"policy/lag_kl": _ACTED_OTHERWISE}, warn)(iteration, metrics)

    signs = {
        "clamp/log_std_upper": Sign(
            lambda share: share > 0.1,
            f"log-std sits at its upper bound of {MAX_LOG_STD}, so actions are mostly noise. "
            + _for_wide_policy(config),
        ),
        "clamp/log_std_lower": Sign(
            lambda share: share > 0.1,
            f"log-std sits at its lower bound of {MIN_LOG_STD}, so the policy hardly explores. "
            + _for_narrow_policy(config),
        ),
        "policy/rollout_kl": _ACTED_OTHERWISE,
    }
    for_initial_kl = "Look for randomness or batch statistics in network."
    if optionals(task.learner).methods or task.hooks.replaced:
        for_initial_kl += " A method or a collector must not change observations or actions either."
    ppo = ppo_check(config, task.iterations, warn, for_initial_kl)
    masks = Screened(_check_masks, lambda _, metrics: metrics.get(_EMPTY_MASKS, 0) != 0)
    lag = [check_first_lag] if config.async_rollouts else []
    return [masks, watch(signs, warn), *lag, ppo, Screened(check_rewards, flat.screen)]


class FlatEnvRewards:
    """Watches the start of a new run on an env.

    A reward that is always 1 still teaches if episodes differ in length, and a return that is
    always 1 does too, by its discount.
    """

    def __init__(self, iterations: int, pretrained: bool) -> None:
        patience = min(max(iterations // 10, _FEWEST_ITERATIONS), _MOST_ITERATIONS)
        self._due, self._pretrained = min(patience, iterations), pretrained
        self._last = min(_MOST_ITERATIONS, iterations)
        self._seen: list[Metrics] = []
        self._screened: list[Columns] = []

    def screen(self, iteration: int, metrics: Columns) -> Any:
        """Takes many runs' metrics, and is true wherever `cause` may find one."""
        if iteration > self._last or "rollout/reward_std" not in metrics:
            return False
        self._screened.append(metrics)

        def column(name: str) -> np.ndarray:
            absent = np.zeros_like(metrics["rollout/reward_std"])
            return np.array([row.get(name, absent) for row in self._screened])

        def alike(name: str) -> np.ndarray:
            values = column(name)
            low, high = (
                values.min(0, where=ended, initial=np.inf),
                values.max(0, where=ended, initial=-np.inf),
            )
            return (ended.sum(0) > 1) & np.isclose(low, high, 1e-5, 0)

        ended = column("episode/count") != 0
        steady = (column("rollout/reward_std") == 0).all(0)
        silent = (metrics["rollout/reward_mean"] == 0) | ~ended.any(0)
        flat = (steady & silent) | (alike("episode/length") & (steady | alike("episode/return")))
        return flat & (
            iteration >= np.where(ended.sum(0) >= _FEWEST_ITERATIONS, self._due, self._last)
        )

    def cause(self, iteration: int, metrics: Metrics) -> str | None:
        # A resumed run, which may have solved its task, is not judged.
        if iteration != len(self._seen) + 1 or iteration > self._last:
            return None
        if "rollout/reward_std" not in metrics:
            return None
        self._seen.append(dict(metrics))
        ended = [row for row in self._seen if row.get("episode/count")]
        # Long episodes must have the time to end, and to differ.
        if iteration < (self._due if len(ended) >= _FEWEST_ITERATIONS else self._last):
            return None
        mean = self._seen[0]["rollout/reward_mean"]
        steady = _equal(self._seen, "rollout/reward_mean") and all(
            row["rollout/reward_std"] == 0 for row in self._seen
        )
        # One iteration's means cannot show that its episodes were alike.
        alike = len(ended) > 1 and _equal(ended, "episode/length")
        if steady and (mean == 0 or not ended or (alike and not self._pretrained)):
            return f"every reward has been {mean:g}"
        alike &= len(ended) >= _FEWEST_ITERATIONS and not self._pretrained
        if alike and _equal(ended, "episode/return"):
            return f"every episode has returned {ended[0]['episode/return']:g}"
        return None


def _check_masks(iteration: int, metrics: Metrics) -> None:
    if metrics.get(_EMPTY_MASKS):
        raise ValueError(
            f"In iteration {iteration} the env gave an action mask that allows no action. "
            "Allow at least one, or end the episode."
        )


def _for_wide_policy(config: Any) -> str:
    ways = []
    if np.max(config.initial_log_std) > MAX_LOG_STD - _NEAR_BOUND:
        ways.append("lower initial_log_std")
    if config.coefficients.get("entropy_coef") or config.coefficients.get(
        "loss_terms.entropy.weight"
    ):
        ways.append(f"lower {_bonus_field(config)}")
    if not ways:
        ways = [f"lower {rate_field(config)}", "check that the reward depends on the action"]
        # Clipped noise costs nothing where the best actions lie on the bounds.
        ways += ["set squash_actions=True"] * (not config.squash_actions)
    return either(ways)


def _for_narrow_policy(config: Any) -> str:
    if np.min(config.initial_log_std) < MIN_LOG_STD + _NEAR_BOUND:
        return "Raise initial_log_std."
    return either([f"raise {_bonus_field(config)}", f"lower {rate_field(config)}"])


def _bonus_field(config: Any) -> str:
    return "the entropy bonus in loss_terms" if "entropy" in config.loss_terms else "entropy_coef"


def _equal(rows: list[Metrics], name: str) -> bool:
    return all(math.isclose(row[name], rows[0][name], rel_tol=1e-6) for row in rows)
