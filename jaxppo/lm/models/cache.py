"""The KV cache. Each slot has its own keys and values, in the order of their positions.

A layer with a sliding window has only that many columns, and keeps position `p` in `p % window`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._backends import attention
from jaxppo.lm.models import parallel, transformer
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.packing import MicroBatch, Packing
from jaxppo.types import Array, pytree

KeysAndValues = tuple[Array, Array]
"""One layer's, each [slots, kv_heads, columns, head_size]."""


@pytree
class Cached:
    """A `View` of one layer's cache, for the next tokens of each slot."""

    cache: KeysAndValues
    start: Array
    """[slots]: the first token's position."""
    count: Array | None
    """[slots]: how many of the tokens are real. None: there is one, and it is."""
    mesh: AbstractMesh | None = dataclasses.field(metadata={"static": True})

    def within(self, window: int, positions: Array) -> "Cached":
        """Changes nothing, because the cache holds no more than its window."""
        return self

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        attend = Cached._attend_one if self.count is None else Cached._attend_several
        return parallel.on_each_device(attend, self.mesh)(self, query, key, value)

    def _attend_one(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        columns = self.cache[0].shape[2]
        cache = self._written(self.start[:, None] % columns, key, value)
        filled = jnp.minimum(self.start + 1, columns)
        return attention.attend_to_cache(query, *cache, filled), cache

    def _attend_several(self, query: Array, *new: Array) -> tuple[Array, KeysAndValues]:
        """Reads the cache before it is written, because later tokens may push earlier ones out."""
        assert self.count is not None
        columns, start = self.cache[0].shape[2], self.start[:, None]
        positions, end = start + jnp.arange(query.shape[1]), start + self.count[:, None]
        held = jnp.concatenate([_positions_held(self.start, columns), positions], axis=1)[:, None]
        age = positions[:, :, None] - held
        keys, values = (
            jnp.concatenate([old, x.swapaxes(1, 2)], axis=2)
            for old, x in zip(self.cache, new, strict=True)
        )
        mixed = attention.attend(query, keys, values, (held >= 0) & (age >= 0) & (age < columns))
        stays = (positions < end) & (positions >= end - columns)
        places = jnp.where(stays, positions % columns, columns + jnp.arange(query.shape[1]))
        return mixed, self._written(places, *new)

    def _written(self, columns: Array, *new: Array) -> KeysAndValues:
        """Writes at `columns` [slots, time]. A token whose column does not exist is dropped."""
        slots = jnp.arange(len(columns))[:, None, None]
        at = slots, jnp.arange(new[0].shape[2]), columns[..., None]
        keys, values = (
            old.at[at].set(x, mode="drop", unique_indices=True)
            for old, x in zip(self.cache, new, strict=True)
        )
        return keys, values


def columns_of(model: Architecture, length: int) -> list[int]:
    """Returns the size of each layer's cache, for rows of up to `length` positions."""
    return [min(model.kinds[kind].window or length, length) for kind in model.layer_kinds]


def empty(model: Architecture, slots: int, length: int) -> list[KeysAndValues]:
    def zeros(columns: int) -> Array:
        return jnp.zeros((slots, model.kv_heads, columns, model.head_size), model.compute_dtype)

    return [(zeros(columns), zeros(columns)) for columns in columns_of(model, length)]


def prefill(
    model: Architecture,
    params: Params,
    tokens: Array,
    lengths: Array,
    sources: Array,
    old: list[KeysAndValues],
    budget: int | None,
) -> list[KeysAndValues]:
    """Computes the keys and values of the prompts' first `lengths` tokens, for their slots.

    `sources` is [slots]: the prompt that each one takes, among its device's, or -1 for none.
    """
    mesh = parallel.mesh_of(params)

    def by_prompt(total: Array, by_slot: Array, slots: Array) -> Array:
        new = by_slot[0][:, jnp.maximum(slots, 0)].swapaxes(0, 1)
        return jnp.where((slots >= 0)[:, None, :, None, None, None], new, total)

    def add(total: Array, batch: MicroBatch) -> Array:
        _, kept = transformer.forward(model, params, batch.tokens, batch.positions, batch.view)
        return parallel.on_each_device(by_prompt, mesh)(total, kept.swapaxes(0, 1), batch.slots)

    packing = Packing.of(tokens, lengths, lengths, budget=budget, mesh=mesh, most_sizes=2)
    shape = len(tokens), model.layers, tokens.shape[1], 2, model.kv_heads, model.head_size
    new = packing.fold(add, jax.ShapeDtypeStruct(shape, model.compute_dtype))
    copy = parallel.on_each_device(_copy_prompts, mesh)
    return [copy(x, new[:, layer], lengths, sources) for layer, x in enumerate(old)]


@jax.jit
def _copy_prompts(old: KeysAndValues, new: Array, lengths: Array, sources: Array) -> KeysAndValues:
    """Copies `new` [prompts, positions, 2, kv_heads, head_size] into the slots."""
    columns = old[0].shape[2]
    if new.shape[1] > columns:
        held = jnp.maximum(_positions_held(lengths, columns), 0)
        new = jnp.take_along_axis(new, held[..., None, None, None], axis=1)

    def copied(cache: Array, prompts: Array) -> Array:
        own = prompts.swapaxes(1, 2)[jnp.maximum(sources, 0)]
        own = jnp.where((sources >= 0)[:, None, None, None], own, cache[:, :, : own.shape[2]])
        return jax.lax.dynamic_update_slice_in_dim(cache, own, 0, axis=2)

    return copied(old[0], new[:, :, 0]), copied(old[1], new[:, :, 1])


def _positions_held(lengths: Array, columns: int) -> Array:
    """Returns the position in each column, [slots, columns], or below 0 if it is empty."""
    last = lengths[:, None] - 1
    return last - (last - jnp.arange(columns)) % columns
