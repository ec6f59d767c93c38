"""A transformer's sizes, products and order of work, as each kind of device likes them."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxppo._backends import attention, backend, tiled_attention
from jaxppo.types import Array, Tree

ALIGNED = 8
"""An accelerator's products pad any size that is no multiple of this, in a copy."""

_CPU_BUDGET, _ACCELERATOR_BUDGET, _LARGEST_BUDGET = 1024, 4096, 12_288
# Each micro-batch costs a pass over the gradient, so a small model's are as large as this allows.
_SAVED_BYTES = 8 * 10**9
# A micro-batch's fixed cost, by the times of three sizes on an H200, for a model of 0.5B.
_OVERHEAD_TOKENS, _BUDGET_STEP = 1024, 128
_LEAST_STEP, _SIZES, _SIZES_FOR_LONG_ROWS = 64, 4, 8
_CPU_BLOCK_LOGITS, _BLOCK_LOGITS = 2**24, 2**27
# Each block costs a pass over the head's matrix, and in the backward pass one over its gradient.
_LEAST_BLOCK, _BLOCKS = 160, 4
_FEW_ROWS, _CPU_SLICES = 128, 16


def default_budget(bytes_per_token: int | None) -> int:
    """Returns the tokens in a micro-batch, given the activations that each one saves."""
    if backend.on_cpu():
        return _CPU_BUDGET
    most = _SAVED_BYTES // bytes_per_token if bytes_per_token else 0
    return min(max(most // 512 * 512, _ACCELERATOR_BUDGET), _LARGEST_BUDGET)


def even_budget(most: int, totals: Sequence[float], gap: int) -> int:
    """Returns the quickest micro-batch size, up to `most`, for batches of `totals` tokens.

    An accelerator has one size, and computes a micro-batch's empty slots too. Where there are
    several, whole rows leave a `gap` of those in each.
    """
    if backend.on_cpu() or gap + _BUDGET_STEP >= most:
        return most

    def cost(size: int) -> int:
        count = sum(1 if x <= size else math.ceil(x / (size - gap)) for x in totals)
        return count * (size + _OVERHEAD_TOKENS)

    return min(range(most, gap, -_BUDGET_STEP), key=cost)


def padded_size(slots: int, length: int) -> int:
    """Rounds a micro-batch's slots up to whole tiles, for rows of up to `length` tokens."""
    return _round_up(slots, ALIGNED if slots < _LEAST_STEP else tiled_attention.least_tile(length))


def smaller_sizes(
    capacity: int, rows: int, length: int, shortest: int, most_sizes: int | None
) -> list[int]:
    """Returns the sizes below `capacity` that a micro-batch is compiled for. Only a CPU has any."""
    if not backend.on_cpu():
        return []
    tile = tiled_attention.least_tile(length)
    most_sizes = most_sizes or (_SIZES_FOR_LONG_ROWS if tile == tiled_attention.TILE else _SIZES)
    step = _round_up(-(-capacity // most_sizes), max(tile, _LEAST_STEP))
    least = shortest * (rows if capacity >= rows * length else 1)
    return [n for n in range(step, capacity, step) if n > least]


def logit_blocks(tokens: int, vocab_size: int) -> tuple[int, int]:
    """Returns in how many blocks a head computes the tokens' logits, and each block's size."""
    most = max((_CPU_BLOCK_LOGITS if backend.on_cpu() else _BLOCK_LOGITS) // vocab_size, 1)
    count = max(min(tokens // _LEAST_BLOCK, _BLOCKS), -(-tokens // most))
    size = -(-tokens // count)
    return count, size if backend.on_cpu() else _round_up(size, ALIGNED)


def saved_activations() -> tuple[str, ...]:
    """Names what the backward pass keeps, to repeat no product. A CPU repeats a small one."""
    names = ("output", "gate_up", "lora", attention.SAVED)
    return names if backend.on_cpu() else ("qkv", *names)


def times_transpose(x: Array, matrix: Array, dtype: DTypeLike | None) -> Array:
    """Multiplies x [rows, inputs] by the transpose of matrix [outputs, inputs]."""
    if len(x) > _FEW_ROWS or not backend.on_cpu():
        return jnp.einsum("ni,oi->no", x, matrix, preferred_element_type=dtype)
    # The CPU's kernels repack their right operand at every call, which for a decoding step costs
    # as much as the product. The barrier stops XLA from swapping the operands back.
    y = jnp.einsum("oi,ni->on", matrix, x, preferred_element_type=dtype)
    return jax.lax.optimization_barrier(y).T


def add_product(total: Array, d_scores: Array, hidden: Array) -> Array:
    """Returns total + d_scores^T hidden. A CPU cannot add in place, so it goes in slices."""
    slices = math.gcd(len(total), _CPU_SLICES) if backend.on_cpu() else 1
    size = len(total) // slices

    def add(index: Array | int, total: Array) -> Array:
        columns = jax.lax.dynamic_slice_in_dim(d_scores, index * size, size, axis=1)
        old = jax.lax.dynamic_slice_in_dim(total, index * size, size)
        new = old + jnp.matmul(columns.T, hidden, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_slice_in_dim(total, new, index * size, axis=0)

    return add(0, total) if slices == 1 else jax.lax.fori_loop(0, slices, add, total)


def just_in_time(arrays: Tree, x: Tree) -> tuple[Tree, Tree]:
    """Keeps an accelerator's compiler from starting any work on `arrays` before `x` exists.

    It would otherwise share cast or gathered weights among passes, and so hold a whole model's.
    Backwards, `x` gets its gradient only once `arrays` have theirs, or those would be put off to
    the end, and every layer's activations kept for them.
    """
    return (arrays, x) if backend.on_cpu() else _barrier((arrays, x))


@jax.custom_jvp
def _barrier(tree: Tree) -> Tree:
    return jax.lax.optimization_barrier(tree)


@functools.partial(_barrier.defjvp, symbolic_zeros=True)
def _barrier_and_tangents(trees: tuple[Tree], tangents: tuple[Tree]) -> tuple[Tree, Tree]:
    """Holds the tangents back too. Unlike JAX's own rule, it gives frozen weights none."""
    leaves, structure = jax.tree.flatten(tangents[0])
    moving = {i: x for i, x in enumerate(leaves) if not isinstance(x, SymbolicZero)}
    held = jax.lax.optimization_barrier(moving)
    after = [held.get(i, x) for i, x in enumerate(leaves)]
    return _barrier(*trees), jax.tree.unflatten(structure, after)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
