"""Attention among packed slots on a CPU, a tile of them at a time.

Most rows are far shorter than the longest. A loop whose length the data decide costs a CPU
nothing, so where rows are long, each tile stops at its own row's beginning. The softmax is then
joined block by block, as in FlashAttention (Dao et al. 2022, arXiv:2205.14135).
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxppo._backends.attention import SAVED, attend
from jaxppo.types import Array, Tree, pytree

TILE, _LEAST_TILE = 64, 32
_LEAST_LENGTH_BY_BLOCKS = 256
_HIDDEN = -1e30

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_at = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


def view_of(slots: Array, row: Array, position: Array) -> "Tiles | Blocks":
    """Chooses a `View`, from each row's `slots` [rows, length] and each slot's row and position."""
    kind = Blocks if slots.shape[1] >= _LEAST_LENGTH_BY_BLOCKS else Tiles
    return kind.of(slots, row, position)


@pytree
class Tiles:
    """A view for short rows: a tile attends to itself, and to one row's worth of earlier slots."""

    earlier: Array
    """[tiles, reach]"""
    visible: Array
    """[tiles, tile, reach + tile]"""

    @classmethod
    def of(cls, slots: Array, row: Array, position: Array) -> "Tiles":
        size, length = len(row), slots.shape[1]
        tile, reach = _tiling(size, length)
        slot, row, position = (x.reshape(-1, tile) for x in (jnp.arange(size), row, position))
        # What a token sees before its tile, the tile's first token sees too.
        earlier = jnp.where(jnp.arange(reach) < position[:, :1], slots[row[:, 0], :reach], -1)
        sees_earlier = (slots[row, :reach] == earlier[:, None]) & (earlier[:, None] >= 0)
        sees_near = slots[row[:, :, None], position[:, None]] == slot[:, None]
        # Padding sees itself, because a softmax over nothing is NaN.
        sees_near = (sees_near & jnp.tri(tile, dtype=bool)) | jnp.eye(tile, dtype=bool)
        return cls(jnp.maximum(earlier, 0), jnp.concatenate([sees_earlier, sees_near], axis=2))

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Attends among `[1, slots, heads, head_size]`."""

        def in_tiles(x: Array) -> Array:
            return x.reshape(*self.visible.shape[:2], *x.shape[2:])

        def with_earlier(x: Array) -> Array:
            before = x[0].at[self.earlier].get(mode="promise_in_bounds")
            return jnp.concatenate([before, in_tiles(x)], axis=1).swapaxes(1, 2)

        mixed = attend(in_tiles(query), with_earlier(key), with_earlier(value), self.visible)
        return mixed.reshape(query.shape), jnp.stack([key, value], axis=2)

    def within(self, window: int, positions: Array) -> "Tiles":
        own = positions.reshape(self.visible.shape[:2])
        keys = jnp.concatenate([positions.ravel()[self.earlier], own], axis=1)
        near = own[:, :, None] - keys[:, None] < window
        return dataclasses.replace(self, visible=self.visible & near)


@pytree
class Blocks:
    """A view for long rows: a tile of queries visits only the tiles of keys that it can see."""

    count: Array
    """[tiles]"""
    visited: Array
    """[tiles, tiles]: its own first, so that every query starts with a key."""
    visible: Array
    """[tiles, tiles, TILE, TILE]"""

    @classmethod
    def of(cls, slots: Array, row: Array, position: Array) -> "Blocks":
        slot = jnp.arange(len(row))
        sees = (slots[:, position] == slot)[row] & (position <= position[:, None])
        real = slots[row, position] == slot
        visible = _by_tiles((sees & real[:, None]) | (slot == slot[:, None]))
        needed = visible.any(axis=(2, 3))
        latest_first = jnp.sort(jnp.where(needed, jnp.arange(len(needed)), -1), descending=True)
        return cls(needed.sum(axis=1), latest_first, visible)

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Attends among `[1, slots, heads, head_size]`."""
        by_head = query.reshape(
            -1, TILE, key.shape[2], query.shape[2] // key.shape[2], key.shape[3]
        )
        by_head = by_head.transpose(0, 2, 3, 1, 4)
        keys, values = (x.reshape(-1, TILE, *x.shape[2:]).swapaxes(1, 2) for x in (key, value))
        mixed = _attend(jax.lax.collapse(by_head, 2, 4), keys, values, self)
        mixed = mixed.reshape(by_head.shape).transpose(0, 3, 1, 2, 4)
        return mixed.reshape(query.shape), jnp.stack([key, value], axis=2)

    def within(self, window: int, positions: Array) -> "Blocks":
        near = positions.reshape(-1, 1) - positions.ravel() < window
        return dataclasses.replace(self, visible=self.visible & _by_tiles(near))


def least_tile(length: int) -> int:
    """Returns the size of which a micro-batch's slots must be a multiple."""
    return TILE if length >= _LEAST_LENGTH_BY_BLOCKS else _LEAST_TILE


def _tiling(size: int, length: int) -> tuple[int, int]:
    """Returns a tile's slots, and how many slots of earlier tiles it can attend to."""
    least = max(length // 4, _LEAST_TILE)
    tile = next((n for n in range(least + -least % 8, size, 8) if size % n == 0), size)
    return (tile, length) if tile + length < size else (size, 0)


def _by_tiles(pairs: Array) -> Array:
    return pairs.reshape(len(pairs) // TILE, TILE, -1, TILE).swapaxes(1, 2)


def _over_blocks(
    plan: Blocks, key: Array, value: Array, query: Array, add: Callable, start: Tree
) -> Tree:
    """Calls `add(total, block, keys, values, scores)` for each block that one tile visits."""

    def turn(index: Array, total: Tree) -> Tree:
        block = _at(plan.visited, index)
        keys, values, visible = (_at(x, block) for x in (key, value, plan.visible))
        scores = _product("kqh,ksh->kqs", query, keys) * query.shape[-1] ** -0.5
        by_head = scores.reshape(-1, TILE, TILE)
        scores = jnp.where(visible, by_head, _HIDDEN).reshape(scores.shape)
        return add(total, block, keys, values, scores)

    return jax.lax.fori_loop(0, plan.count, turn, start)


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, plan: Blocks) -> Array:
    """Attends block by block. `query` is [tiles, kv_heads, its heads * TILE, head_size]."""
    return _forward(query, key, value, plan)[0]


def _forward(query: Array, key: Array, value: Array, plan: Blocks) -> tuple[Array, Tree]:
    def add(total: Tree, _: Array, keys: Array, values: Array, scores: Array) -> Tree:
        mixed, mass, old_peak = total
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        new = _product("kqs,ksh->kqh", weights.astype(values.dtype), values)
        return fade * mixed + new, fade * mass + weights.sum(axis=-1, keepdims=True), peak

    def of_tile(tile: tuple[Array, Blocks]) -> tuple[Array, Array]:
        zeros = jnp.zeros(tile[0].shape, jnp.float32)
        start = zeros, zeros[..., :1], zeros[..., :1] + _HIDDEN
        mixed, mass, peak = _over_blocks(tile[1], key, value, tile[0], add, start)
        return (mixed / mass).astype(query.dtype), peak + jnp.log(mass)

    mixed, log_mass = (checkpoint_name(x, SAVED) for x in jax.lax.map(of_tile, (query, plan)))
    return mixed, (*(checkpoint_name(x, SAVED) for x in (query, key, value)), plan, mixed, log_mass)


def _backward(kept: Tree, d_mixed: Array) -> tuple[Array, Array, Array, None]:
    queries, key, value, plans, mixed, log_masses = kept
    means = (d_mixed.astype(jnp.float32) * mixed).sum(axis=-1, keepdims=True)

    def of_tile(d_both: Array, tile: Tree) -> tuple[Array, Array]:
        query, plan, cotangent, mean, log_mass = tile

        def add(total: Tree, block: Array, keys: Array, values: Array, scores: Array) -> Tree:
            weights = jnp.exp(scores - log_mass)
            d_scores = weights * (_product("kqh,ksh->kqs", cotangent, values) - mean)
            d_scores = (d_scores * query.shape[-1] ** -0.5).astype(query.dtype)
            d_keys = _product("kqs,kqh->ksh", d_scores, query)
            d_values = _product("kqs,kqh->ksh", weights.astype(cotangent.dtype), cotangent)
            both = _at(total[0], block) + jnp.stack([d_keys, d_values])
            both = jax.lax.dynamic_update_index_in_dim(total[0], both, block, 0)
            return both, total[1] + _product("kqs,ksh->kqh", d_scores, keys)

        return _over_blocks(
            plan, key, value, query, add, (d_both, jnp.zeros(query.shape, jnp.float32))
        )

    zeros = jnp.zeros((len(key), 2, *key.shape[1:]), jnp.float32)
    d_both, d_query = jax.lax.scan(of_tile, zeros, (queries, plans, d_mixed, means, log_masses))
    d_both = d_both.astype(key.dtype)
    return d_query.astype(queries.dtype), d_both[:, 0], d_both[:, 1], None


_attend.defvjp(_forward, _backward)
