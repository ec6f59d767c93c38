"""Statistics over the slots where a mask is true. The other slots may hold anything, even NaN."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxppo.types import Array, Tree

__all__ = ["Moments", "explained_variance", "mean", "normalize", "variance", "zero_out"]

_EPSILON = 1e-8


def zero_out(tree: Tree, mask: Array) -> Tree:
    """Puts zeros in the masked-out slots of each array, whose leading axes are the mask's.

    It selects and does not multiply, so NaN passes neither forwards nor backwards.
    """

    def select(x: Array) -> Array:
        chex.assert_equal_shape_prefix([x, mask], mask.ndim)
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, jnp.zeros_like(x))

    return jax.tree.map(select, tree)


def mean(x: Array, mask: Array) -> Array:
    """Returns `sum(x[mask]) / count`, or 0 if the mask is empty. `x` has the mask's shape."""
    chex.assert_equal_shape([x, mask])
    return jnp.sum(jnp.where(mask, x, 0)) / jnp.maximum(jnp.count_nonzero(mask), 1)


def variance(x: Array, mask: Array) -> Array:
    """Returns `sum((x[mask] - mean)^2) / (count - 1)`, or 0 for fewer than two values."""
    deviation = zero_out(x - mean(x, mask), mask)
    return jnp.sum(deviation**2) / jnp.maximum(jnp.count_nonzero(mask) - 1, 1)


def normalize(x: Array, mask: Array) -> Array:
    """Returns `(x - mean) / (std + 1e-8)`, and 0 in masked-out slots."""
    return zero_out(x - mean(x, mask), mask) / (jnp.sqrt(variance(x, mask)) + _EPSILON)


def explained_variance(prediction: Array, target: Array, mask: Array) -> Array:
    """Returns `1 - var(target - prediction) / var(target)`, or NaN if the target is constant."""
    spread = variance(target, mask)
    return jnp.where(spread > 0, 1 - variance(target - prediction, mask) / spread, jnp.nan)


class Moments(NamedTuple):
    """The running mean and variance of a stream of arrays."""

    mean: Array
    variance: Array
    samples: Array
    """How many; a float, which cannot overflow."""

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        """Returns the moments of no data, which standardise nothing."""
        return cls(
            jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32), jnp.zeros((), jnp.float32)
        )

    def update(self, x: Array, mask: Array) -> "Moments":
        """Merges in the samples `x[mask]`; `x` is `[*mask.shape, *shape]`.

        With the new samples' share `w` and `d = new mean - old mean`:

            mean += w d
            variance = (1 - w) old variance + w new variance + w (1 - w) d^2

        Samples that would make the moments non-finite are left out.
        """
        chex.assert_shape(x, mask.shape + self.mean.shape)
        x = x.astype(jnp.float32)
        sample_axes = range(mask.ndim)
        mask = mask & jnp.isfinite(x).all(range(mask.ndim, x.ndim))
        count = jnp.sum(mask, dtype=jnp.float32)
        new_mean = zero_out(x, mask).sum(sample_axes) / count
        new_variance = jnp.sum(zero_out(x - new_mean, mask) ** 2, sample_axes) / count
        share, shift = count / (self.samples + count), new_mean - self.mean
        merged = Moments(
            self.mean + share * shift,
            (1 - share) * (self.variance + share * shift**2) + share * new_variance,
            self.samples + count,
        )
        usable = jnp.isfinite(merged.variance).all()
        return jax.tree.map(lambda new, old: jnp.where(usable, new, old), merged, self)

    def standardize(self, x: Array) -> Array:
        """Returns `(x - mean) / sqrt(variance + 1e-8)`."""
        return (x - self.mean) * jax.lax.rsqrt(self.variance + _EPSILON)

    def magnitude(self) -> Array:
        """Returns the root mean square, or 1 while every sample has been 0."""
        square = self.variance + self.mean**2
        return jnp.sqrt(jnp.where(square > 0, square, 1.0))
