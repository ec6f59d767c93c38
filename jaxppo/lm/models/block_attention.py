"""Attention among packed slots on a CPU, over only the blocks of keys that a tile can see.

Most rows are far shorter than the longest. A loop whose length the data decide costs a CPU
nothing, so each tile stops at its own row's beginning. The softmax is joined block by block, as in
FlashAttention (Dao et al. 2022, arXiv:2205.14135).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxppo.types import Array, Tree

TILE = 64
KEPT = "attended"
"""Names its inputs and results. If the backward pass is given them, it repeats no product."""
_HIDDEN = -1e30

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Plan(NamedTuple):
    """For each tile. Its own block is its first, so that every query starts with a key."""

    blocks: Array
    slots: Array
    """[tiles, blocks, TILE]"""
    visible: Array
    """[tiles, blocks, TILE, TILE]"""


def attend(query: Array, key: Array, value: Array, earlier: Array, visible: Array) -> Array:
    """Takes `[tiles, TILE, heads, head_size]`, and the two arrays of a `Tiled` view."""
    by_head = query.reshape(*key.shape[:3], -1, query.shape[3]).transpose(0, 2, 3, 1, 4)
    flat = (jax.lax.collapse(x, 0, 2) for x in (key, value))
    mixed = _attend(jax.lax.collapse(by_head, 2, 4), *flat, _plan(earlier, visible))
    return mixed.reshape(by_head.shape).transpose(0, 3, 1, 2, 4).reshape(query.shape)


def _plan(earlier: Array, visible: Array) -> _Plan:
    tiles, spare = len(earlier), -earlier.shape[1] % TILE
    own = jnp.arange(tiles * TILE).reshape(tiles, TILE)
    slots = jnp.pad(jnp.concatenate([own, earlier], axis=1), [(0, 0), (0, spare)])
    visible = jnp.pad(jnp.roll(visible, TILE, axis=2), [(0, 0), (0, 0), (0, spare)])
    visible = visible.reshape(tiles, TILE, -1, TILE).swapaxes(1, 2)
    needed = (visible.any(axis=(2, 3)) * (1 + jnp.arange(visible.shape[1]))).max(axis=1)
    return _Plan(needed, slots.reshape(tiles, -1, TILE), visible)


def _over_blocks(
    plan: _Plan, key: Array, value: Array, query: Array, add: Callable, start: Tree
) -> Tree:
    """Calls `add(total, slots, keys, values, scores)` for each block of one tile."""

    def turn(block: Array, total: Tree) -> Tree:
        slots, visible = plan.slots[block], plan.visible[block]
        keys, values = (
            x.at[slots].get(mode="promise_in_bounds").swapaxes(0, 1) for x in (key, value)
        )
        scores = _product("kqh,ksh->kqs", query, keys) * query.shape[-1] ** -0.5
        by_head = scores.reshape(-1, TILE, TILE)
        scores = jnp.where(visible, by_head, _HIDDEN).reshape(scores.shape)
        return add(total, slots, keys, values, scores)

    return jax.lax.fori_loop(0, plan.blocks, turn, start)


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, plan: _Plan) -> Array:
    """`query` is [tiles, kv_heads, its heads * TILE, head_size]."""
    return _forward(query, key, value, plan)[0]


def _forward(query: Array, key: Array, value: Array, plan: _Plan) -> tuple[Array, Tree]:
    def add(total: Tree, _: Array, keys: Array, values: Array, scores: Array) -> Tree:
        mixed, mass, old_peak = total
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        new = _product("kqs,ksh->kqh", weights.astype(values.dtype), values)
        return fade * mixed + new, fade * mass + weights.sum(axis=-1, keepdims=True), peak

    def of_tile(tile: tuple[Array, _Plan]) -> tuple[Array, Array]:
        zeros = jnp.zeros(tile[0].shape, jnp.float32)
        start = zeros, zeros[..., :1], zeros[..., :1] + _HIDDEN
        mixed, mass, peak = _over_blocks(tile[1], key, value, tile[0], add, start)
        return (mixed / mass).astype(query.dtype), peak + jnp.log(mass)

    mixed, log_mass = (checkpoint_name(x, KEPT) for x in jax.lax.map(of_tile, (query, plan)))
    return mixed, (*(checkpoint_name(x, KEPT) for x in (query, key, value)), plan, mixed, log_mass)


def _backward(kept: Tree, d_mixed: Array) -> tuple[Array, Array, Array, None]:
    queries, key, value, plans, mixed, log_masses = kept
    means = (d_mixed.astype(jnp.float32) * mixed).sum(axis=-1, keepdims=True)

    def of_tile(d_both: Array, tile: Tree) -> tuple[Array, Array]:
        query, plan, slope, mean, log_mass = tile

        def add(total: Tree, slots: Array, keys: Array, values: Array, scores: Array) -> Tree:
            weights = jnp.exp(scores - log_mass)
            d_scores = weights * (_product("kqh,ksh->kqs", slope, values) - mean)
            d_scores = (d_scores * query.shape[-1] ** -0.5).astype(query.dtype)
            d_keys = _product("kqs,kqh->skh", d_scores, query)
            d_values = _product("kqs,kqh->skh", weights.astype(slope.dtype), slope)
            both = (
                total[0].at[slots].add(jnp.stack([d_keys, d_values], 1), mode="promise_in_bounds")
            )
            return both, total[1] + _product("kqs,ksh->kqh", d_scores, keys)

        return _over_blocks(
            plan, key, value, query, add, (d_both, jnp.zeros(query.shape, jnp.float32))
        )

    zeros = jnp.zeros((len(key), 2, *key.shape[1:]), jnp.float32)
    d_both, d_query = jax.lax.scan(of_tile, zeros, (queries, plans, d_mixed, means, log_masses))
    d_both = d_both.astype(key.dtype)
    return d_query.astype(queries.dtype), d_both[:, 0], d_both[:, 1], None


_attend.defvjp(_forward, _backward)
