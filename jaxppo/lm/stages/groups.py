"""Advantages without a critic. Most compare a completion with others of the same prompt.

`extras["group"]` numbers the prompts of a rollout. Every token gets its completion's advantage.
A completion that has a score but is not trained on still counts in its group's mean.
"""

import jax
import jax.numpy as jnp

from jaxppo import losses, masked
from jaxppo.types import Array, Batch, Evaluation, Trajectory

_STD_FLOOR = 1e-4


def grpo_advantage(rows: Trajectory) -> tuple[Array, Array]:
    """GRPO's advantage function (Shao et al. 2024, arXiv:2402.03300).

    With `R` a completion's summed reward: `A = (R - group mean) / (group std + 1e-4)`.
    """
    returns, deviation, size = _deviations(rows)
    std = jnp.sqrt(_group_sum(deviation**2, rows) / jnp.maximum(size - 1, 1))
    return _per_token(deviation / (std + _STD_FLOOR), rows), _per_token(returns, rows)


def rloo_advantage(rows: Trajectory) -> tuple[Array, Array]:
    """REINFORCE leave-one-out (Ahmadian et al. 2024, arXiv:2402.14740).

    With `R` a completion's summed reward: `A = R - the mean R of the others in its group`.
    """
    returns, deviation, size = _deviations(rows)
    return _per_token(deviation * size / jnp.maximum(size - 1, 1), rows), _per_token(returns, rows)


def dr_grpo_advantage(rows: Trajectory) -> tuple[Array, Array]:
    """Dr. GRPO's advantage function (Liu et al. 2025, arXiv:2503.20783).

    With `R` a completion's summed reward: `A = R - group mean`.
    """
    returns, deviation, _ = _deviations(rows)
    return _per_token(deviation, rows), _per_token(returns, rows)


def reinforce_advantage(rows: Trajectory) -> tuple[Array, Array]:
    """The rewards from each token on. Normalised, it is REINFORCE++ (Hu 2025, arXiv:2501.03262)."""
    to_go = jax.lax.cumsum(masked.zero_out(jnp.asarray(rows.reward), rows.mask), 1, reverse=True)
    return masked.zero_out((to_go, to_go), rows.mask)


def reference_term(estimator: losses.KLEstimator) -> losses.Term:
    """GRPO's KL term. Its coefficient comes with the batch, because it may be adaptive."""
    penalty = losses.reference_term(1.0, estimator).function

    def reference(now: Evaluation, batch: Batch) -> Array:
        if "reference_log_prob" not in batch.extras:  # The coefficient is 0.
            return jnp.zeros_like(now.log_prob)
        return batch.extras["kl_coef"] * penalty(now, batch)

    return losses.Term(reference, per_step=True)


def _deviations(rows: Trajectory) -> tuple[Array, Array, Array]:
    returns, counts = masked.zero_out(rows.reward, rows.mask).sum(axis=1), rows.mask.any(axis=1)
    if _knows_rows(rows):
        returns = jnp.where(counts, returns, rows.context["return"])
        counts |= rows.context["scored"]
    size, group = _group_sum(counts.astype(returns.dtype), rows), _group(rows)
    # Measured from the group's best, equal returns give exactly 0 and not a rounding error.
    best = jax.ops.segment_max(jnp.where(counts, returns, -jnp.inf), group, len(group))[group]
    shortfall = jnp.where(counts, returns - best, 0)
    deviation = shortfall - _group_sum(shortfall, rows) / jnp.maximum(size, 1)
    return returns, jnp.where(counts, deviation, 0), size


def _knows_rows(rows: Trajectory) -> bool:
    """The learner blanks a row's `extras` where it is not trained on, but leaves its context."""
    return isinstance(rows.context, dict) and "scored" in rows.context


def _group(rows: Trajectory) -> Array:
    own = masked.zero_out(jnp.asarray(rows.extras["group"]), rows.mask).max(axis=1)
    return (
        jnp.where(rows.mask.any(axis=1), own, rows.context["group"]) if _knows_rows(rows) else own
    )


def _group_sum(x: Array, rows: Trajectory) -> Array:
    group = _group(rows)
    return jax.ops.segment_sum(x, group, len(group))[group]


def _per_token(x: Array, rows: Trajectory) -> Array:
    return jnp.where(rows.mask, x[:, None], 0.0)
