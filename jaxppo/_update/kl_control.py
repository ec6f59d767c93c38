"""Two rules by which the KL from the rollout's policy steers the learning rate."""

import jax.numpy as jnp

from jaxppo.types import Array, Scalar

_BACK_OFF, _RECOVERY, _LEAST_SCALE, _CALM = 0.5, 1.05, 1 / 64, 0.1
_KL_BAND, _RATE_CHANGE, _LEAST_RATE, _MOST_RATE = 2.0, 1.5, 1e-5, 1e-2


def next_lr_scale(scale: Array, stopped_early: Array, kl: Array, target_kl: Scalar) -> Array:
    """Halves the scale of the policy's rate after an iteration that KL early stopping ended.

    It grows again only while the KL is a small share of the target. Otherwise the run would
    settle just below the target.
    """
    recovery = jnp.where(kl < _CALM * target_kl, _RECOVERY, 1.0)
    return jnp.clip(scale * jnp.where(stopped_early, _BACK_OFF, recovery), _LEAST_SCALE, 1)


def adaptive_rate(rate: Scalar, kl: Array, desired_kl: Scalar) -> Array:
    """Returns the next rate under rsl_rl's adaptive schedule.

    A rate that starts beyond a bound does not move the wrong way to reach it.
    """
    lower = jnp.maximum(rate / _RATE_CHANGE, jnp.minimum(rate, _LEAST_RATE))
    higher = jnp.minimum(rate * _RATE_CHANGE, jnp.maximum(rate, _MOST_RATE))
    return jnp.where(
        kl > desired_kl * _KL_BAND, lower, jnp.where(kl < desired_kl / _KL_BAND, higher, rate)
    )
