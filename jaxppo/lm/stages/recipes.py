"""Variants of the policy's loss for completions: its clip range, its ratio and its average."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxppo import losses, masked
from jaxppo.types import Array, Batch, Coefficient, Evaluation

Ratio = Literal["token", "sequence"]
Average = Literal["token", "completion", "constant"]


@dataclasses.dataclass(frozen=True)
class Surrogate:
    ratio: Ratio
    clip: Coefficient
    clip_high: Coefficient
    dual_clip: Coefficient | None

    def __call__(self, now: Evaluation, batch: Batch) -> Array:
        return losses.clipped_surrogate(
            *(self._log_prob(now, batch), batch.log_prob, batch.advantage),
            clip=now.value_of(self.clip),
            dual_clip=None if self.dual_clip is None else now.value_of(self.dual_clip),
            clip_high=now.value_of(self.clip_high),
        )

    def is_clipped(self, now: Evaluation, batch: Batch) -> Array:
        change = jnp.expm1(losses.log_ratio(self._log_prob(now, batch), batch.log_prob))
        return (change < -now.value_of(self.clip)) | (change > now.value_of(self.clip_high))

    def _log_prob(self, now: Evaluation, batch: Batch) -> Array:
        """With GSPO (Zheng et al. 2025, arXiv:2507.18071), a completion's tokens share one ratio.

        That is the geometric mean of theirs. Each token keeps its own gradient, as in the paper's
        GSPO-token, which is the same for equal advantages, and right for unequal ones.
        """
        if self.ratio == "token":
            return now.log_prob
        fixed = jax.lax.stop_gradient(now.log_prob)
        mean = _row_sums(fixed - batch.log_prob, batch) / _lengths(batch)
        return batch.log_prob + mean[:, None] + (now.log_prob - fixed)


def averaged(term: losses.Term, average: Average) -> losses.Term:
    """The learner averages a term over tokens, or one that is `[rows]` over completions."""

    def by_row(now: Evaluation, batch: Batch) -> Array:
        divisor = _lengths(batch) if average == "completion" else batch.mask.shape[1]
        # The learner counts only rows that hold a step. Those left out must count too, as 0.
        return (
            _row_sums(term.function(now, batch), batch) / divisor * batch.context["trained"].mean()
        )

    return term if average == "token" else dataclasses.replace(term, function=by_row)


def _row_sums(x: Array, batch: Batch) -> Array:
    return masked.zero_out(x, batch.mask).sum(axis=1)


def _lengths(batch: Batch) -> Array:
    return jnp.maximum(batch.mask.sum(axis=1), 1)
