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

    def fetch(self) -> Tree:
        record = np.ndarray((), self.layout, np.asarray(self.data))
        return self.structure.unflatten([record[name] for name in record.dtype.names or ()])


def quick_call(
    function: Callable[..., tuple[Tree, Tree]],
    options: dict[str, Any],
    *,
    on_cpu: bool,
    fetch: bool = True,
) -> Callable[..., tuple[Tree, Callable[[], Tree]]]:
    """For a `function(kept, *arguments)` that returns `kept` and results.

    A call returns `kept`, which stays on the device and is updated in place, and a function that
    waits for the results. An accelerator works on them in the meantime. Without `fetch`, that
    function leaves them on the device too, and does not wait.
    """
    packed: Any = None

    def call(*arguments: Any) -> tuple[Tree, Callable[[], Tree]]:
        nonlocal packed
        packed = packed or _shared(function, options, on_cpu, fetch, arguments)
        kept, result = packed(*arguments)
        if not fetch:
            return kept, lambda: result
        if not on_cpu:
            result.data.copy_to_host_async()
        return kept, result.fetch

    return call


def _shared(
    function: Callable[..., Tree], options: dict[str, Any], on_cpu: bool, fetch: bool, example: Tree
) -> Any:
    """A `jit`, because a `programs.Shared` takes longer to call."""
    function = jax.jit(function)  # Traced once, for its text and for the program.
    traced = function.trace(*example)
    digest = programs.digest_of(traced, lowered := traced.lower())
    inputs = lowered.in_tree, *map(jax.typeof, jax.tree.leaves(example))
    key = (
        digest,
        inputs,
        lowered.out_tree,
        programs.trace_context(),
        on_cpu,
        fetch,
        *options.items(),
    )
    pack = functools.partial(_pack, function, on_cpu) if fetch else function
    return programs.cached(
        digest and key, lambda: jax.jit(pack, donate_argnums=0, compiler_options=options)
    )


def _pack(function: Callable[..., Tree], on_cpu: bool, *arguments: Any) -> tuple[Tree, _Bytes]:
    kept, results = function(*arguments)
    leaves, structure = jax.tree.flatten(results)
    data = jnp.concatenate([x.ravel().view(jnp.uint8) for x in leaves])
    if on_cpu:
        data = _on_this_thread(data)
    return kept, _Bytes(data, np.dtype([("", x.dtype, x.shape) for x in leaves]), structure)


def _on_this_thread(data: Array) -> Array:
    """Adds a host callback that is never reached.

    JAX runs a CPU program that holds one on the calling thread. Any other goes to a sleeping
    thread, and waking that takes several times as long as a small policy.
    """
    zero = np.uint8(0)
    unreached = functools.partial(jax.pure_callback, lambda: zero, zero)
    return data + jax.lax.cond(jax.lax.optimization_barrier(False), unreached, lambda: zero)
