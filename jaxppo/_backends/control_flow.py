"""Branches and loops that can also be `straight`: all is computed, and the result is selected.

The two forms give the same result. A straight one never stops a GPU to ask the host which way to
go, but it saves no work, and may hold both outcomes in memory.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo.types import Array, Tree


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def branch(condition: Array, change: Callable[[Tree], Tree], old: Tree, *, straight: bool) -> Tree:
    """Returns `change(old)` if the condition holds, and else `old`."""
    if straight:
        return select(condition, change(old), old)
    if not backend.branches_on_host():
        return jax.lax.cond(condition, lambda: change(old), lambda: old)
    # A loop of one turn or none works in place. For a `cond`, XLA's GPU compiler copies `old`.
    start = condition, old
    return jax.lax.while_loop(lambda x: x[0], lambda x: (~x[0], change(x[1])), start)[1]


def loop(
    step: Callable[[Array, Tree], tuple[Tree, Array]], carry: Tree, most: int, *, straight: bool
) -> Tree:
    """Repeats `carry, stop = step(index, carry)` until it says stop, `most` times at most."""

    def is_going(state: Tree) -> Array:
        index, _, stopped = state
        return index < most if straight else (index < most) & ~stopped

    def advance(state: Tree) -> Tree:
        index, carry, stopped = state
        after = step(index, carry)
        return index + 1, *(select(stopped, (carry, stopped), after) if straight else after)

    start = jnp.zeros((), jnp.int32), carry, jnp.zeros((), bool)
    return jax.lax.while_loop(is_going, advance, start)[1]


def map_each(function: Callable[..., Tree], *batches: Tree) -> Tree:
    """`vmap`, for a function that draws weights. A CPU's batched QRs can deadlock XLA's threads."""
    if backend.on_cpu():
        return jax.lax.map(lambda each: function(*each), batches)
    return jax.vmap(function)(*batches)


def map_in_parts(function: Callable[[Tree], Tree], rows: Tree, parts: int) -> Tree:
    """Returns `function(rows)`, for one that treats each row on its own."""
    if parts == 1:
        return function(rows)
    results = jax.lax.map(function, interleaved_parts(rows, parts))
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 0, 2), results)


def interleaved_parts(rows: Tree, parts: int) -> Tree:
    """A part takes every n-th row, so that each device has its share of each part."""
    return jax.tree.map(
        lambda x: x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1), rows
    )
