"""Lays rows of tokens end to end, without padding, and with a common beginning only once.

The rows are sorted, and each takes slots only for what it adds to the row before it. A part is as
many whole rows as fit a budget of slots. Each device packs its own rows, and all shapes are static:
the data decide only how many parts there are, and which of a few sizes each has.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._devices import backend
from jaxppo.lm.models import block_attention, parallel
from jaxppo.lm.models.attention import Tiled
from jaxppo.types import Array, Tree

_CPU_BUDGET, _ACCELERATOR_BUDGET = 1024, 4096
_LEAST_STEP, _LEAST_TILE = 64, 32
_SIZES, _SIZES_FOR_LONG_ROWS = 6, 8
_MOST_UNROLLED = 12
_LEAST_LENGTH_BY_BLOCKS = 256
# Rows that begin with the same tokens, such as a system message, are sorted side by side.
_OPENING = 16


class Part(NamedTuple):
    tokens: Array
    """[tiles, tile]"""
    positions: Array
    view: Tiled
    slots: Array
    """[rows, length]: where each row's token lies among its device's slots, or -1."""


class _Order(NamedTuple):
    """The rows as they are laid out. A slot's number counts `capacity` for each earlier part."""

    tokens: Array
    slots: Array
    """[rows, length], and -1 after a row's end."""
    start: Array
    end: Array
    shared: Array
    """How many tokens a row takes from the one before it."""
    rank: Array
    """The place of each row that was given."""
    used: Array
    """The slots that each part fills."""
    distinct: Array
    """The tokens that a row adds, even if it begins a part and so computes its prompt again."""


def token_budget(chosen: int | None) -> int:
    return chosen or (_CPU_BUDGET if backend.on_cpu() else _ACCELERATOR_BUDGET)


def capacity_for(rows: int, length: int, budget: int | None, together: int = 1) -> int:
    """The slots of the largest part of a device's rows. It holds `together` rows at least."""
    slots = max(min(token_budget(budget), rows * length), together * length)
    return _round_up(slots, 8 if slots < _LEAST_STEP else _least_tile(length))


def tiling(size: int, length: int) -> tuple[int, int]:
    """A tile's slots, and how many slots of earlier tiles it can attend to."""
    if _by_blocks(length):
        return block_attention.TILE, min(length, size)
    least = max(length // 4, _LEAST_TILE)
    tile = next((n for n in range(_round_up(least, 8), size, 8) if size % n == 0), size)
    return (tile, length) if tile + length < size else (size, 0)


def aligned(tokens: Array, exists: Array) -> tuple[Array, Array]:
    """Moves the tokens that exist to the left. Also returns where each one went."""
    positions = jnp.cumsum(exists, axis=1) - 1
    places = jnp.where(exists, positions, tokens.shape[1])
    move = jax.vmap(lambda row, to: jnp.zeros_like(row).at[to].set(row, mode="drop"))
    return move(tokens, places), positions


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lives within one trace."""

    order: _Order
    sizes: tuple[int, ...]
    mesh: AbstractMesh | None

    @classmethod
    def of(
        cls,
        tokens: Array,
        lengths: Array,
        sharable: Array,
        *,
        budget: int | None,
        mesh: AbstractMesh | None,
        most_sizes: int | None = None,
        least: int = 0,
        together: int = 1,
    ) -> "Packing":
        """Packs the first `lengths` of `tokens` [rows, length].

        Args:
            sharable: [rows], how many first tokens a row may have in common with others.
            budget: slots in a part, on each device.
            mesh: its devices must share the rows equally.
            most_sizes: on a CPU. An accelerator's layers are unrolled, and so compile too slowly
                for more than one size.
            least: slots that a row is expected to exceed. Sizes for fewer are not compiled.
            together: so many rows in turn stay in one part, for a loss that compares them.
        """
        rows, length = tokens.shape
        rows //= parallel.device_count(mesh)
        capacity = capacity_for(rows, length, budget, together)
        most_sizes = most_sizes or (_SIZES_FOR_LONG_ROWS if _by_blocks(length) else _SIZES)
        step = max(_round_up(-(-capacity // most_sizes), _least_tile(length)), _LEAST_STEP)
        floor = least * (rows if capacity >= rows * length else 1)
        smaller = [n for n in range(step, capacity, step) if n > floor and backend.on_cpu()]
        arrange = parallel.on_each_device(functools.partial(_arrange, capacity, together), mesh)
        return cls(arrange(tokens, lengths, sharable), (*smaller, capacity), mesh)

    @property
    def is_one_part(self) -> bool:
        """Whatever the data."""
        return self.sizes[-1] * parallel.device_count(self.mesh) >= self.order.slots.size

    def unrolls(self, layers: int) -> bool:
        """Unrolled layers run faster, but each is compiled for each size."""
        return not backend.on_cpu() or layers * len(self.sizes) <= _MOST_UNROLLED

    def fold(self, add: Callable[[Tree, Part], Tree], shapes: Tree) -> Tree:
        """Calls `total = add(total, part)` for each part, from zeros. It has no gradient."""

        def zeros() -> Tree:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        def only(size: int) -> Tree:
            return add(zeros(), self._part(size, jnp.zeros((), jnp.int32)))

        if self.is_one_part:  # XLA then drops the zeros.
            branches = [functools.partial(only, size) for size in self.sizes]
            return jax.lax.switch(self._kinds()[0], branches)
        total = zeros()
        kinds = self._kinds()
        by_size = jnp.argsort(kinds)

        def turn(size: int, index: Array, total: Tree) -> Tree:
            return add(total, self._part(size, by_size[index]))

        # A loop for each size works in place, where a branch on the size would copy `total`.
        for kind, size in enumerate(self.sizes):
            turns = (kinds < kind).sum(), (kinds <= kind).sum()
            total = jax.lax.fori_loop(*turns, functools.partial(turn, size), total)
        return total

    def real_share(self) -> Array:
        """Distinct tokens, as a share of the slots that `fold` computes on all devices."""
        slots = jnp.array([*self.sizes, 0])[self._kinds()].sum() * parallel.device_count(self.mesh)
        return self.order.distinct.sum() / jnp.maximum(slots, 1)

    def _kinds(self) -> Array:
        """Each part's place in `sizes`, or one past the last if it is empty on every device."""
        used = self.order.used.reshape(parallel.device_count(self.mesh), -1).max(axis=0)
        kinds = (used[:, None] > jnp.array(self.sizes)).sum(axis=1)
        return jnp.where(used > 0, kinds, len(self.sizes))

    def _part(self, size: int, number: Array) -> Part:
        cut = parallel.on_each_device(functools.partial(_cut, size), self.mesh)
        return cut(self.order, number * self.sizes[-1])


def _arrange(
    capacity: int, together: int, tokens: Array, lengths: Array, sharable: Array
) -> _Order:
    positions = jnp.arange(tokens.shape[1])
    sharable = jnp.minimum(sharable, lengths)
    # A poor hash costs only speed, because neighbours are then compared token by token.
    mixed = (tokens + 1).astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + positions.astype(jnp.uint32)
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
    mixed = jnp.where(positions < sharable[:, None], mixed ^ (mixed >> 13), 0)
    keys = mixed.sum(axis=1), mixed[:, :_OPENING].sum(axis=1), lengths == 0
    order = jnp.lexsort([key[::together].repeat(together) for key in keys])
    tokens, lengths, sharable = tokens[order], lengths[order], sharable[order]

    most = jnp.minimum(sharable, jnp.roll(lengths, 1)).at[0].set(0)
    same = (tokens == jnp.roll(tokens, 1, axis=0)) & (positions < most[:, None])
    common = jnp.where(same, len(positions), positions).min(axis=1)

    def place(state: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[Tree, Tree]:
        (part, used), (length, shared, needed) = state, row
        fits = used + needed <= capacity
        part, used, shared = part + ~fits, used * fits, shared * fits
        return (part, used + length - shared), (part, used, shared)

    zero = jnp.zeros((), jnp.int32)
    # The first of the rows that stay together asks for the room of all.
    needed = (
        jnp.zeros_like(lengths).at[::together].set((lengths - common).reshape(-1, together).sum(1))
    )
    _, (part, offset, shared) = jax.lax.scan(place, (zero, zero), (lengths, common, needed))
    start, added = part * capacity + offset, lengths - shared
    exists = positions < lengths[:, None]
    own = exists & (positions >= shared[:, None])
    # Slots rise with the rows, so a shared token's is the highest so far at its position.
    slots = jax.lax.cummax(jnp.where(own, (start - shared)[:, None] + positions, -1))
    return _Order(
        tokens=tokens,
        slots=jnp.where(exists, slots, -1),
        start=start,
        end=start + added,
        shared=shared,
        rank=jnp.argsort(order),
        used=jnp.zeros_like(added).at[part].add(added),
        distinct=lengths - common,
    )


def _cut(size: int, order: _Order, first: Array) -> Part:
    rows, length = order.slots.shape
    tile, reach = tiling(size, length)
    slot = jnp.arange(size).reshape(-1, tile)
    slots = jnp.where(
        (order.slots >= first) & (order.slots < first + size), order.slots - first, -1
    )
    row = jnp.searchsorted(order.end, first + slot, side="right", method="compare_all")
    row = jnp.minimum(row, rows - 1)
    real = (order.start[row] <= first + slot) & (first + slot < order.end[row])
    position = jnp.where(real, first + slot - order.start[row] + order.shared[row], 0)

    # What a token sees before its tile, the tile's first token sees too.
    earlier = jnp.where(jnp.arange(reach) < position[:, :1], slots[row[:, 0], :reach], -1)
    sees_earlier = (slots[row, :reach] == earlier[:, None]) & (earlier[:, None] >= 0)
    sees_near = slots[row[:, :, None], position[:, None]] == slot[:, None]
    # Padding sees itself, because a softmax over nothing is NaN.
    sees_near = (sees_near & jnp.tri(tile, dtype=bool)) | jnp.eye(tile, dtype=bool)
    visible = jnp.concatenate([sees_earlier, sees_near], axis=2)
    view = Tiled(jnp.maximum(earlier, 0), visible, _by_blocks(length))
    return Part(order.tokens[row, position], position, view, slots[order.rank])


def _by_blocks(length: int) -> bool:
    return backend.on_cpu() and length >= _LEAST_LENGTH_BY_BLOCKS


def _least_tile(length: int) -> int:
    return block_attention.TILE if _by_blocks(length) else _LEAST_TILE


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
