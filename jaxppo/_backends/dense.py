"""Dense layers, written so that a small network is also fast on a CPU."""

import functools

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo._backends.transposition import transposed_by
from jaxppo.types import Array

# A product over so few terms is cheaper written out, and fused with its neighbours, than called.
_FEW_TERMS = 8
_FEW_INPUTS = 32


def dense(x: Array, kernel: Array, bias: Array) -> Array:
    """Returns `x @ kernel + bias`, for `x` of `[batch, inputs]`."""
    return _on_cpu(x, kernel, bias) if backend.on_cpu() else x @ kernel + bias


@jax.custom_jvp
def _on_cpu(x: Array, kernel: Array, bias: Array) -> Array:
    return _product(x, kernel) + bias


@_on_cpu.defjvp
def _derivative(operands: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, kernel, bias), (d_x, d_kernel, d_bias) = operands, tangents
    tangent = d_x @ kernel + x @ d_kernel + d_bias
    return _product(x, kernel) + bias, transposed_by(_gradients, tangent, (x, kernel), tangents)


def _gradients(cotangent: Array, x: Array, kernel: Array) -> tuple[Array, Array, Array]:
    inputs, outputs = kernel.shape
    d_x = _product(cotangent, kernel.T)
    # Left to itself, XLA folds a transpose into the product, which its fast kernels then refuse.
    hold = jax.lax.optimization_barrier
    if outputs < inputs:
        return d_x, (hold(cotangent.T) @ x).T, cotangent.sum(0)
    if inputs > _FEW_INPUTS:
        return d_x, hold(x.T) @ cotangent, cotangent.sum(0)
    # The bias is the kernel of a constant input, which spares a pass over the cotangent.
    both = hold(jnp.concatenate([x.T, jnp.ones((1, len(x)), x.dtype)])) @ cotangent
    return d_x, both[:-1], both[-1]


def _product(a: Array, b: Array) -> Array:
    if not 1 < len(b) <= _FEW_TERMS:
        return a @ b
    return functools.reduce(
        jnp.add, map(jnp.multiply, jnp.hsplit(a, len(b)), jnp.vsplit(b, len(b)))
    )
