"""Users' goals. They are drawn once, so that starting a dialogue is only a look-up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxppo.dialogue._acts import ActLayout
from jaxppo.dialogue._domains import Domain
from jaxppo.dialogue._index import DONT_CARE, UNKNOWN, IndexedDatabase

TEST_GOALS = 1000
NO_SUBGOAL = -1

_DRAWS = 60_000
_SUBGOALS_PER_DOMAIN = 2000
_SHARES_BY_DOMAIN_COUNT = np.array([0.25, 0.45, 0.3])
_CONSTRAINT_RATE = 0.6
_REQUEST_RATE = 0.35
_MAX_REQUESTS = 3
_FALLBACK_RATE = 0.3
_FALLBACK_TRIES = 8
_DRAWN_PER_TEST_GOAL = 4


class Subgoals(NamedTuple):
    """What a goal wants from one domain. Every array is `[subgoals, ...]`."""

    domain: Any
    values: Any
    """`[slots]`. A booking's details are unknown if no booking is wanted."""
    first_choice: Any
    """`[slots]`: the same, or with one constraint changed so that no record meets them all."""
    requests: Any
    """`[requests]`"""


class Goals(NamedTuple):
    """A goal is a row of three subgoals, padded with `NO_SUBGOAL`."""

    subgoals: Subgoals
    training: Any
    test: Any


def draw_goals(domains: Sequence[Domain], indexed: IndexedDatabase) -> Goals:
    random = np.random.RandomState(0)  # The one generator whose stream NumPy never changes.
    drawn = [_draw_subgoals(random, domains, d, indexed) for d in range(len(domains))]
    subgoals = Subgoals(*map(np.concatenate, zip(*drawn, strict=True)))
    # Subgoals that came out equal get one number, so that equal goals can be seen to be equal.
    _, first, inverse = np.unique(np.column_stack(subgoals), True, True, axis=0)

    most = len(_SHARES_BY_DOMAIN_COUNT)
    shares = _SHARES_BY_DOMAIN_COUNT[: len(domains)]
    counts = 1 + random.choice(len(shares), _DRAWS, p=shares / shares.sum())
    order = random.rand(_DRAWS, len(domains)).argsort(1)[:, np.arange(most) % len(domains)]
    goals = first[inverse][
        order * _SUBGOALS_PER_DOMAIN + random.choice(_SUBGOALS_PER_DOMAIN, order.shape)
    ]
    goals = np.where(np.arange(most) < counts[:, None], goals, NO_SUBGOAL).astype(np.int32)

    # The same subgoals in another order count as the same goal.
    keys = np.ravel_multi_index(tuple(np.sort(goals).T + 1), (len(inverse) + 1,) * most)
    distinct = np.sort(np.unique(keys, return_index=True)[1])
    held_out = distinct[: min(TEST_GOALS, len(distinct) // _DRAWN_PER_TEST_GOAL)]
    if not len(held_out):
        raise ValueError(
            f"The domains allow only {len(distinct)} different goals, too few to keep some for "
            "testing. Add records, constraints or requests."
        )
    training = goals[~np.isin(keys, keys[held_out])]
    return Goals(subgoals, training, goals[np.resize(held_out, TEST_GOALS)])


def _draw_subgoals(
    random: np.random.RandomState, domains: Sequence[Domain], d: int, indexed: IndexedDatabase
) -> Subgoals:
    domain, layout = domains[d], ActLayout.of(domains)
    index, size = indexed.arrays, _SUBGOALS_PER_DOMAIN
    any_values = index.first_value[d] + (
        random.rand(1 + _FALLBACK_TRIES, size, layout.slots) * index.value_count[d]
    ).astype(np.int32)
    booking = (random.rand(size, 1) < domain.booking_rate) & (index.value_count[d] > 0)
    values = np.where(booking, any_values[0], UNKNOWN).astype(np.int32)
    values[:, : layout.constraints] = UNKNOWN
    first_choice, names = values.copy(), domain.constraints
    if names:
        wanted = _draw_constraints(random, domain, indexed.record_values[d])
        values[:, : len(names)] = wanted
        tries = any_values[1:, :, : len(names)]
        first_choice[:, : len(names)] = _unmet_choice(random, domain, wanted, tries, indexed)

    # Nobody asks for what they have specified.
    askable = np.zeros((size, layout.requests), bool)
    for r, slot in enumerate(domain.requests):
        askable[:, r] = values[:, names.index(slot)] == DONT_CARE if slot in names else True
    requests = askable & (random.rand(*askable.shape) < _REQUEST_RATE)
    requests |= _choose(random, askable & ~requests.any(1, keepdims=True), 1)
    requests = _choose(random, requests, _MAX_REQUESTS)
    return Subgoals(np.full(size, d, np.int32), values, first_choice, requests)


def _draw_constraints(
    random: np.random.RandomState, domain: Domain, record_values: np.ndarray
) -> np.ndarray:
    """Draws each subgoal's constraints from a record, so that at least that one meets them."""
    required = np.isin(domain.constraints, domain.required)
    timed = np.isin(domain.constraints, domain.earliest + domain.latest) & ~required
    known = record_values != UNKNOWN
    usable = np.flatnonzero(known.any(1) & known[:, required].all(1))
    if not len(usable):
        needed = list(domain.required or domain.constraints)
        raise ValueError(f"No record of {domain.name}_db.json has usable values for {needed}.")
    rows = random.choice(usable, _SUBGOALS_PER_DOMAIN)
    known = known[rows]
    chosen = required | (known & ~timed & (random.rand(*known.shape) < _CONSTRAINT_RATE))
    chosen |= _choose(random, known & timed, 1)
    chosen |= _choose(random, known & ~chosen.any(1, keepdims=True), 1)
    return np.where(chosen, record_values[rows], DONT_CARE)


def _unmet_choice(
    random: np.random.RandomState,
    domain: Domain,
    wanted: np.ndarray,
    tries: np.ndarray,
    indexed: IndexedDatabase,
) -> np.ndarray:
    """Changes one constraint of some goals, where a change can be found that leaves no match."""
    fallback = random.rand(len(wanted), 1) < _FALLBACK_RATE
    changeable = fallback & (wanted != DONT_CARE) & ~np.isin(domain.constraints, domain.required)
    first_choice = wanted
    for values in tries:
        changed = np.where(_choose(random, changeable, 1), values, wanted)
        matches = np.bitwise_and.reduce(indexed.arrays.meets[changed], axis=1)
        first_choice = np.where(matches.any(1, keepdims=True), first_choice, changed)
    return first_choice


def _choose(random: np.random.RandomState, allowed: np.ndarray, most: int) -> np.ndarray:
    """Keeps a random few of each row's true entries."""
    ranks = (random.rand(*allowed.shape) - allowed).argsort(1).argsort(1)
    return allowed & (ranks < most)
