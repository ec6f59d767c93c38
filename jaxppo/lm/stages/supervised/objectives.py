"""What each stage makes of an evaluation: a loss and some metrics, for each token or pair."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxppo.lm.stages.preference_losses import Likelihoods
from jaxppo.types import Array, Evaluation, Metrics, Trajectory


class Objective(Protocol):
    def counted(self, mask: Array) -> Array:
        """Returns the tokens or the pairs that a mask of tokens covers."""

    def each(self, now: Evaluation, rows: Trajectory, coefficients: Mapping[str, Array]) -> Metrics:
        """Returns arrays shaped like `counted`, among them `loss`."""


def sums(
    objective: Objective,
    now: Evaluation,
    rows: Trajectory,
    mask: Array,
    coefficients: Mapping[str, Array],
) -> Metrics:
    """Sums the loss and the metrics over what `mask` covers, which may be one micro-batch."""
    counted = objective.counted(mask)
    each = objective.each(now, rows, coefficients)
    return {name: jnp.where(counted, x, 0.0).sum() for name, x in each.items()}


@dataclasses.dataclass(frozen=True)
class NextToken:
    def counted(self, mask: Array) -> Array:
        return mask

    def each(self, now: Evaluation, rows: Trajectory, coefficients: Mapping[str, Array]) -> Metrics:
        return {"loss": -now.log_prob, "entropy": now.entropy}


@dataclasses.dataclass(frozen=True)
class _OnPairs:
    """An objective on preference pairs, whose rows alternate between chosen and rejected."""

    loss: Callable[..., Array]

    def counted(self, mask: Array) -> Array:
        return mask[::2].any(axis=1)

    def _measured(self, sides: Any, scores: Array, third: Array, **more: Array) -> Metrics:
        """Calls the loss on one pair at a time, so it cannot depend on how a batch is split."""
        chosen, rejected = (jax.tree.map(lambda x, i=i: x[i::2], sides) for i in range(2))
        third = jnp.broadcast_to(third, scores[::2].shape)
        losses = jax.vmap(self.loss)(chosen, rejected, third, **more)
        if getattr(losses, "shape", None) != scores[::2].shape:
            found = losses.shape[1:] if hasattr(losses, "shape") else type(losses).__name__
            raise ValueError(f"loss must return one number for a pair, but returned {found}.")
        margin = scores[::2] - scores[1::2]
        measures = {"chosen": scores[::2], "rejected": scores[1::2], "margin": margin}
        return {"loss": losses, "accuracy": margin > 0, **measures}


class RankedScores(_OnPairs):
    def each(self, now: Evaluation, rows: Trajectory, coefficients: Mapping[str, Array]) -> Metrics:
        scores = now.value.sum(axis=1)
        return self._measured(scores, scores, coefficients["margin"] + rows.context["margin"][::2])


@dataclasses.dataclass(frozen=True)
class RankedLikelihoods(_OnPairs):
    with_margins: bool = False
    """Whether the loss also gets each row's `margin`."""

    def for_margins(self) -> "RankedLikelihoods":
        try:
            inspect.signature(self.loss).bind(0, 0, 0, margin=0)
        except TypeError:
            raise ValueError(
                "The rows have a 'margin', but loss takes none. Give it a parameter of that name, "
                'or set columns={"margin": None}.'
            ) from None
        return dataclasses.replace(self, with_margins=True)

    def each(self, now: Evaluation, rows: Trajectory, coefficients: Mapping[str, Array]) -> Metrics:
        lengths = jnp.maximum(rows.mask.sum(axis=1), 1).astype(jnp.float32)
        reference = rows.extras["reference_log_prob"].sum(axis=1)
        sides = Likelihoods(now.log_prob.sum(axis=1), reference, lengths)
        beta = coefficients["beta"]
        more = {"margin": rows.context["margin"][::2]} if self.with_margins else {}
        return self._measured(sides, beta * sides.log_ratio, beta, **more)
