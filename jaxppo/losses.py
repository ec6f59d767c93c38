"""PPO's losses, one number for each step, and the terms that the learner makes of them.

Every loss is to be minimised. Its array arguments share one shape, which is also the result's:
nothing here masks or averages.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import chex
import jax.numpy as jnp

from jaxppo.types import Array, Batch, Coefficient, Evaluation, Scalar

__all__ = [
    "MAX_LOG_RATIO",
    "KLEstimator",
    "Term",
    "clipped_surrogate",
    "clipped_value_loss",
    "entropy_loss",
    "k1",
    "k2",
    "k3",
    "kl_penalty",
    "log_ratio",
    "ppo_terms",
    "reference_term",
    "value_loss",
]

MAX_LOG_RATIO = 20.0
"""exp(20) is 5e8, whose square still fits in float32."""

KLEstimator = Literal["k1", "k2", "k3"]


def log_ratio(log_prob: Array, old_log_prob: Array) -> Array:
    """Returns `log_prob - old_log_prob`, clamped to +-`MAX_LOG_RATIO`.

    The clamp has to come before any `exp`: after it, the gradient is `0 * inf`.
    """
    log_prob, old_log_prob = _same_shape(log_prob, old_log_prob)
    return _clip(log_prob - old_log_prob, -MAX_LOG_RATIO, MAX_LOG_RATIO)


def clipped_surrogate(
    log_prob: Array,
    old_log_prob: Array,
    advantage: Array,
    clip: Scalar = 0.2,
    dual_clip: Scalar | None = None,
    *,
    clip_high: Scalar | None = None,
) -> Array:
    """The PPO policy loss (Schulman et al. 2017, arXiv:1707.06347).

        r = exp(log_ratio(log_prob, old_log_prob))
        loss = -min(r * A, clip(r, 1 - clip, 1 + clip) * A)

    That has no bound for a bad action that has become much likelier. `dual_clip`, above 1, caps
    it at `-dual_clip * A` where `A < 0` (Ye et al. 2020, arXiv:1912.09729). `clip_high` moves the
    upper bound to `1 + clip_high` (Yu et al. 2025, arXiv:2503.14476).
    """
    log_prob, advantage = _same_shape(log_prob, advantage)
    ratio = jnp.exp(log_ratio(log_prob, old_log_prob))
    high = clip if clip_high is None else clip_high
    loss = -_minimum(ratio * advantage, _clip(ratio, 1 - clip, 1 + high) * advantage)
    if dual_clip is None:
        return loss
    return jnp.where(advantage < 0, _minimum(loss, -dual_clip * advantage), loss)


def value_loss(value: Array, target: Array) -> Array:
    """Returns `(value - target)^2`, with no factor of a half."""
    value, target = _same_shape(value, target)
    return (value - target) ** 2


def clipped_value_loss(value: Array, old_value: Array, target: Array, clip: Scalar = 0.2) -> Array:
    """Returns the larger `value_loss` of `value` and of `value` held within `old_value +- clip`."""
    value, old_value = _same_shape(value, old_value)
    held = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum(value_loss(value, target), value_loss(held, target))


def entropy_loss(entropy: Array) -> Array:
    """Returns `-entropy`, so that a positive weight is a bonus."""
    return -jnp.asarray(entropy)


def k1(log_p: Array, log_q: Array) -> Array:
    """Estimates KL(p || q) from samples of p as `log p - log q`: unbiased, noisy, of either sign.

    The three estimators are from Schulman's note "Approximating KL Divergence" (2020).
    """
    log_p, log_q = _same_shape(log_p, log_q)
    return log_p - log_q


def k2(log_p: Array, log_q: Array) -> Array:
    """Estimates KL(p || q) from samples of p as `(log p - log q)^2 / 2`: biased, never negative."""
    return k1(log_p, log_q) ** 2 / 2


def k3(log_p: Array, log_q: Array) -> Array:
    """Estimates KL(p || q) from samples of p as `q/p - 1 - log(q/p)`: unbiased, never negative."""
    difference = log_ratio(log_q, log_p)
    return jnp.expm1(difference) - difference


def kl_penalty(log_prob: Array, reference_log_prob: Array, estimator: KLEstimator = "k3") -> Array:
    """Estimates KL(policy || reference) from the policy's own samples.

    Take `k1` off a reward, but use `k2` or `k3` in a loss: the gradient of `k1` averages to 0.
    """
    estimators = {"k1": k1, "k2": k2, "k3": k3}
    if estimator not in estimators:
        raise ValueError(f"estimator is {estimator!r}; use 'k1', 'k2' or 'k3'.")
    return estimators[estimator](log_prob, reference_log_prob)


@dataclasses.dataclass(frozen=True)
class Term:
    """One part of the loss. The learner masks and averages `function`, then applies `weight`."""

    function: Callable[[Evaluation, Batch], Array]
    """Returns a loss for each step, `[rows, time]`, for each row, `[rows]`, or in all, `[]`."""
    weight: Coefficient = 1.0
    per_step: bool = dataclasses.field(default=False, metadata={"stored_as": None})
    """Declares that a step's loss reads only its own row of the evaluation and of the batch.

    It may then use no statistic of the minibatch, and no weights. If all terms say so, the learner
    is free to split a minibatch, which spares a language model a second forward pass.
    """


def ppo_terms(
    *,
    clip: Coefficient = 0.2,
    value_coef: Coefficient = 0.5,
    entropy_coef: Coefficient = 0.0,
    dual_clip: Coefficient | None = None,
    value_clip: Coefficient | None = None,
) -> dict[str, Term]:
    """Returns PPO's loss: the terms `policy`, `value` and `entropy`."""

    def policy(now: Evaluation, batch: Batch) -> Array:
        cap = None if dual_clip is None else _value(now, dual_clip)
        return clipped_surrogate(
            now.log_prob, batch.log_prob, batch.advantage, _value(now, clip), cap
        )

    def value(now: Evaluation, batch: Batch) -> Array:
        if value_clip is None:
            return value_loss(now.value, batch.value_target)
        reach = _value(now, value_clip)
        return clipped_value_loss(now.value, batch.value, batch.value_target, reach)

    def entropy(now: Evaluation, batch: Batch) -> Array:
        return entropy_loss(now.entropy)

    return {
        "policy": Term(policy, per_step=True),
        "value": Term(value, value_coef, per_step=True),
        "entropy": Term(entropy, entropy_coef, per_step=True),
    }


def reference_term(weight: Coefficient, estimator: KLEstimator = "k3") -> Term:
    """Returns a `kl_penalty` towards the policy that gave `batch.extras["reference_log_prob"]`."""

    def reference(now: Evaluation, batch: Batch) -> Array:
        if "reference_log_prob" not in batch.extras:
            raise KeyError(
                "reference_term needs batch.extras['reference_log_prob']. A language model's "
                "rollouts have it if the term is in the config's loss_terms, or kl_coef is not 0."
            )
        return kl_penalty(now.log_prob, batch.extras["reference_log_prob"], estimator)

    return Term(reference, weight, per_step=True)


def _value(now: Evaluation, coefficient: Coefficient) -> Scalar:
    # With plain numbers, any object that has the arrays can stand for an evaluation.
    return (
        now.value_of(coefficient)
        if isinstance(coefficient, str) or callable(coefficient)
        else coefficient
    )


def _minimum(x: Array, limit: Scalar) -> Array:
    # `jnp.minimum` and `jnp.clip` share a tie's gradient by divisions, which XLA does not fuse.
    return jnp.where(limit < x, limit, x)


def _clip(x: Array, low: Scalar, high: Scalar) -> Array:
    return jnp.where(x < low, low, _minimum(x, high))


def _same_shape(first: Array, second: Array) -> tuple[Array, Array]:
    # Broadcasting [n] against [n, 1] would give a wrong loss and no error.
    first, second = jnp.asarray(first), jnp.asarray(second)
    chex.assert_equal_shape([first, second])
    return first, second
