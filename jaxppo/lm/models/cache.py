"""The keys and values that decoding reads: a prompt's once, and a completion's in its own slot."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo.lm.models import decoder, parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.packing import Packing, Part
from jaxppo.types import Array, pytree

KeysAndValues = tuple[Array, Array]
"""One layer's, each [rows, kv_heads, columns, head_size]."""

# Finite, because a prompt of one token has nothing in the cache.
_HIDDEN = -1e30


@pytree
class Cached:
    """One layer's view for a decoding step. A prompt has seats for the slots that continue it."""

    prompts: KeysAndValues
    prompt_lengths: Array
    occupants: Array
    """[prompts, seats]: the slot in each seat."""
    seats: Array
    """[slots]: each slot's, counted over all prompts."""
    own: KeysAndValues
    visible: Array
    """[slots, columns]"""
    column: Array
    """All slots write to one, which wraps around, so that a write is a single slice."""
    mesh: AbstractMesh | None = dataclasses.field(metadata={"static": True})
    first_seen: Array | None = None
    """[slots]: the first position within a sliding window."""

    def within(self, window: Array, positions: Array) -> "Cached":
        columns = self.visible.shape[1]
        age = (self.column - jnp.arange(columns)) % columns
        return dataclasses.replace(
            self, visible=self.visible & (age < window), first_seen=positions[:, 0] - window + 1
        )

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        return parallel.on_each_device(Cached._attend, self.mesh)(self, query, key, value)

    def _attend(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), self.column, axis=2)
            for old, new in zip(self.own, (key, value), strict=True)
        )
        slots, kv_heads, _, head_size = keys.shape
        grouped = query.reshape(slots, kv_heads, -1, head_size)
        late, late_mass = _partial(grouped, keys, values, self.visible[:, None])

        (prompts, seats), columns = self.occupants.shape, self.prompts[0].shape[2]
        seated = grouped[self.occupants].swapaxes(1, 2).reshape(prompts, kv_heads, -1, head_size)
        in_prompt = jnp.arange(columns) < self.prompt_lengths[:, None, None]
        if self.first_seen is not None:
            first = self.first_seen[self.occupants].repeat(grouped.shape[2], axis=1)
            in_prompt &= jnp.arange(columns) >= first[:, :, None]
        early, early_mass = (
            x.reshape(prompts, kv_heads, seats, -1, x.shape[-1])[
                self.seats // seats, :, self.seats % seats
            ]
            for x in _partial(seated, *self.prompts, in_prompt)
        )
        mixed = late + jax.nn.sigmoid(early_mass - late_mass) * (early - late)
        return mixed.reshape(query.shape).astype(query.dtype), (keys, values)


@pytree
class Continued:
    """One layer's view for rows that keep their slots, and each stand at a column of their own."""

    prompts: KeysAndValues
    """Each serves as many rows in turn."""
    prompt_lengths: Array
    own: KeysAndValues
    columns: Array
    """[rows, time]: where each input goes. Past the last column, it is dropped."""
    mesh: AbstractMesh | None = dataclasses.field(metadata={"static": True})
    window: Array | None = None

    def within(self, window: Array, positions: Array) -> "Continued":
        return dataclasses.replace(self, window=window)

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        return parallel.on_each_device(Continued._attend, self.mesh)(self, query, key, value)

    def _attend(self, query: Array, key: Array, value: Array) -> tuple[Array, KeysAndValues]:
        rows, _, kv_heads, head_size = key.shape
        keys, values = (
            old.at[jnp.arange(rows)[:, None], :, self.columns].set(new, mode="drop")
            for old, new in zip(self.own, (key, value), strict=True)
        )

        def attend(cache: KeysAndValues, lengths: Array | None) -> list[Array]:
            count, _, size, _ = cache[0].shape
            queries = query.reshape(count, -1, kv_heads, query.shape[2] // kv_heads, head_size)
            places = self.columns.reshape(count, -1, 1).repeat(queries.shape[3], axis=1)
            before = 0 if lengths is None else lengths[:, None, None]
            age = before + places - jnp.arange(size)
            visible = age >= 0 if lengths is None else jnp.arange(size) < before
            if self.window is not None:
                visible &= age < self.window
            grouped = queries.swapaxes(1, 2)
            return [
                x.reshape(*grouped.shape[:-1], -1).swapaxes(1, 2).reshape(*query.shape[:3], -1)
                for x in _partial(jax.lax.collapse(grouped, 2, 4), *cache, visible)
            ]

        late, late_mass = attend((keys, values), None)
        early, early_mass = attend(self.prompts, self.prompt_lengths)
        mixed = late + jax.nn.sigmoid(early_mass - late_mass) * (early - late)
        return mixed.astype(query.dtype), (keys, values)


def _partial(query: Array, keys: Array, values: Array, visible: Array) -> tuple[Array, Array]:
    """Attention over some of the keys, and the log of their weight, by which two are joined."""
    scores = jnp.einsum("bkqh,bksh->bkqs", query, keys, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None], scores * query.shape[-1] ** -0.5, _HIDDEN)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    mass = weights.sum(axis=-1, keepdims=True)
    mixed = jnp.einsum(
        "bkqs,bksh->bkqh", weights.astype(values.dtype), values, preferred_element_type=jnp.float32
    )
    return mixed / mass, peak + jnp.log(mass)


def empty(model: Architecture, rows: int, columns: int) -> list[KeysAndValues]:
    zeros = jnp.zeros((rows, model.kv_heads, columns, model.head_size), model.compute_dtype)
    return [(zeros, zeros)] * model.layers


def prefill(
    model: Architecture,
    params: Params,
    tokens: Array,
    lengths: Array,
    old: list[KeysAndValues],
    budget: int | None,
) -> list[KeysAndValues]:
    """Fills in the prompts whose `lengths` are above 0. `tokens` is [prompts, columns]."""
    mesh = parallel.mesh_of(params)

    def write(cache: Array, computed: Array, slots: Array) -> Array:
        new = computed[jnp.maximum(slots, 0)]
        return jnp.where((slots >= 0)[..., None, None, None, None], new, cache)

    def add(cache: Array, part: Part) -> Array:
        _, computed = decoder.forward_part(model, params, part, packing.unrolls(model.layers))
        return parallel.on_each_device(write, mesh)(cache, computed.swapaxes(0, 1), part.slots)

    packing = Packing.of(tokens, lengths, lengths, budget=budget, mesh=mesh, most_sizes=2)
    shape = *tokens.shape, model.layers, 2, model.kv_heads, model.head_size
    new = packing.fold(add, jax.ShapeDtypeStruct(shape, model.compute_dtype))
    filled = (lengths > 0)[:, None, None, None]

    def merged(layer: int, half: int) -> Array:
        return jnp.where(filled, new[:, :, layer, half].swapaxes(1, 2), old[layer][half])

    return [(merged(layer, 0), merged(layer, 1)) for layer in range(model.layers)]
