"""Sequence packing: rows of tokens lie end to end, unpadded, with a common prefix only once.

The rows are sorted, and each takes slots only for what it adds to the row before it. A row goes
into the first micro-batch that has room for it. Each device packs its own rows, and all shapes are
static: the data decide only how many micro-batches there are, and which of a few sizes each has.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._backends import backend, tiled_attention, transformer_tuning
from jaxppo._backends.attention import Dense, View
from jaxppo._backends.bucketed_attention import Bucketed, BucketShapes, bucket_shapes
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture
from jaxppo.types import Array, Tree

# Rows that begin with the same tokens, such as a system message, are sorted side by side.
_PREFIX_TOKENS = 16


class MicroBatch(NamedTuple):
    """The packed tokens that one pass through a model computes. A slot holds one token."""

    tokens: Array
    """[devices, slots]"""
    positions: Array
    view: View
    slots: Array
    """[rows, length]: where each row's token lies among its device's slots, or -1."""


class _Order(NamedTuple):
    """The rows as they are laid out. Slots are numbered on, `capacity` to each micro-batch."""

    tokens: Array
    slots: Array
    """[rows, length], and -1 after a row's end."""
    start: Array
    end: Array
    shared: Array
    """How many tokens a row takes from the one before it."""
    bucket_row: Array
    """The row that it gets in its micro-batch's attention buckets."""
    rank: Array
    """The place of each row that was given."""
    used: Array
    """The slots that each micro-batch fills."""
    distinct: Array
    """The tokens that a row adds, even if it begins a micro-batch and so repeats its prompt."""


def token_budget(chosen: int | None, model: Architecture | None = None) -> int:
    """Returns the most tokens in a micro-batch: the `chosen` number, or the device's default."""
    if chosen or not model:
        return chosen or transformer_tuning.default_budget(None)
    numbers = model.layers * (2 * model.mlp_width + 8 * model.width)
    return transformer_tuning.default_budget(numbers * jnp.dtype(model.compute_dtype).itemsize)


def capacity_for(rows: int, length: int, budget: int | None, together: int = 1) -> int:
    """Returns the slots of a device's largest micro-batch, which holds `together` rows at least."""
    slots = max(min(token_budget(budget), rows * length), together * length)
    return transformer_tuning.padded_size(slots, length)


def aligned(tokens: Array, exists: Array) -> tuple[Array, Array]:
    """Moves the tokens that exist to the left. Also returns where each one went."""
    positions = jnp.cumsum(exists, axis=1) - 1
    return jax.vmap(gathered, (0, 0, None))(tokens, exists, tokens.shape[1]), positions


def gathered(values: Array, chosen: Array, size: int) -> Array:
    """Returns the `chosen` ones of the `values`, in order, and then zeros."""
    # The places are distinct, even for those left out. Under xla_gpu_deterministic_ops, XLA sorts
    # other scatters by a flat index, at which one past a row's end meets the next row's first.
    places = jnp.where(chosen, jnp.cumsum(chosen) - 1, size + jnp.arange(len(chosen)))
    return jnp.zeros(size, values.dtype).at[places].set(values, mode="drop", unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Packing:
    """The assignment of rows to micro-batches. It lives within one trace."""

    order: _Order
    sizes: tuple[int, ...]
    buckets: BucketShapes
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
            budget: slots in a micro-batch, on each device.
            mesh: its devices must share the rows equally.
            most_sizes: of micro-batch, on a CPU. Each is compiled.
            shortest: tokens that every row is expected to have.
            together: so many rows in turn stay in one micro-batch, for a loss that compares them.
            causal: if not, tokens see later ones too, and so rows share none.
        """
        rows, length = tokens.shape
        rows //= parallel.device_count(mesh)
        capacity = capacity_for(rows, length, budget, together)
        smaller = transformer_tuning.smaller_sizes(capacity, rows, length, shortest, most_sizes)
        buckets: BucketShapes = ((rows, length),)
        if not backend.on_cpu():
            buckets = bucket_shapes(rows, length, capacity, shortest, together)
        arrange = functools.partial(_arrange, capacity, buckets, together)
        order = parallel.on_each_device(arrange, mesh)(tokens, lengths, sharable * causal)
        return cls(order, (*smaller, capacity), buckets, causal, mesh)

    @property
    def is_one_micro_batch(self) -> bool:
        """Whether one micro-batch holds the rows even if all are full."""
        return self.sizes[-1] * parallel.device_count(self.mesh) >= self.order.slots.size

    def fold(self, add: Callable[[Tree, MicroBatch], Tree], shapes: Tree) -> Tree:
        """Calls `total = add(total, micro_batch)` for each, from zeros. It has no gradient."""

        def zeros() -> Tree:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        def only(size: int) -> Tree:
            return add(zeros(), self._micro_batch(size, jnp.zeros((), jnp.int32)))

        if self.is_one_micro_batch:  # XLA then drops the zeros.
            branches = [functools.partial(only, size) for size in self.sizes]
            return jax.lax.switch(self._size_classes()[0], branches)
        total = zeros()
        classes = self._size_classes()
        by_size = jnp.argsort(classes)

        def turn(size: int, index: Array, total: Tree) -> Tree:
            return add(total, self._micro_batch(size, by_size[index]))

        # A loop for each size works in place, where a branch on the size would copy `total`.
        for size_class, size in enumerate(self.sizes):
            turns = (classes < size_class).sum(), (classes <= size_class).sum()
            total = jax.lax.fori_loop(*turns, functools.partial(turn, size), total)
        return total

    def real_share(self) -> Array:
        """Returns the distinct tokens as a share of the slots that `fold` computes."""
        each = jnp.array([*self.sizes, 0])[self._size_classes()].sum()
        slots = each * parallel.device_count(self.mesh)
        return self.order.distinct.sum() / jnp.maximum(slots, 1)

    def _size_classes(self) -> Array:
        """Returns each micro-batch's place in `sizes`, or one past the last if it is empty."""
        used = self.order.used.reshape(parallel.device_count(self.mesh), -1).max(axis=0)
        classes = (used[:, None] > jnp.array(self.sizes)).sum(axis=1)
        return jnp.where(used > 0, classes, len(self.sizes))

    def _micro_batch(self, size: int, number: Array) -> MicroBatch:
        lay_out = functools.partial(_lay_out, size, self.buckets, self.causal)
        return parallel.on_each_device(lay_out, self.mesh)(self.order, number * self.sizes[-1])


def _arrange(
    capacity: int,
    buckets: BucketShapes,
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
    # Long rows go first, so that short ones fill the gaps. An accelerator wants them mixed.
    longest = _longest_with(prefix, lengths) if backend.on_cpu() else 0 * lengths
    keys = prefix, -longest, mixed[:, :_PREFIX_TOKENS].sum(axis=1), lengths == 0
    order = jnp.lexsort([key[::together].repeat(together) for key in keys])
    tokens, lengths, sharable = tokens[order], lengths[order], sharable[order]

    most = jnp.minimum(sharable, jnp.roll(lengths, 1)).at[0].set(0)
    same = (tokens == jnp.roll(tokens, 1, axis=0)) & (positions < most[:, None])
    common = jnp.where(same, len(positions), positions).min(axis=1)

    units = lengths.reshape(-1, together), common.reshape(-1, together)
    count = -(-len(lengths) // (capacity // (len(positions) * together) * together))
    placed = _first_fit(count, capacity, buckets, *units)
    index, offset, shared, bucket_row = (x.ravel() for x in placed)
    start, added = index * capacity + offset, lengths - shared
    used = jnp.zeros(count, jnp.int32).at[index].add(added)
    by_index = jnp.argsort(index)
    order, tokens, lengths, start, added, shared, bucket_row = (
        x[by_index] for x in (order, tokens, lengths, start, added, shared, bucket_row)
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
        bucket_row=bucket_row,
        rank=jnp.argsort(order),
        used=used,
        distinct=lengths - common[by_index],
    )


def _longest_with(prefix: Array, lengths: Array) -> Array:
    """Returns, for each row, the length of the longest of those that have its prefix."""
    group = jnp.searchsorted(jnp.sort(prefix), prefix)
    return jnp.zeros_like(lengths).at[group].max(lengths)[group]


def _first_fit(
    count: int,
    capacity: int,
    buckets: BucketShapes,
    lengths: Array,
    common: Array,
) -> tuple[Array, Array, Array, Array]:
    """Returns each row's micro-batch, first slot, shared tokens and row in attention's buckets.

    `lengths` and `common` are [units, the rows that stay together].
    """
    counts, longest = (jnp.array(x) for x in zip(*buckets, strict=True))
    first_rows, together = jnp.cumsum(counts) - counts, lengths.shape[1]

    def place(state: tuple[Array, ...], unit: tuple[Array, Array]) -> tuple[Tree, Tree]:
        (last, used, taken), (length, shared) = state, unit
        follows = jnp.arange(count) == last
        needed = (length - shared).sum() + jnp.where(follows, 0, shared[0])
        free = (taken + together <= counts) & (longest >= length.max())
        fits = (used + needed <= capacity) & free.any(axis=1)
        # A row stays with the one before it if that saves much, and else fills the first gap.
        index = jnp.argmax(fits * (1 + (follows & (4 * shared[0] > length[0]))))
        bucket, shared = jnp.argmax(free[index]), shared.at[0].multiply(index == last)
        added = length - shared
        offset = used[index] + jnp.cumsum(added) - added
        bucket_row = first_rows[bucket] + taken[index, bucket] + jnp.arange(together)
        here = jnp.arange(count) == index
        taken += together * (here[:, None] & (jnp.arange(len(buckets)) == bucket))
        after = index, used + here * needed, taken
        return after, (index.repeat(together), offset, shared, bucket_row)

    zeros = jnp.zeros((count, len(buckets)), jnp.int32)
    return jax.lax.scan(place, (zeros[0, 0], zeros[:, 0], zeros), (lengths, common))[1]


def _lay_out(
    size: int, buckets: BucketShapes, causal: bool, order: _Order, first: Array
) -> MicroBatch:
    slot = first + jnp.arange(size)
    inside = (order.slots >= first) & (order.slots < first + size)
    slots = jnp.where(inside, order.slots - first, -1)
    row = jnp.searchsorted(order.end, slot, side="right", method="compare_all")
    row = jnp.minimum(row, len(slots) - 1)
    real = (order.start[row] <= slot) & (slot < order.end[row])
    position = jnp.where(real, slot - order.start[row] + order.shared[row], 0)
    view: View
    if not backend.on_cpu():
        view = Bucketed.of(buckets, size, slots, order.bucket_row, causal)
    elif causal:
        view = tiled_attention.view_of(slots, row, position)
    else:
        view = Dense(((slot - position)[:, None] == slot - position)[None])
    return MicroBatch(order.tokens[row, position][None], position[None], view, slots[order.rank])
