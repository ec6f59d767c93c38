"""Finds the few samples that would ruin a running mean and variance."""

import jax.numpy as jnp

from jaxppo.masked import Moments
from jaxppo.types import Array

_RARE = 0.01
_MOST_FOR_ONE_STEP = 1 / 16
_FAR_REWARD, _GAP = 1e4, 1e3


def remoteness(distance: Array, counted: Array, known_scale: Array) -> Array:
    """Returns each distance as a multiple of its feature's usual one, or 0 if not `counted`.

    The usual distance is the geometric mean, which no single sample moves much and which needs no
    sort, or `known_scale` if that is larger. In that mean, a distance of 0 counts as 1.

    Args:
        distance: `[rows, time, ...]`, from some centre.
        counted: of a shape that broadcasts to it.
        known_scale: `[...]`.
    """
    counted = counted & jnp.isfinite(distance)
    logs = jnp.log(jnp.where(counted & (distance > 0), distance, 1.0))
    usual = jnp.exp(logs.sum((0, 1)) / jnp.maximum(counted.sum((0, 1)), 1))
    return jnp.where(counted, distance / jnp.maximum(usual, known_scale), 0.0)


def if_rare(far: Array, share: float = _RARE) -> Array:
    """Clears the features in which so many samples are `far` that they are no accident.

    A few are `share` of all, or one step of every row. `far` is `[rows, time, ...]`.
    """
    rows, time = far.shape[:2]
    few = max(2, share * rows * time, min(rows, _MOST_FOR_ONE_STEP * rows * time))
    return far & (far.sum((0, 1)) <= few)


def clip_rewards(reward: Array, returns: Moments) -> tuple[Array, Array]:
    """Cuts a few rewards that dwarf all others, and the returns so far, to ten times those.

    One would otherwise set the scale for the rest of the run. Also returns the largest reward that
    was cut, or NaN.
    """
    size = jnp.where(jnp.isfinite(reward), jnp.abs(reward), 0.0)
    known = jnp.where(returns.samples > 0, jnp.sqrt(returns.variance + returns.mean**2), 0.0)
    far = if_rare(remoteness(size, size > 0, known) > _FAR_REWARD)
    rest = jnp.maximum(size.max(where=~far, initial=0.0), known)
    far &= size.min(where=far, initial=jnp.inf) > _GAP * rest
    largest = jnp.where(far.any(), reward.ravel()[size.argmax()], jnp.nan)
    return jnp.where(far, jnp.sign(reward) * 10 * rest, reward), largest


def widened(returns: Moments, cut: Array) -> Moments:
    """Makes the scale ten times as large after a cut: a reward that recurs is meant, and passes."""
    square = returns.variance + returns.mean**2
    return returns._replace(variance=returns.variance + jnp.where(jnp.isnan(cut), 0, 99 * square))
