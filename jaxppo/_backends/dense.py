"""Dense layers in float32 or bfloat16, written for a CPU's kernels and for a GPU's fusions.

`dtype` is that of a product's operands. Its sums, and the weights' gradients, are float32.
"""

import functools

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo._backends.transposition import transposed_by
from jaxppo.types import Array

# A product over so few terms is cheaper written out, and fused with its neighbours, than called.
_FEW_TERMS = 8
_FEW_INPUTS = 32
_hold = jax.lax.optimization_barrier


def dense(x: Array, kernel: Array, bias: Array | None, dtype: str = "float32") -> Array:
    """Returns `x @ kernel + bias`, for `x` of `[..., inputs]`."""
    return _dense(dtype, x, kernel, jnp.zeros(kernel.shape[1], "f4") if bias is None else bias)


def product(a: Array, b: Array, dtype: str = "float32") -> Array:
    """Returns `a @ b`, for a matrix `b`. `dense` has the better gradient."""
    a, b = rounded(a, dtype), rounded(b, dtype)
    few = backend.on_cpu() and 1 < len(b) <= _FEW_TERMS
    return _written_out(a, b) if few else _contract(a, b, 1)


def rounded(x: Array, dtype: str) -> Array:
    """Rounds to `dtype`. On a CPU the array stays float32, in which products are faster."""
    if dtype == "float32":
        return widened(x)
    return with_precision_of(dtype, widened(x)) if backend.on_cpu() else x.astype(dtype)


def with_precision_of(dtype: str, x: Array) -> Array:
    precision = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, precision.nexp, precision.nmant)


def stored(x: Array, dtype: str) -> Array:
    """Rounds a layer's output, and makes a GPU write it to memory in that type.

    XLA would otherwise skip the rounding in some programs, and acting would differ from learning.
    """
    x = rounded(x, dtype)
    return x if backend.on_cpu() or dtype == "float32" else _hold(x)


def widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dense(dtype: str, x: Array, kernel: Array, bias: Array) -> Array:
    return product(x, kernel, dtype) + bias


@_dense.defjvp
def _derivative(
    dtype: str, operands: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (x, kernel, bias), (d_x, d_kernel, d_bias) = operands, tangents
    tangent = d_x @ kernel + x @ d_kernel + d_bias
    gradients = functools.partial(_gradients, dtype)
    output = product(x, kernel, dtype) + bias
    return output, transposed_by(gradients, tangent, (x, kernel), tangents)


def _gradients(dtype: str, cotangent: Array, x: Array, kernel: Array) -> tuple[Array, Array, Array]:
    (inputs, outputs), batch = kernel.shape, x.ndim - 1
    x, cotangent = rounded(x, dtype), rounded(cotangent, dtype)
    d_bias = jnp.sum(widened(cotangent), range(batch))
    if 1 < outputs <= _FEW_TERMS:  # On a GPU too, where it joins the activation's gradient.
        d_x = _written_out(cotangent, rounded(kernel.T, dtype))
    else:
        d_x = product(cotangent, kernel.T, dtype)

    def transposed(x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0)

    # Left to itself, XLA folds a transpose into the product, which a CPU's fast kernels refuse.
    hold = _hold if backend.on_cpu() else lambda x: x
    if outputs < inputs:
        return d_x, _contract(hold(transposed(cotangent)), x, batch).T, d_bias
    if inputs > _FEW_INPUTS:
        return d_x, _contract(hold(transposed(x)), cotangent, batch), d_bias
    # The bias is the kernel of a constant input, which spares a pass over the cotangent.
    with_ones = jnp.concatenate([transposed(x), jnp.ones((1, *x.shape[:-1]), x.dtype)])
    both = _contract(hold(with_ones), cotangent, batch)
    return d_x, both[:-1], both[-1]


def _written_out(a: Array, b: Array) -> Array:
    terms = map(jnp.multiply, jnp.split(widened(a), len(b), -1), jnp.vsplit(widened(b), len(b)))
    return functools.reduce(jnp.add, terms)


def _contract(a: Array, b: Array, axes: int) -> Array:
    wide = jnp.promote_types(jnp.result_type(a, b), jnp.float32)
    return jnp.tensordot(a, b, axes, preferred_element_type=wide)
