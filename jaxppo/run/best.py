"""The best checkpoint, which only a better score of the same kind replaces."""

import math
from collections.abc import Callable
from typing import Any

from jaxppo._devices import processes
from jaxppo._store.checkpoints import Checkpoints
from jaxppo.run.journal import RunCounters
from jaxppo.task import Weights

TRAINED = "episode/return"


class Best:
    def __init__(self, checkpoints: Checkpoints, compact: bool) -> None:
        self._checkpoints, self._compact = checkpoints, compact
        self._iteration, self._notes = processes.by_first(self._stored)

    def offer(
        self, weights: Weights, counts: RunCounters, metric: str, score: float | None
    ) -> None:
        """Keeps the weights if they rank higher. Any evaluation outranks a return in training."""
        if score is not None and math.isfinite(score):
            notes = {"metric": metric, "score": score, "steps": counts.steps}
            if _rank(notes) > _rank(self._notes):
                self._save(counts.iteration, weights, notes)

    def evaluate_if_new(
        self, like: Weights, metric: str, evaluate: Callable[[Weights], float]
    ) -> None:
        """Lets weights that were chosen by their return in training compete with evaluated ones."""
        if self._notes.get("metric") == TRAINED:
            weights = self._checkpoints.at(self._iteration).restore("weights", like)
            if math.isfinite(score := evaluate(weights)):
                notes = self._notes | {"metric": metric, "score": score}
                self._save(self._iteration, weights, notes)

    def _save(self, iteration: int, weights: Weights, notes: dict[str, Any]) -> None:
        self._checkpoints.save(iteration, {"weights": weights}, notes, self._compact)
        self._iteration, self._notes = iteration, notes

    def _stored(self) -> tuple[int, dict[str, Any]]:
        """Returns the iteration and the notes of the best one that is whole."""
        saved = {number: self._checkpoints.at(number) for number in self._checkpoints.iterations()}
        whole = [(n, x.notes()) for n, x in reversed(saved.items()) if not x.damage(("training",))]
        return max(whole, key=lambda entry: _rank(entry[1]), default=(0, {}))


def _rank(notes: dict[str, Any]) -> tuple[bool, float]:
    metric, score = notes.get("metric", TRAINED), notes.get("score", -math.inf)
    return metric != TRAINED, -score if metric == "eval/loss" else score
