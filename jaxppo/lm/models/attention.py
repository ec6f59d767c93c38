"""Grouped-query attention: cuDNN's fused kernel where it applies, two products elsewhere."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxppo._devices import backend
from jaxppo.lm.models import block_attention
from jaxppo.types import Tree, pytree

CHUNK_SCORES = 2**24
"""Scores that an accelerator holds at once without the fused kernel: 64 MiB of float32."""


class View(Protocol):
    """A pytree that knows what each token sees."""

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[jax.Array, Tree]:
        """Mixes the values, `[rows, time, heads, head_size]`, and gives what a cache would keep.

        Where there are fewer queries than keys, they are a row's first.
        """

    def within(self, window: jax.Array, positions: jax.Array) -> "View":
        """Hides what lies `window` or more positions back. `positions` is [rows, time]."""


@pytree
class Dense:
    visible: jax.Array
    """[rows, time, time]"""

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[jax.Array, None]:
        visible = self.visible[:, : query.shape[1]]
        return attend(query, key.swapaxes(1, 2), value.swapaxes(1, 2), visible), None

    def within(self, window: jax.Array, positions: jax.Array) -> "Dense":
        return Dense(self.visible & (positions[:, :, None] - positions[:, None] < window))


@pytree
class Tiled:
    """Packed slots in tiles. A tile attends to itself, and to one row's worth of earlier slots."""

    earlier: jax.Array
    """[tiles, reach]"""
    visible: jax.Array
    """[tiles, tile, reach + tile]"""
    by_blocks: bool = dataclasses.field(metadata={"static": True})

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def with_earlier(x: jax.Array) -> jax.Array:
            if self.earlier.shape[1]:
                before = jax.lax.collapse(x, 0, 2).at[self.earlier].get(mode="promise_in_bounds")
                x = jnp.concatenate([before, x], axis=1)
            return x.swapaxes(1, 2)

        if self.by_blocks:
            mixed = block_attention.attend(query, key, value, self.earlier, self.visible)
        else:
            mixed = attend(query, with_earlier(key), with_earlier(value), self.visible)
        return mixed, jnp.stack([key, value], axis=2)

    def within(self, window: jax.Array, positions: jax.Array) -> "Tiled":
        keys = jnp.concatenate([positions.ravel()[self.earlier], positions], axis=1)
        near = positions[:, :, None] - keys[:, None] < window
        return dataclasses.replace(self, visible=self.visible & near)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    """softmax(query key^T / sqrt(head_size)) value, over the visible keys.

    Args:
        query: [rows, queries, heads, head_size].
        key, value: [rows, kv_heads, keys, head_size].
        visible: [rows, queries, keys], with at least one key for every query.

    Returns:
        [rows, queries, heads, head_size].
    """
    if query.shape[1] == 1:
        return _products(query, key, value, visible)
    if kernel_fits(query.dtype, query.shape[3]) and has_cudnn_attention():
        return _fused(query, key, value, visible)
    if backend.on_cpu():
        return _products(query, key, value, visible)
    key, value = (_apart(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (key, value))
    return _apart(_in_chunks(_apart(query), key, value, visible))


def kernel_fits(dtype: DTypeLike, head_size: int) -> bool:
    return jnp.dtype(dtype) == jnp.bfloat16 and head_size % 8 == 0 and head_size <= 128


def groups_at_once(groups: int, scores_each: int) -> int:
    """How many fit in a chunk. A group is the heads of one row that share their keys."""
    most = max(CHUNK_SCORES // scores_each, 1)
    return next(count for count in range(min(most, groups), 0, -1) if groups % count == 0)


def _products(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    rows, queries, _, head_size = query.shape
    grouped = query.reshape(rows, queries, key.shape[1], -1, head_size)
    scores = jnp.einsum("bqkgh,bksh->bkgqs", grouped, key, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None, None], scores * head_size**-0.5, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return jnp.einsum("bkgqs,bksh->bqkgh", weights, value).reshape(query.shape)


def _in_chunks(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    """Like the fused kernel, holds few scores at once and keeps none for the backward pass."""
    (rows, queries, heads, head_size), (_, kv_heads, keys, _) = query.shape, key.shape
    count = groups_at_once(rows * kv_heads, heads // kv_heads * queries * keys)
    if count == rows * kv_heads:
        return jax.checkpoint(_products)(query, key, value, visible)

    @jax.checkpoint
    def of_chunk(chunk: list[jax.Array]) -> jax.Array:
        query, key, value, row = chunk
        return _products(query, key[:, None], value[:, None], visible[row])

    grouped = query.reshape(rows, queries, kv_heads, -1, head_size).swapaxes(1, 2)
    row = jnp.broadcast_to(jnp.arange(rows)[:, None], (rows, kv_heads))
    chunks = [x.reshape(-1, count, *x.shape[2:]) for x in (grouped, key, value, row)]

    def fill(mixed: jax.Array, item: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, None]:
        return jax.lax.dynamic_update_index_in_dim(mixed, of_chunk(item[1]), item[0], 0), None

    # `lax.map` would fill zeros, which XLA makes for all layers at the start of the program.
    place = jax.lax.stop_gradient(chunks[0]).astype(value.dtype)
    mixed, _ = jax.lax.scan(fill, place, (jnp.arange(len(place)), chunks))
    return mixed.reshape(grouped.shape).swapaxes(1, 2).reshape(query.shape)


def _apart(x: jax.Array) -> jax.Array:
    """Or XLA fuses the heads' transpose into a projection, which it cannot tile at odd lengths."""
    rows, time = x.shape[:2]
    return jax.lax.optimization_barrier(x.reshape(rows * time, -1)).reshape(x.shape)


def has_cudnn_attention() -> bool:
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8.0


def _fused(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    # With a mask, the kernel's backward pass takes even lengths only.
    def even(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])

    _, queries, keys = visible.shape
    visible = jnp.pad(visible, [(0, 0), (0, queries % 2), (0, 0)], mode="edge")
    visible = jnp.pad(visible, [(0, 0), (0, 0), (0, keys % 2)])
    mixed = jax.nn.dot_product_attention(
        even(query),
        even(key.swapaxes(1, 2)),
        even(value.swapaxes(1, 2)),
        mask=visible[:, None],
        implementation="cudnn",
    )
    return mixed[:, :queries]
