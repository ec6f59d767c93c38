"""The database as arrays. Each value has a bit for each record, so a search is a few ANDs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.dialogue._acts import ActLayout, all_acts
from jaxppo.dialogue._database import Record, fold, minutes
from jaxppo.dialogue._domains import Domain
from jaxppo.dialogue._town import clock
from jaxppo.types import Array

# Values are numbered across all slots. Every record meets these two.
UNKNOWN, DONT_CARE = 0, 1
NO_RECORD = -1

_WORD = 32
_DAY = 24 * 60
_TIME_STEP = 15
_TIMES = range(0, _DAY + 1, _TIME_STEP)


class Index(NamedTuple):
    meets: Any
    """`[values, words]`: the records of its own domain that meet each value."""
    everything: Any
    """`[domains, words]`"""
    sizes: Any
    """`[domains]`"""
    first_value: Any
    """`[domains, slots]`"""
    value_count: Any
    """`[domains, slots]`"""
    action_bit: Any
    """`[domains, system acts]`: each act's place in the action, or -1."""


class IndexedDatabase(NamedTuple):
    arrays: Index
    texts: list[str | None]
    """Each value in words."""
    record_values: list[np.ndarray]
    """For each domain, `[records, constraints]`: the tightest value that a record meets."""


def build_index(domains: Sequence[Domain], records: Sequence[list[Record]]) -> IndexedDatabase:
    layout, bits = ActLayout.of(domains), {act: i for i, act in enumerate(all_acts(domains))}
    sizes = np.array([len(table) for table in records], np.int32)
    positions = np.arange(-(-sizes.max() // _WORD) * _WORD)

    def packed(flags: np.ndarray) -> np.ndarray:
        return np.packbits(np.pad(flags, (0, len(positions) - len(flags))), bitorder="little")

    texts: list[str | None] = [None, None]
    meets = [packed(positions >= 0)] * len(texts)
    first, count = np.zeros((2, len(domains), layout.slots), np.int32)
    record_values = []
    for d, (domain, table) in enumerate(zip(domains, records, strict=True)):
        record_values.append(np.full((len(table), len(domain.constraints)), UNKNOWN))
        for s, slot in enumerate(layout.slot_names(domain)):
            if slot in domain.constraints:
                names, own = _column(domain, slot, table)
                record_values[d][:, s] = np.where(own < 0, UNKNOWN, own + len(texts))
                meets += [packed(_meeting(domain, slot, own, v)) for v in range(len(names))]
            else:
                names = list(map(str, domain.booking[slot])) if slot else []
                meets += [meets[DONT_CARE]] * len(names)
            first[d, s], count[d, s] = len(texts), len(names)
            texts += names
    everything = np.stack([packed(positions < size) for size in sizes])
    action_bit = [[bits[act] if act else -1 for act in layout.system_names(d)] for d in domains]
    words = np.stack(meets).view("<u4"), everything.view("<u4")
    index = Index(*words, sizes, first, count, np.array(action_bit, np.int32))
    return IndexedDatabase(index, texts, record_values)


def _column(domain: Domain, slot: str, table: list[Record]) -> tuple[list[str], np.ndarray]:
    """Returns a slot's values, and for each record the place of its own among them, or -1."""
    if slot in domain.earliest + domain.latest:
        return list(map(clock, _TIMES)), np.array([_time_bin(domain, slot, row) for row in table])
    spellings = {fold(row[slot]): row[slot] for row in reversed(table) if slot in row}
    places = {key: place for place, key in enumerate(sorted(spellings))}
    own = [places[fold(row[slot])] if slot in row else -1 for row in table]
    return [spellings[key] for key in places], np.array(own)


def _time_bin(domain: Domain, slot: str, record: Record) -> int:
    if slot not in record:
        return -1
    time = minutes(record[slot])
    if slot in domain.earliest:
        return min(time, _DAY) // _TIME_STEP
    # A train that leaves at 23:59 and arrives at 01:27 does not arrive by noon.
    overnight = any(time < minutes(record[start]) for start in domain.earliest if start in record)
    return -1 if overnight or time > _DAY else -(-time // _TIME_STEP)


def _meeting(domain: Domain, slot: str, own: np.ndarray, value: int) -> np.ndarray:
    if slot in domain.earliest:
        return own >= value
    return (own >= 0) & (own <= value) if slot in domain.latest else own == value


def search(index: Index, domain: Array, values: Array, start: Array) -> tuple[Array, Array]:
    """Counts the records that meet all values, and finds the first from `start` on, in a circle."""
    words = index.everything[domain]
    for row in index.meets[values]:
        words &= row
    size, offsets = len(words) * _WORD, jnp.arange(len(words)) * _WORD
    # A shift by a whole word or more gives 0.
    later = words & (~jnp.uint32(0) << jnp.maximum(start - offsets, 0).astype(jnp.uint32))
    chosen = jnp.where(later > 0, later, words)
    lowest_bit = jax.lax.population_count(~chosen & (chosen - 1)).astype(jnp.int32)
    place = offsets + lowest_bit + jnp.where(later > 0, 0, jnp.where(words > 0, size, 2 * size))
    count = jax.lax.population_count(words).sum().astype(jnp.int32)
    return count, jnp.where(count > 0, place.min() % size, NO_RECORD)


def record_meets(index: Index, record: Array, values: Array) -> Array:
    """Returns, for each value, whether the record meets it."""
    words = index.meets[values, record // _WORD]
    return (record != NO_RECORD) & ((words >> (record % _WORD).astype(jnp.uint32)) & 1 == 1)
