"""Grouped-query attention: cuDNN's fused kernel where it applies, two products elsewhere."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxppo._backends import backend
from jaxppo.types import Array, Tree, pytree

CHUNK_SCORES = 2**24
"""Scores that an accelerator holds at once without the fused kernel: 64 MiB of float32."""
SAVED = "attended"
"""Names a view's inputs and results. If the backward pass is given them, it repeats no product."""


class View(Protocol):
    """Says which tokens each token attends to, and computes that attention. It is a pytree."""

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, Tree]:
        """Mixes the values, `[rows, time, heads, head_size]`, and gives what a cache would keep."""

    def within(self, window: int, positions: Array) -> "View":
        """Hides what lies `window` or more positions back. `positions` is [rows, time]."""


@pytree
class Dense:
    """Attends under an explicit mask."""

    visible: Array
    """[rows, time, time]"""

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, None]:
        return attend(query, key.swapaxes(1, 2), value.swapaxes(1, 2), self.visible), None

    def within(self, window: int, positions: Array) -> "Dense":
        return Dense(self.visible & (positions[:, :, None] - positions[:, None] < window))


def attend(query: Array, key: Array, value: Array, visible: Array) -> Array:
    """Returns softmax(query key^T / sqrt(head_size)) value, over the visible keys.

    Args:
        query: [rows, queries, heads, head_size].
        key, value: [rows, kv_heads, keys, head_size].
        visible: [rows, queries, keys], with at least one key for every query.

    Returns:
        [rows, queries, heads, head_size].
    """
    if query.shape[1] == 1 or backend.on_cpu():
        return _products(query, key, value, visible)
    if is_fused(query.dtype, query.shape[3]):
        return _cudnn(query, key.swapaxes(1, 2), value.swapaxes(1, 2), mask=visible[:, None])
    key, value = (_unfused(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (key, value))
    return _unfused(_in_chunks(_unfused(query), key, value, visible))


def attend_in_rows(
    query: Array, key: Array, value: Array, lengths: Array, causal: bool, window: int | None
) -> Array:
    """Attends among the first `lengths` tokens of each row, [rows, time, heads, head_size].

    The kernel skips the other tokens. Their results and gradients are undefined.
    """
    time = query.shape[1]
    window = window if window and window < time else None
    if is_fused(query.dtype, query.shape[3]):
        return _cudnn(
            *(query, key, value),
            is_causal=causal,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            local_window_size=window and (window - 1, 0),
        )
    age = jnp.arange(time)[:, None] - jnp.arange(time)
    if causal:
        visible = ((age >= 0) & (age < (window or time)))[None]
    else:
        visible = (jnp.arange(time) < lengths[:, None, None]).repeat(time, axis=1)
    return attend(query, key.swapaxes(1, 2), value.swapaxes(1, 2), visible)


def attend_to_cache(query: Array, keys: Array, values: Array, filled: Array) -> Array:
    """Attends from one token of each row to its first `filled` keys. Shapes are `attend`'s."""
    rows, kv_heads, columns, head_size = keys.shape
    if not is_fused(query.dtype, head_size):
        return _products(query, keys, values, jnp.arange(columns) < filled[:, None, None])
    # The heads that share their keys stand in for a row of queries, so the cache is read once.
    mixed = _cudnn(
        *(x.reshape(rows * kv_heads, -1, 1, head_size) for x in (query, keys, values)),
        key_value_seq_lengths=filled.repeat(kv_heads),
    )
    return mixed.reshape(query.shape)


def is_fused(dtype: DTypeLike, head_size: int) -> bool:
    return suits_kernel(dtype, head_size) and not backend.on_cpu() and has_cudnn_attention()


def suits_kernel(dtype: DTypeLike, head_size: int) -> bool:
    return jnp.dtype(dtype) == jnp.bfloat16 and head_size % 8 == 0 and head_size <= 128


def has_cudnn_attention() -> bool:
    return backend.compute_capability() is not None and backend.has_bfloat16()


def queries_per_chunk(queries: int, scores_each: int) -> int:
    """Returns how many of each row's queries fit in a chunk."""
    chunks = -(-queries // max(CHUNK_SCORES // scores_each, 1))
    return -(-queries // chunks)


def _cudnn(*heads: Array, **structure: Any) -> Array:
    return jax.nn.dot_product_attention(*heads, implementation="cudnn", **structure)


def _products(query: Array, key: Array, value: Array, visible: Array) -> Array:
    (rows, queries, _, head_size), (_, kv_heads, keys, _) = query.shape, key.shape
    # A CPU has fast kernels only for plain batches of matrices.
    by_head = query.reshape(rows, queries, kv_heads, -1, head_size).transpose(0, 2, 3, 1, 4)
    grouped = jax.lax.collapse(by_head, 2, 4)
    scores = jnp.einsum("bkqh,bksh->bkqs", grouped, key, preferred_element_type=jnp.float32)
    scores = scores.reshape(*by_head.shape[:4], keys) * head_size**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    mixed = jax.lax.collapse(weights.astype(value.dtype), 2, 4) @ value
    return mixed.reshape(by_head.shape).transpose(0, 3, 1, 2, 4).reshape(query.shape)


def _in_chunks(query: Array, key: Array, value: Array, visible: Array) -> Array:
    """Attends a chunk of queries at a time, and keeps no scores for the backward pass."""
    rows, queries, heads, _ = query.shape
    size = queries_per_chunk(queries, rows * heads * key.shape[2])
    of_chunk = jax.checkpoint(lambda chunk: _products(chunk[0], key, value, chunk[1]))
    if size == queries:
        return of_chunk((query, visible))

    def in_chunks(x: Array) -> Array:
        padding = [(0, 0), (0, -queries % size), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, padding, "edge").reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    mixed = jax.lax.map(of_chunk, (in_chunks(query), in_chunks(visible)))
    return jax.lax.collapse(mixed.swapaxes(0, 1), 1, 3)[:, :queries]


def _unfused(x: Array) -> Array:
    """Stops XLA fusing the heads' transpose into a projection: it cannot tile odd lengths."""
    rows, time = x.shape[:2]
    return jax.lax.optimization_barrier(x.reshape(rows * time, -1)).reshape(x.shape)
