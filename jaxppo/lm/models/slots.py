"""Which completion each slot of a decoding batch works on. The functions see one device's part."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo.lm.models.cache import KeysAndValues
from jaxppo.types import Array, Tree

_LEAST_SLOTS = 4
_LEAST_COLUMNS = 32
_WORTH_SHRINKING = 16


class Layout(NamedTuple):
    """One device's static sizes."""

    rows: int
    slots: int
    seats: int
    """Rows that start together, and share a prompt's keys and values."""

    @classmethod
    def of(cls, rows: int, slots: int, group_size: int) -> "Layout":
        slots = min(slots, rows)
        sizes = range(1, min(group_size, slots) + 1)
        return cls(rows, slots, max(n for n in sizes if group_size % n == rows % n == 0))

    @property
    def prompts(self) -> int:
        """In the cache at once. The spare ones are for groups of which a few rows run long."""
        return min(self.rows // self.seats, self.slots, 2 * (self.slots // self.seats))

    @property
    def refills(self) -> bool:
        return self.rows > self.slots

    def stages(self, new_tokens: int, can_stop: bool) -> list[tuple[int, int]]:
        """The slots and the columns of the cache, as they grow and then shrink."""
        short = [n for n in (new_tokens // 4, new_tokens // 2) if n >= _LEAST_COLUMNS]
        half, least = self.slots // 2, max(self.slots // 8, _LEAST_SLOTS)
        fewer = [n for n in dict.fromkeys([half, least]) if least <= n <= half]
        return [
            *((self.slots, n) for n in short if not self.refills),
            (self.slots, new_tokens),
            *((n, new_tokens) for n in fewer if can_stop and new_tokens >= _WORTH_SHRINKING),
        ]


class Queue(NamedTuple):
    """Every row's prompt, aligned on the left. Empty ones come last."""

    tokens: Array
    lengths: Array
    keys: Array


class Slots(NamedTuple):
    live: Array
    row: Array
    seat: Array
    step: Array
    """How many tokens the row has."""
    token: Array
    """The next input, and its position."""
    position: Array
    matched: Array
    """The state of the stop strings."""
    key: Array
    cache: list[KeysAndValues]


class Prompts(NamedTuple):
    lengths: Array
    """In the cache, which lacks the last token: that is a slot's first input."""
    cache: list[KeysAndValues]


class Batch(NamedTuple):
    slots: Slots
    prompts: Prompts
    started: Array
    """[1]: how many groups have left the queue."""


def waiting(layout: Layout, batch: Batch, queue: Queue) -> tuple[Array, Array]:
    """How many groups are left, and how many of them there is room for. Each is [1]."""
    left = (queue.lengths > 0).sum() // layout.seats - batch.started
    room = jnp.minimum((~batch.slots.live).sum() // layout.seats, (~_in_use(layout, batch)).sum())
    return left, jnp.minimum(left, room)


def admit(layout: Layout, batch: Batch, queue: Queue) -> tuple[Batch, Array, Array]:
    """Starts as many groups as fit. Also returns the tokens and lengths that want a prefill."""
    count, seats, old = waiting(layout, batch, queue)[1], layout.seats, batch.slots
    unused = ~_in_use(layout, batch)
    group = jnp.cumsum(unused) - 1
    filling = unused & (group < count)
    first_row = jnp.where(filling, (batch.started + group) * seats, 0)
    lengths = jnp.where(filling, queue.lengths[first_row] - 1, 0)
    prompts = batch.prompts._replace(lengths=jnp.where(filling, lengths, batch.prompts.lengths))

    number = jnp.cumsum(~old.live) - 1
    taken = ~old.live & (number < count * seats)
    row = jnp.where(taken, batch.started * seats + number, 0)
    position = queue.lengths[row] - 1
    new: dict[str, Tree] = {
        "live": taken,
        "row": row,
        "seat": jnp.argsort(~unused)[number // seats] * seats + number % seats,
        "step": jnp.zeros_like(row),
        "token": queue.tokens[row, position],
        "position": position,
        "matched": jnp.zeros_like(row),
        "key": queue.keys[row],
    }
    new = {name: jnp.where(taken, x, getattr(old, name)) for name, x in new.items()}
    slots = old._replace(**new)
    return Batch(slots, prompts, batch.started + count), queue.tokens[first_row], lengths


def occupants(layout: Layout, batch: Batch) -> Array:
    """[prompts, seats]: the slot in each seat, or any slot if it is empty."""
    slots, size = batch.slots, len(batch.prompts.lengths) * layout.seats
    seated = jnp.zeros(size, jnp.int32).at[jnp.where(slots.live, slots.seat, size)]
    return seated.set(jnp.arange(len(slots.live)), mode="drop").reshape(-1, layout.seats)


def resized(layout: Layout, count: int, columns: int, batch: Batch) -> Batch:
    """With a longer cache, or with fewer slots, which must be enough for the live ones."""
    slots, prompts, _ = batch
    if count == len(slots.live):
        more = [(0, 0), (0, 0), (0, columns - slots.cache[0][0].shape[2]), (0, 0)]
        cache = jax.tree.map(lambda x: jnp.pad(x, more), slots.cache)
        return batch._replace(slots=slots._replace(cache=cache))
    if len(prompts.lengths) > count:
        order = jnp.argsort(~_in_use(layout, batch))
        prompts = jax.tree.map(lambda x: x[order[:count]], prompts)
        prompt = jnp.argsort(order)[slots.seat // layout.seats]
        seat = prompt * layout.seats + slots.seat % layout.seats
        slots = slots._replace(seat=jnp.where(slots.live, seat, 0))
    kept = jnp.argsort(~slots.live)[:count]
    return batch._replace(slots=jax.tree.map(lambda x: x[kept], slots), prompts=prompts)


def _in_use(layout: Layout, batch: Batch) -> Array:
    none = jnp.zeros(len(batch.prompts.lengths), jnp.int32)
    return none.at[batch.slots.seat // layout.seats].add(batch.slots.live.astype(jnp.int32)) > 0
