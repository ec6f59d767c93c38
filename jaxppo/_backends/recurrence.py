"""Loops over time for recurrent networks, with the least work inside them. Time is the first axis.

`continues` is `[time, rows]`. Where it is false, the next step starts from a memory of zeros.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo._backends import backend
from jaxppo._backends.dense import dense, product, rounded, widened
from jaxppo.types import Array, Tree

Gates: TypeAlias = Callable[[Tree, Array, Array], Tree]
"""Maps the memory, a step's input and `hidden(memory) @ kernel` to the next memory."""

_BLOCK = 8


def hidden(memory: Tree) -> Array:
    """Returns the part of a memory that is the cell's output, and that its kernel reads."""
    return jax.tree.leaves(memory)[-1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def gated(
    gates: Gates, dtype: str, kernel: Array, memory: Tree, inputs: Array, continues: Array
) -> Array:
    """Returns each step's output. The loop has one product a step, as has its gradient's."""
    return _forward(gates, dtype, kernel, memory, inputs, continues)[0]


def _forward(
    gates: Gates, dtype: str, kernel: Array, memory: Tree, inputs: Array, continues: Array
) -> tuple[Array, Tree, Array]:
    """Returns each step's output, the memory before it, and that memory's product."""
    kernel = rounded(kernel, dtype)

    def step(memory: Tree, now: tuple[Array, Array]) -> tuple[Tree, Tree]:
        recurrent = product(hidden(memory), kernel, dtype)
        after = gates(memory, now[0], recurrent)
        return masked.zero_out(after, now[1]), (after, recurrent)

    steps = inputs, continues
    _, (after, recurrent) = jax.lax.scan(step, memory, steps, unroll=backend.unroll())
    before = jax.tree.map(functools.partial(_previous, continues=continues), memory, after)
    return hidden(after), before, recurrent


@gated.defjvp
def _derivative(gates: Gates, dtype: str, operands: Tree, tangents: Tree) -> tuple[Array, Array]:
    (kernel, _, inputs, continues), (d_kernel, d_memory, d_inputs, _) = operands, tangents
    outputs, before, recurrent = _forward(gates, dtype, *operands)
    # The kernel's share, for all steps at once. In reverse, that is one product after the loop.
    _, by_kernel = jax.jvp(lambda w: dense(hidden(before), w, None, dtype), (kernel,), (d_kernel,))
    kernel = widened(rounded(kernel, dtype))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or the gates get a loop of their own.
    def step(d_memory: Tree, now: Tree) -> tuple[Tree, Array]:
        point, d_input, by_kernel, continues = now
        d_recurrent = hidden(d_memory) @ kernel + by_kernel
        _, d_after = jax.jvp(gates, point, (d_memory, d_input, d_recurrent))
        return masked.zero_out(d_after, continues), hidden(d_after)

    steps = (before, inputs, recurrent), d_inputs, by_kernel, continues
    return outputs, jax.lax.scan(step, d_memory, steps, unroll=backend.unroll())[1]


def linear(decay: Array, inputs: Array, memory: Array, continues: Array) -> Array:
    """Returns `h[t] = decay[t] * h[t - 1] + inputs[t]`, where `h[-1]` is `memory`.

    That is a triangular system, so its gradient is the same scan in reverse, and needs only `h`.
    """
    zeros = jnp.zeros_like(memory)
    inputs = inputs + decay * _previous(memory, jnp.zeros_like(inputs), continues)
    links = decay * _previous(zeros, jnp.ones_like(decay), continues)
    scan = _step_by_step if backend.on_cpu() else _in_blocks
    return jax.lax.custom_linear_solve(
        lambda h: h - decay * _previous(zeros, h, continues),
        inputs,
        solve=lambda _, x: scan(links, x, zeros),
        transpose_solve=lambda _, x: scan(jnp.roll(links, -1, 0)[::-1], x[::-1], zeros)[::-1],
    )


def _previous(first: Array, after: Array, continues: Array) -> Array:
    """Returns the memory before each step, given that after it."""
    return jnp.concatenate([first[None], masked.zero_out(after, continues)[:-1]])


def _advance(h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
    h = now[0] * jnp.where(now[0] == 0, 0, h) + now[1]  # Not even a NaN outlasts a reset.
    return h, h


def _step_by_step(decay: Array, inputs: Array, first: Array) -> Array:
    return jax.lax.scan(_advance, first, (decay, inputs))[1]


def _in_blocks(decay: Array, inputs: Array, first: Array) -> Array:
    """A parallel scan: sums up each block of steps, scans those sums, and fills the blocks in.

    It reads its arrays twice, where doubling would read and write them log2(time) times.
    """
    time = len(inputs)
    # Or XLA computes the arrays again in each kernel that reads them.
    decay, inputs = jax.lax.optimization_barrier((decay, inputs))
    if time <= _BLOCK:
        return jnp.stack(_written_out(decay, inputs, first))
    padding = [(0, -time % _BLOCK)] + [(0, 0)] * first.ndim
    decay, inputs = (
        jnp.pad(x, padding).reshape(-1, _BLOCK, *first.shape).swapaxes(0, 1)
        for x in (decay, inputs)
    )
    sums = _written_out(decay, inputs, jnp.zeros_like(inputs[0]))[-1]
    ends = _in_blocks(functools.reduce(jnp.multiply, decay), sums, first)
    steps = _written_out(decay, inputs, jnp.concatenate([first[None], ends[:-1]]))
    return jax.lax.collapse(jnp.stack(steps, 1), 0, 2)[:time]


def _written_out(decay: Array, inputs: Array, h: Array) -> list[Array]:
    return [h := _advance(h, now)[0] for now in zip(decay, inputs, strict=True)]
