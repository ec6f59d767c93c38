"""`jit` for a small function that Python calls at every step, and whose results NumPy needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.types import Array, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bytes:
    """A tree as one array, because fetching an array costs more than a small policy does."""

    data: Array
    layout: np.dtype = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def quick_call(function: Callable[..., Tree], options: dict[str, Any]) -> Callable[..., Tree]:
    @functools.partial(jax.jit, compiler_options=options)
    def packed(*arguments: Any) -> _Bytes:
        leaves, structure = jax.tree.flatten(function(*arguments))
        data = jnp.concatenate([x.ravel().view(jnp.uint8) for x in leaves])
        if jax.default_backend() == "cpu":
            data = _on_this_thread(data)
        return _Bytes(data, np.dtype([("", x.dtype, x.shape) for x in leaves]), structure)

    def call(*arguments: Any) -> Tree:
        result = packed(*arguments)
        record = np.ndarray((), result.layout, np.asarray(result.data))
        return result.structure.unflatten([record[name] for name in record.dtype.names or ()])

    return call


def _on_this_thread(data: Array) -> Array:
    """Adds a host callback that is never reached.

    JAX runs a CPU program that holds one on the calling thread. Any other goes to a sleeping
    thread, and waking that takes several times as long as a small policy.
    """
    zero = np.uint8(0)
    unreached = functools.partial(jax.pure_callback, lambda: zero, zero)
    return data + jax.lax.cond(jax.lax.optimization_barrier(False), unreached, lambda: zero)
