"""Notices rewards that tell no action from another."""

import math

from jaxppo.types import Metrics

_FEWEST_ITERATIONS, _MOST_ITERATIONS = 3, 30
_EQUAL_ROLLOUTS = 5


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

    def cause(self, iteration: int, metrics: Metrics) -> str | None:
        # A resumed run, which may have solved its task, is not judged.
        if iteration != len(self._seen) + 1 or iteration > self._last:
            return None
        if "rollout/reward_std" not in metrics:
            return None
        self._seen.append(dict(metrics))
        ended = [row for row in self._seen if row["episode/count"]]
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


class Streak:
    """Counts the iterations in a row for which something held."""

    def __init__(self, iterations: int) -> None:
        self.needed, self._count = min(_EQUAL_ROLLOUTS, iterations), 0

    def reached(self, holds: bool) -> bool:
        self._count = self._count + 1 if holds else 0
        return self._count >= self.needed


def _equal(rows: list[Metrics], name: str) -> bool:
    return all(math.isclose(row[name], rows[0][name], rel_tol=1e-6) for row in rows)
