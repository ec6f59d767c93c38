"""Lays rows of tokens end to end, without padding, and with a common beginning only once.

The rows are sorted, and each takes slots only for what it adds to the row before it. A row goes
into the first part that has room for it. Each device packs its own rows, and all shapes are static:
the data decide only how many parts there are, and which of a few sizes each has.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._backends import backend
from jaxppo.lm.models import lines, parallel, tiles
from jaxppo.lm.models.architecture import Architecture
from jaxppo.lm.models.attention import Dense, View
from jaxppo.types import Array, Tree

_CPU_BUDGET, _ACCELERATOR_BUDGET, _LARGEST_BUDGET = 1024, 4096, 12_288
# Each part costs a pass over the gradient, so a small model's are as large as this allows.
_KEPT_BYTES = 8 * 10**9
# By the times of three sizes on an H200, for a model of 0.5B.
_TOKENS_A_PART_COSTS, _BUDGET_STEP = 1024, 128
_LEAST_STEP = 64
_SIZES, _SIZES_FOR_LONG_ROWS = 4, 8
# Rows that begin with the same tokens, such as a system message, are sorted side by side.
_OPENING = 16


class Part(NamedTuple):
    tokens: Array
    """[devices, slots]"""
    positions: Array
    view: View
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
    line: Array
    """The row's among those of its part."""
    rank: Array
    """The place of each row that was given."""
    used: Array
    """The slots that each part fills."""
    distinct: Array
    """The tokens that a row adds, even if it begins a part and so computes its prompt again."""


def token_budget(chosen: int | None, model: Architecture | None = None) -> int:
    if chosen or backend.on_cpu() or not model:
        return chosen or (_CPU_BUDGET if backend.on_cpu() else _ACCELERATOR_BUDGET)
    numbers = model.layers * (2 * model.mlp_width + 8 * model.width)
    fitting = _KEPT_BYTES // (numbers * jnp.dtype(model.compute_dtype).itemsize)
    return min(max(fitting // 512 * 512, _ACCELERATOR_BUDGET), _LARGEST_BUDGET)


def even_budget(most: int, totals: Sequence[float], gap: int) -> int:
    """The size of part, up to `most`, that is quickest for batches of such `totals` of tokens.

    An accelerator has one size, and computes a part's empty slots too. Where there are several
    parts, whole rows leave a `gap` of those in each.
    """
    if backend.on_cpu() or gap + _BUDGET_STEP >= most:
        return most

    def cost(size: int) -> int:
        parts = sum(1 if x <= size else math.ceil(x / (size - gap)) for x in totals)
        return parts * (size + _TOKENS_A_PART_COSTS)

    return min(range(most, gap, -_BUDGET_STEP), key=cost)


def capacity_for(rows: int, length: int, budget: int | None, together: int = 1) -> int:
    """The slots of the largest part of a device's rows. It holds `together` rows at least."""
    slots = max(min(token_budget(budget), rows * length), together * length)
    return _round_up(slots, 8 if slots < _LEAST_STEP else tiles.least_tile(length))


def aligned(tokens: Array, exists: Array) -> tuple[Array, Array]:
    """Moves the tokens that exist to the left. Also returns where each one went."""
    positions = jnp.cumsum(exists, axis=1) - 1
    return jax.vmap(gathered, (0, 0, None))(tokens, exists, tokens.shape[1]), positions


def gathered(values: Array, chosen: Array, size: int) -> Array:
    """The `chosen` ones of the `values`, in order, and then zeros."""
    # The places are distinct, even for those left out. Under xla_gpu_deterministic_ops, XLA sorts
    # other scatters by a flat index, at which one past a row's end meets the next row's first.
    places = jnp.where(chosen, jnp.cumsum(chosen) - 1, size + jnp.arange(len(chosen)))
    return jnp.zeros(size, values.dtype).at[places].set(values, mode="drop", unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lives within one trace."""

    order: _Order
    sizes: tuple[int, ...]
    shelves: lines.Shelves
    causal: bool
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
        shortest: int = 0,
        together: int = 1,
        causal: bool = True,
    ) -> "Packing":
        """Packs the first `lengths` of `tokens` [rows, length].

        Args:
            sharable: [rows], how many first tokens a row may have in common with others.
            budget: slots in a part, on each device.
            mesh: its devices must share the rows equally.
            most_sizes: of part, on a CPU. Each is compiled.
            shortest: tokens that every row is expected to have.
            together: so many rows in turn stay in one part, for a loss that compares them.
            causal: if not, tokens see later ones too, and so rows share none.
        """
        rows, length = tokens.shape
        rows //= parallel.device_count(mesh)
        capacity = capacity_for(rows, length, budget, together)
        if backend.on_cpu():
            tile = tiles.least_tile(length)
            most_sizes = most_sizes or (_SIZES_FOR_LONG_ROWS if tile == tiles.TILE else _SIZES)
            step = _round_up(-(-capacity // most_sizes), max(tile, _LEAST_STEP))
            floor = shortest * (rows if capacity >= rows * length else 1)
            smaller = [n for n in range(step, capacity, step) if n > floor]
            shelves: lines.Shelves = ((rows, length),)
        else:
            smaller, shelves = [], lines.shelves_for(rows, length, capacity, shortest, together)
        arrange = functools.partial(_arrange, capacity, shelves, together)
        order = parallel.on_each_device(arrange, mesh)(tokens, lengths, sharable * causal)
        return cls(order, (*smaller, capacity), shelves, causal, mesh)

    @property
    def is_one_part(self) -> bool:
        """Whether one part holds the rows even if all are full."""
        return self.sizes[-1] * parallel.device_count(self.mesh) >= self.order.slots.size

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
        cut = functools.partial(_cut, size, self.shelves, self.causal)
        return parallel.on_each_device(cut, self.mesh)(self.order, number * self.sizes[-1])


def _arrange(
    capacity: int,
    shelves: lines.Shelves,
    together: int,
    tokens: Array,
    lengths: Array,
    sharable: Array,
) -> _Order:
    positions = jnp.arange(tokens.shape[1])
    sharable = jnp.minimum(sharable, lengths)
    # A poor hash costs only speed, because neighbours are then compared token by token.
    mixed = (tokens + 1).astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + positions.astype(jnp.uint32)
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
    mixed = jnp.where(positions < sharable[:, None], mixed ^ (mixed >> 13), 0)
    prefix = mixed.sum(axis=1)
    # Long rows go first, so that short ones fill the gaps. An accelerator's lines want them mixed.
    longest = _longest_with(prefix, lengths) if backend.on_cpu() else 0 * lengths
    keys = prefix, -longest, mixed[:, :_OPENING].sum(axis=1), lengths == 0
    order = jnp.lexsort([key[::together].repeat(together) for key in keys])
    tokens, lengths, sharable = tokens[order], lengths[order], sharable[order]

    most = jnp.minimum(sharable, jnp.roll(lengths, 1)).at[0].set(0)
    same = (tokens == jnp.roll(tokens, 1, axis=0)) & (positions < most[:, None])
    common = jnp.where(same, len(positions), positions).min(axis=1)

    units = lengths.reshape(-1, together), common.reshape(-1, together)
    parts = -(-len(lengths) // (capacity // (len(positions) * together) * together))
    part, offset, shared, line = (x.ravel() for x in _first_fit(parts, capacity, shelves, *units))
    start, added = part * capacity + offset, lengths - shared
    used = jnp.zeros(parts, jnp.int32).at[part].add(added)
    by_part = jnp.argsort(part)
    order, tokens, lengths, start, added, shared, line = (
        x[by_part] for x in (order, tokens, lengths, start, added, shared, line)
    )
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
        line=line,
        rank=jnp.argsort(order),
        used=used,
        distinct=lengths - common[by_part],
    )


def _longest_with(prefix: Array, lengths: Array) -> Array:
    """For each row, the longest of those that have its prefix."""
    group = jnp.searchsorted(jnp.sort(prefix), prefix)
    return jnp.zeros_like(lengths).at[group].max(lengths)[group]


def _first_fit(
    parts: int, capacity: int, shelves: lines.Shelves, lengths: Array, common: Array
) -> tuple[Array, Array, Array, Array]:
    """Each row's part, its first slot there, the tokens that it shares, and its line.

    `lengths` and `common` are [units, the rows that stay together].
    """
    counts, longest = (jnp.array(x) for x in zip(*shelves, strict=True))
    first_lines, together = jnp.cumsum(counts) - counts, lengths.shape[1]

    def place(state: tuple[Array, ...], unit: tuple[Array, Array]) -> tuple[Tree, Tree]:
        (last, used, taken), (length, shared) = state, unit
        follows = jnp.arange(parts) == last
        needed = (length - shared).sum() + jnp.where(follows, 0, shared[0])
        free = (taken + together <= counts) & (longest >= length.max())
        fits = (used + needed <= capacity) & free.any(axis=1)
        # A row stays with the one before it if that saves much, and else fills the first gap.
        part = jnp.argmax(fits * (1 + (follows & (4 * shared[0] > length[0]))))
        shelf, shared = jnp.argmax(free[part]), shared.at[0].multiply(part == last)
        added = length - shared
        offset = used[part] + jnp.cumsum(added) - added
        line = first_lines[shelf] + taken[part, shelf] + jnp.arange(together)
        here = jnp.arange(parts) == part
        taken += together * (here[:, None] & (jnp.arange(len(shelves)) == shelf))
        return (part, used + here * needed, taken), (part.repeat(together), offset, shared, line)

    zeros = jnp.zeros((parts, len(shelves)), jnp.int32)
    return jax.lax.scan(place, (zeros[0, 0], zeros[:, 0], zeros), (lengths, common))[1]


def _cut(size: int, shelves: lines.Shelves, causal: bool, order: _Order, first: Array) -> Part:
    slot = first + jnp.arange(size)
    inside = (order.slots >= first) & (order.slots < first + size)
    slots = jnp.where(inside, order.slots - first, -1)
    row = jnp.searchsorted(order.end, slot, side="right", method="compare_all")
    row = jnp.minimum(row, len(slots) - 1)
    real = (order.start[row] <= slot) & (slot < order.end[row])
    position = jnp.where(real, slot - order.start[row] + order.shared[row], 0)
    view: View
    if not backend.on_cpu():
        view = lines.Lines.of(shelves, size, slots, order.line, causal)
    elif causal:
        view = tiles.view_of(slots, row, position)
    else:
        view = Dense(((slot - position)[:, None] == slot - position)[None])
    return Part(order.tokens[row, position][None], position[None], view, slots[order.rank])


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
