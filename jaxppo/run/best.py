"""The best checkpoint, which only a better score of the same kind replaces."""

import math
from collections.abc import Callable
from typing import Any

from jaxppo._devices import processes
from jaxppo._store.checkpoints import Checkpoints
from jaxppo.run.journal import RunCounters
from jaxppo.task import Evaluator, Weights
from jaxppo.types import Metrics

TRAINED = "episode/return"


class Best:
    def __init__(self, checkpoints: Checkpoints, compact: bool, evaluator: Evaluator) -> None:
        self._checkpoints, self._compact, self._evaluator = checkpoints, compact, evaluator
        self._iteration, self._notes = processes.by_first(self._stored)

    def offer(
        self, weights: Weights, counts: RunCounters, metric: str, score: float | None
    ) -> None:
        """Keeps the weights if they rank higher. Any evaluation outranks a return in training."""
        if score is not None and math.isfinite(score):
            notes = {"metric": metric, "score": score, "steps": counts.steps}
            if self._rank(notes) > self._rank(self._notes):
                self._save(counts.iteration, weights, notes)

    def evaluate_if_new(self, like: Weights, evaluate: Callable[[Weights], Metrics]) -> None:
        """Lets weights that were chosen by their return in training compete with evaluated ones."""
        metric = self._evaluator.metric
        if self._notes.get("metric") == TRAINED:
            weights = self._checkpoints.at(self._iteration).restore("weights", like)
            if math.isfinite(score := evaluate(weights)[metric]):
                notes = self._notes | {"metric": metric, "score": score}
                self._save(self._iteration, weights, notes)

    def _save(self, iteration: int, weights: Weights, notes: dict[str, Any]) -> None:
        self._checkpoints.save(iteration, {"weights": weights}, notes, self._compact)
        self._iteration, self._notes = iteration, notes

    def _stored(self) -> tuple[int, dict[str, Any]]:
        """Returns the iteration and the notes of the best one that is whole."""
        saved = {number: self._checkpoints.at(number) for number in self._checkpoints.iterations()}
        whole = [(n, x.notes()) for n, x in reversed(saved.items()) if not x.damage(("training",))]
        return max(whole, key=lambda entry: self._rank(entry[1]), default=(0, {}))

    def _rank(self, notes: dict[str, Any]) -> tuple[bool, float]:
        score = notes.get("score", -math.inf)
        is_evaluated = notes.get("metric", TRAINED) != TRAINED
        return is_evaluated, -score if is_evaluated and self._evaluator.lower_is_better else score
