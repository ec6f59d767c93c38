"""A hand-written backward pass that, unlike `jax.custom_vjp`, leaves forward mode working.

JAX finds a gradient by transposing the forward derivative. Here a `jax.custom_jvp` rule passes its
true tangent through a primitive that does nothing, except to say how it is transposed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxppo.types import Array

Backward = Callable[..., Sequence[Array]]

# Its operands are the output's tangent, `kept` arrays for the backward pass, and the inputs'.
_marked = Primitive("transposed_by")


def transposed_by(
    backward: Backward, tangent: Array, kept: Sequence[Array], input_tangents: Sequence[Array]
) -> Array:
    """Returns `tangent`. In reverse, `backward(cotangent, *kept)` gives the inputs' gradients."""
    # Under shard_map, the sum makes each vary as the output does, so that gradients get added up.
    inputs = [x + jax.lax.full_like(tangent, 0, x.dtype, x.shape) for x in input_tangents]
    return _marked.bind(tangent, *kept, *inputs, backward=backward, kept=len(kept))


def _transpose(cotangent: Any, _: Any, *operands: Any, backward: Backward, kept: int) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(operands))
    pairs = zip(operands[kept:], backward(cotangent, *operands[:kept]), strict=True)
    gradients = [g.astype(x.aval.dtype) if ad.is_undefined_primal(x) else None for x, g in pairs]
    return [None] * (1 + kept) + gradients


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **settings: Any) -> tuple[Array, Any]:
    return _marked.bind(*operands, **settings), tangents[0]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, backward: Backward, kept: int
) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    tangent, *inputs = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in [pairs[0], *pairs[1 + kept :]]
    )
    mapped = jax.vmap(backward, in_axes=(0, *axes[1 : 1 + kept]))
    return _marked.bind(tangent, *operands[1 : 1 + kept], *inputs, backward=mapped, kept=kept), 0


_marked.def_impl(lambda tangent, *_, **__: tangent)
_marked.def_abstract_eval(lambda tangent, *_, **__: tangent)
mlir.register_lowering(_marked, lambda context, tangent, *_, **__: [tangent])
ad.primitive_jvps[_marked] = _jvp
ad.primitive_transposes[_marked] = _transpose
batching.primitive_batchers[_marked] = _batch
