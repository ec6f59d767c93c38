"""Convolutions that are also fast on a CPU."""

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo._backends.dense import rounded
from jaxppo.types import Array


def convolve(x: Array, kernel: Array, stride: int, dtype: str = "float32") -> Array:
    """Convolves unpadded images, channels last, with a kernel `[height, width, inputs, outputs]`.

    On a CPU, XLA's gradient of a convolution inside a loop is many times slower than a product.
    """
    x, kernel = rounded(x, dtype), rounded(kernel, dtype)
    if backend.on_cpu():
        return rounded(_by_patches(x, kernel, stride), dtype)
    strides, layout = (stride, stride), ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, "VALID", dimension_numbers=layout)


def _by_patches(x: Array, kernel: Array, stride: int) -> Array:
    for axis in (2, 1):
        size = kernel.shape[axis - 1]
        span = (x.shape[axis] - size) // stride * stride + 1
        shifts = [jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)]
        x = jnp.concatenate(shifts, axis=-1)
    product = x.reshape(-1, x.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*x.shape[:-1], -1)
