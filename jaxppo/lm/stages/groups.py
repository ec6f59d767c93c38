"""Advantages without a critic: a completion is compared with others of the same prompt.

`extras["group"]` numbers the prompts of a rollout. Every token gets its completion's advantage.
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


def reference_term(estimator: losses.KLEstimator) -> losses.Term:
    """GRPO's KL term. Its coefficient comes with the batch, because it may be adaptive."""
    penalty = losses.reference_term(1.0, estimator).function

    def reference(now: Evaluation, batch: Batch) -> Array:
        if "reference_log_prob" not in batch.extras:  # The coefficient is 0.
            return jnp.zeros_like(now.log_prob)
        return batch.extras["kl_coef"] * penalty(now, batch)

    return losses.Term(reference)


def _deviations(rows: Trajectory) -> tuple[Array, Array, Array]:
    returns = masked.zero_out(rows.reward, rows.mask).sum(axis=1)
    size = _group_sum(jnp.ones_like(returns), rows)
    # Measured from the group's best, equal returns give exactly 0 and not a rounding error.
    group = rows.extras["group"][:, 0]
    shortfall = returns - jax.ops.segment_max(returns, group, len(group))[group]
    return returns, shortfall - _group_sum(shortfall, rows) / size, size


def _group_sum(x: Array, rows: Trajectory) -> Array:
    group = rows.extras["group"][:, 0]
    return jax.ops.segment_sum(x, group, len(group))[group]


def _per_token(x: Array, rows: Trajectory) -> Array:
    return jnp.where(rows.mask, x[:, None], 0.0)
