"""Attention among packed tokens on an accelerator, whose kernel wants each sequence in its own row.

The sequences are gathered into buckets of padded rows, and the kernel is told their lengths, so it
skips all padding and all later tokens. The backward pass only gathers too: a scatter's atomic adds
would take a third of an update.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxppo._backends import attention
from jaxppo.types import Array, Tree, pytree

# Padding costs no arithmetic, but it is written. So shorter sequences get shorter rows.
_PLACES_PER_SLOT, _SHORTER, _MOST_BUCKETS, _LEAST_LENGTH = 2, 4, 3, 32

BucketShapes = tuple[tuple[int, int], ...]
"""The rows and the length of each of a micro-batch's buckets, from the shortest up."""


def bucket_shapes(rows: int, length: int, slots: int, shortest: int, together: int) -> BucketShapes:
    """Sizes the buckets for a micro-batch of `slots`, and rows of `shortest` to `length` tokens."""
    buckets: list[tuple[int, int]] = []
    while True:
        count = _PLACES_PER_SLOT * slots // (length * together) * together
        buckets.insert(0, (min(count, rows), length + length % 2))  # cuDNN takes no odd one.
        rows, length = rows - count, -(-length // _SHORTER)
        if rows <= 0 or length <= max(shortest, _LEAST_LENGTH) or len(buckets) == _MOST_BUCKETS:
            return tuple(buckets)


class _Bucket(NamedTuple):
    """Padded rows of one length. A place is a row's number times that length, plus a position."""

    slots: Array
    """[rows, length]: the slot at each place, or -1."""
    places: Array
    """[slots]: one of the places that hold each slot, or -1."""
    outputs: Array
    """[slots]: as `places`, but only on the first bucket that has the slot."""


@pytree
class Bucketed:
    """A `View` that unpacks the sequences into buckets by their length."""

    buckets: tuple[_Bucket, ...]
    causal: bool = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, buckets: BucketShapes, size: int, slots: Array, bucket_row: Array, causal: bool
    ) -> "Bucketed":
        """Takes each sequence's `slots`, [rows, length], and its row among the buckets' rows."""
        built, first, covered = [], 0, jnp.zeros(size, bool)
        slots = jnp.pad(slots, [(0, 0), (0, 1)], constant_values=-1)
        for count, length in buckets:
            in_row = (bucket_row == first + jnp.arange(count)[:, None]) & (slots[:, 0] >= 0)
            own = jnp.where(in_row.any(1)[:, None], slots[in_row.argmax(1), :length], -1)
            places = jnp.full(size, -1).at[jnp.where(own >= 0, own, size).ravel()]
            found = places.max(jnp.arange(own.size), mode="drop")
            built.append(_Bucket(own, found, jnp.where(covered, -1, found)))
            first, covered = first + count, covered | (found >= 0)
        return cls(tuple(built), causal, None)

    def __call__(self, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Attends among `[1, slots, heads, head_size]`."""
        pairs = jnp.stack([key, value], axis=2)
        mixed = sum(_attend(self.causal, self.window, x, query[0], pairs[0]) for x in self.buckets)
        return checkpoint_name(mixed, attention.SAVED)[None], pairs

    def within(self, window: int, positions: Array) -> "Bucketed":
        return dataclasses.replace(self, window=window)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(causal: bool, window: int | None, bucket: _Bucket, query: Array, pairs: Array) -> Array:
    """Attends for the slots whose outputs this bucket gives, and returns 0 for the others."""
    mixed = attention.attend_in_rows(*_unpacked(bucket, query, pairs), causal, window)
    return _take(jax.lax.collapse(mixed, 0, 2), bucket.outputs)


def _forward(
    causal: bool, window: int | None, bucket: _Bucket, query: Array, pairs: Array
) -> tuple[Array, Tree]:
    *heads, lengths = _unpacked(bucket, query, pairs)
    attend = functools.partial(
        attention.attend_in_rows, lengths=lengths, causal=causal, window=window
    )
    mixed, pull_back = jax.vjp(attend, *heads)
    kept = jax.tree.map(
        lambda x: checkpoint_name(x, attention.SAVED) if x.dtype != bool else x, pull_back
    )
    return _take(jax.lax.collapse(mixed, 0, 2), bucket.outputs), (bucket, kept)


def _backward(causal: bool, window: int | None, kept: Tree, d_mixed: Array) -> Tree:
    (slots, places, outputs), pull_back = kept
    # A shared token is a query on several rows, of which one counts, and a key on all of them.
    counts = outputs[slots] == jnp.arange(slots.size).reshape(slots.shape)
    d_query, *d_pairs = pull_back(_take(d_mixed, jnp.where(counts, slots, -1)))
    unpacked = jnp.where((slots >= 0)[..., None, None, None], jnp.stack(d_pairs, axis=2), 0)
    if causal and len(slots) > 1:
        same = (slots.T[:, :, None] == slots.T[:, None]).astype(unpacked.dtype)
        unpacked = jnp.einsum("tij,jt...->it...", same, unpacked)
    d_query, unpacked = (jax.lax.collapse(x, 0, 2) for x in (d_query, unpacked))
    return None, _take(d_query, outputs), _take(unpacked, places)


_attend.defvjp(_forward, _backward)


def _unpacked(bucket: _Bucket, query: Array, pairs: Array) -> tuple[Array, Array, Array, Array]:
    """Gathers queries, keys, values and lengths. An empty row gets a token, for its softmax."""
    lengths = jnp.maximum((bucket.slots >= 0).sum(axis=1, dtype=jnp.int32), 1)
    query, key, value = (_take(x, bucket.slots) for x in (query, pairs[:, 0], pairs[:, 1]))
    return query, key, value, lengths


def _take(x: Array, indices: Array) -> Array:
    """Indexes the first axis, and gives 0 for -1."""
    return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
