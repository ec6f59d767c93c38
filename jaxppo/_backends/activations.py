"""Activations that a GPU can fuse into the product before them.

XLA fuses the bias and the activation only if nothing else reads the sum, so the gradient must not.
It fuses no other array of the batch's size, so the activation's gradient is a pass of its own.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo._backends.dense import rounded, stored, widened, with_precision_of
from jaxppo.types import Array

# The tangent of the output, from that of the input and from the output itself.
_BY_OUTPUT: dict[str, Callable[[Array, Array], Array]] = {
    "tanh": lambda tangent, y: tangent * (1 - y * y),
    "relu": lambda tangent, y: jnp.where(y > 0, tangent, 0),
    "elu": lambda tangent, y: tangent * (jnp.minimum(y, 0) + 1),
}


def activate(
    x: Array, name: str, dtype: str, normalize: Callable[[Array], Array] | None = None
) -> Array:
    """Applies any `normalize` and then `jax.nn`'s function in float32, and rounds to `dtype`."""
    is_plain_cpu = backend.on_cpu() and dtype == "float32"
    if name in _BY_OUTPUT and not normalize and (name == "elu" or not is_plain_cpu):
        return _keeping_output(name, dtype, x)
    # The gradient reads the input, so the product ends there, or before the bias if a norm follows.
    x = normalize(widened(_pinned(x, dtype))) if normalize else widened(stored(x, dtype))
    return _pinned(getattr(jax.nn, name)(x), dtype)


def _pinned(x: Array, dtype: str) -> Array:
    """Rounds as surely as `stored` does, but inside a fusion. A product's fusion cannot hold it."""
    return x if dtype == "float32" else rounded(with_precision_of(dtype, x), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _keeping_output(name: str, dtype: str, x: Array) -> Array:
    if name == "elu" and backend.on_cpu() and dtype == "float32":
        # XLA's expm1 takes a fifth of an update's time, and this is within 1e-7 of it.
        return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)
    return stored(getattr(jax.nn, name)(x), dtype)


@_keeping_output.defjvp
def _derivative(
    name: str, dtype: str, operands: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = _keeping_output(name, dtype, *operands)
    return y, _BY_OUTPUT[name](*tangents, widened(y)).astype(y.dtype)
