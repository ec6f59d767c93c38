"""`jit` for a small function that Python calls at every step, and whose results NumPy needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._devices import programs
from jaxppo.types import Array, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bytes:
    """A tree as one array, because fetching an array costs more than a small policy does."""

    data: Array
    layout: np.dtype = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def quick_call(function: Callable[..., Tree], options: dict[str, Any]) -> Callable[..., Tree]:
    packed: Any = None

    def call(*arguments: Any) -> Tree:
        nonlocal packed
        packed = packed or _shared(function, options, arguments)
        result = packed(*arguments)
        record = np.ndarray((), result.layout, np.asarray(result.data))
        return result.structure.unflatten([record[name] for name in record.dtype.names or ()])

    return call


def _shared(function: Callable[..., Tree], options: dict[str, Any], example: Tree) -> Any:
    """A `jit`, because a `programs.Shared` takes longer to call."""
    function = jax.jit(function)  # Traced once, for its text and for the program.
    traced = function.trace(*example)
    digest = programs.digest_of(traced, lowered := traced.lower())
    inputs = lowered.in_tree, *map(jax.typeof, jax.tree.leaves(example))
    return programs.cached(
        digest and (digest, inputs, lowered.out_tree, programs.trace_context(), *options.items()),
        lambda: jax.jit(functools.partial(_pack, function), compiler_options=options),
    )


def _pack(function: Callable[..., Tree], *arguments: Any) -> _Bytes:
    leaves, structure = jax.tree.flatten(function(*arguments))
    data = jnp.concatenate([x.ravel().view(jnp.uint8) for x in leaves])
    if jax.default_backend() == "cpu":
        data = _on_this_thread(data)
    return _Bytes(data, np.dtype([("", x.dtype, x.shape) for x in leaves]), structure)


def _on_this_thread(data: Array) -> Array:
    """Adds a host callback that is never reached.

    JAX runs a CPU program that holds one on the calling thread. Any other goes to a sleeping
    thread, and waking that takes several times as long as a small policy.
    """
    zero = np.uint8(0)
    unreached = functools.partial(jax.pure_callback, lambda: zero, zero)
    return data + jax.lax.cond(jax.lax.optimization_barrier(False), unreached, lambda: zero)
