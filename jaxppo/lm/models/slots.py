"""The scheduler: which completion each decoding slot works on. It sees one device's share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo.lm.models.cache import KeysAndValues
from jaxppo.types import Array

_TAIL_SHARE, _LEAST_TAIL = 4, 4
_WORTH_SHRINKING = 16


class Layout(NamedTuple):
    """One device's static sizes."""

    rows: int
    slots: int
    group_size: int
    """Rows that start together, and whose prompt is prefilled once."""

    @classmethod
    def of(cls, rows: int, slots: int, group_size: int) -> "Layout":
        slots = min(slots, rows)
        sizes = range(1, min(group_size, slots) + 1)
        return cls(rows, slots, max(n for n in sizes if group_size % n == rows % n == 0))

    @property
    def prompts(self) -> int:
        """The most prompts that start at once."""
        return self.slots // self.group_size

    @property
    def refills(self) -> bool:
        return self.rows > self.slots

    def tail(self, new_tokens: int, can_stop: bool) -> int:
        """Returns the slots in which the last long rows finish, or 0 if they do not move."""
        fewer = max(self.slots // _TAIL_SHARE, _LEAST_TAIL)
        return fewer * (can_stop and new_tokens >= _WORTH_SHRINKING and 2 * fewer <= self.slots)


class Queue(NamedTuple):
    """Every row's prompt, aligned on the left. Empty ones come last."""

    tokens: Array
    lengths: Array
    keys: Array


class Slots(NamedTuple):
    live: Array
    row: Array
    step: Array
    """How many tokens of its completion the slot has sampled or read."""
    token: Array
    """The next input, and its position. The cache has all before it."""
    position: Array
    matched: Array
    """The state of the stop strings."""
    key: Array


class Batch(NamedTuple):
    slots: Slots
    cache: list[KeysAndValues]
    started: Array
    """[1]: how many groups have left the queue."""


def waiting(layout: Layout, batch: Batch, queue: Queue) -> tuple[Array, Array]:
    """Counts the groups that are left, and those that there is room for. Each is [1]."""
    left = (queue.lengths > 0).sum() // layout.group_size - batch.started
    return left, jnp.minimum(left, (~batch.slots.live).sum() // layout.group_size)


def admit(layout: Layout, batch: Batch, queue: Queue) -> tuple[Batch, Array, Array, Array]:
    """Starts as many groups as fit. Also returns the tokens, lengths and sources for a prefill."""
    count, group_size, old = waiting(layout, batch, queue)[1], layout.group_size, batch.slots
    group = jnp.arange(layout.prompts)
    first_row = jnp.where(group < count, (batch.started + group) * group_size, 0)
    # A prompt's last token is its slots' first input.
    lengths = jnp.where(group < count, queue.lengths[first_row] - 1, 0)

    number = jnp.cumsum(~old.live) - 1
    taken = ~old.live & (number < count * group_size)
    row = jnp.where(taken, batch.started * group_size + number, 0)
    position, zeros = queue.lengths[row] - 1, jnp.zeros_like(row)
    new = Slots(taken, row, zeros, queue.tokens[row, position], position, zeros, queue.keys[row])
    slots = jax.tree.map(lambda x, y: jnp.where(taken, x, y), new, old)
    after = Batch(slots, batch.cache, batch.started + count)
    return after, queue.tokens[first_row], lengths, jnp.where(taken, number // group_size, -1)


def shrunk(count: int, batch: Batch) -> Batch:
    """Moves the batch to `count` slots, which must be enough for the live ones."""
    kept = jnp.argsort(~batch.slots.live)[:count]
    slots, cache = jax.tree.map(lambda x: x[kept], (batch.slots, batch.cache))
    return Batch(slots, cache, batch.started)
