"""Running observation normalisation that is robust to outliers and to constant features."""

import jax.numpy as jnp

from jaxppo._update import outliers
from jaxppo.masked import Moments
from jaxppo.types import Array

MAX_STANDARD_DEVIATIONS = 10.0
_OUTLIER = 100.0
# A feature that is often far out, such as a force at contact, can still have outliers beyond that.
_TIERS = 1.0, 1e3, 1e6
_EXTREME, _MAX_EXTREME_SHARE = 1e6, 0.25  # As from a sensor that is stuck for an episode.
_SMALLEST_SCALE = 1e-4
# The variance that marks a feature which has never moved. To `Moments` it is 0, and statistics
# that were stored without such marks standardise as they always did.
_CONSTANT = -1e-30


def normalize(moments: Moments, x: Array, clip: float = MAX_STANDARD_DEVIATIONS) -> Array:
    return jnp.clip(_with_scales(moments).standardize(x), -clip, clip)


def remoteness(moments: Moments, x: Array, mask: Array) -> Array:
    """Returns how many times as far from its mean as usual each number of `x` lies."""
    known = jnp.where(moments.samples > 0, jnp.sqrt(_with_scales(moments).variance), 0.0)
    distance = jnp.abs(x.astype(jnp.float32) - moments.mean)
    scale = jnp.maximum(known, _SMALLEST_SCALE)
    return outliers.remoteness(distance, _broadcastable(mask, x), scale)


def update(moments: Moments, x: Array, mask: Array) -> Moments:
    """Merges in `x[mask]`, without rare samples that alone would double a standard deviation.

    The network sees those clipped, whether or not they count.
    """
    x, features = x.astype(jnp.float32), range(2, x.ndim)
    limit = jnp.maximum(_OUTLIER, 2 * jnp.sqrt(moments.samples + mask.size))
    far = remoteness(moments, x, mask)
    outlying = outliers.if_rare(far[..., None] > limit * jnp.array(_TIERS)).any(-1)
    outlying |= outliers.if_rare(far > _EXTREME, _MAX_EXTREME_SHARE)
    mask = mask & (jnp.isfinite(x) & ~outlying).all(features)
    merged = moments.update(x, mask)

    low = x.min((0, 1), where=_broadcastable(mask, x), initial=jnp.inf)
    high = x.max((0, 1), where=_broadcastable(mask, x), initial=-jnp.inf)
    is_first = moments.samples == 0
    value = jnp.where(is_first, high, moments.mean)
    rounding = jnp.minimum(5e-7 * jnp.abs(value), 1e-3)
    unmoved = (low >= value - rounding) & (high <= value + rounding)
    constant = jnp.where(is_first, mask.any(), moments.variance < 0) & unmoved
    return merged._replace(
        mean=jnp.where(constant, value, merged.mean),
        variance=jnp.where(constant, _CONSTANT, jnp.abs(merged.variance)),
    )


def _with_scales(moments: Moments) -> Moments:
    """Scales each constant feature by its own size, so that a slight change in it stays slight."""
    scale = jnp.clip(jnp.abs(moments.mean), 1.0, 1e19)
    return moments._replace(variance=jnp.where(moments.variance < 0, scale**2, moments.variance))


def _broadcastable(mask: Array, x: Array) -> Array:
    return jnp.expand_dims(mask, range(2, x.ndim))
