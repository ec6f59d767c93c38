"""The rule-based dialogue state tracker, whose belief state is all that a policy sees."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo.dialogue._acts import ActLayout, SystemActs, UserActs, join
from jaxppo.dialogue._index import NO_RECORD, UNKNOWN, Index, record_meets, search
from jaxppo.types import Array

MATCH_COUNTS = (0, 1, 2, 5)
"""The fewest matches of each bucket."""
STATUS = ("offered", "offer_fits", "wants_booking", "booked")


class NoisyUserTurn(NamedTuple):
    """A user's turn after the error model. `doubtful` marks the values of low confidence."""

    acts: UserActs
    values: Array
    doubtful: Array


class Tracker(NamedTuple):
    domain: Array
    start: Array
    """The record from which a search begins; it differs by dialogue, and so do the offers."""
    belief: Array
    doubtful: Array
    requested: Array
    wants_booking: Array
    offered: Array
    booked: Array
    """Whether a booking stands for the offered record, with the details now believed."""
    matches: Array
    candidate: Array
    """The record that an offer would name."""
    user_acts: Array
    system_acts: Array


def begin(index: Index, layout: ActLayout, domain: Array, uniform: Array) -> Tracker:
    no, none = jnp.zeros((), bool), jnp.int32(NO_RECORD)
    return Tracker(
        domain=domain,
        start=(uniform * index.sizes[domain]).astype(jnp.int32),
        belief=jnp.full(layout.slots, UNKNOWN, jnp.int32),
        doubtful=jnp.zeros(layout.slots, bool),
        requested=jnp.zeros(layout.requests, bool),
        wants_booking=no,
        offered=none,
        booked=no,
        matches=jnp.int32(0),
        candidate=none,
        user_acts=jnp.zeros(layout.slots + 1 + layout.requests, bool),
        system_acts=jnp.zeros(index.action_bit.shape[1], bool),
    )


def after_system(tracker: Tracker, acts: SystemActs) -> Tracker:
    offered = jnp.where(acts.offer, tracker.candidate, tracker.offered)
    return tracker._replace(
        offered=offered,
        booked=acts.book | (tracker.booked & (offered == tracker.offered)),
        requested=tracker.requested & ~acts.inform,
        system_acts=join(*acts),
    )


def after_user(index: Index, layout: ActLayout, tracker: Tracker, heard: NoisyUserTurn) -> Tracker:
    acts, details = heard.acts, slice(layout.constraints, None)
    belief = jnp.where(acts.inform, heard.values, tracker.belief)
    changed = belief != tracker.belief
    matches, candidate = search(index, tracker.domain, belief[: layout.constraints], tracker.start)
    return tracker._replace(
        belief=belief,
        # A value that is heard twice is confirmed.
        doubtful=jnp.where(acts.inform, heard.doubtful & changed, tracker.doubtful),
        requested=tracker.requested | acts.request,
        wants_booking=tracker.wants_booking | acts.book | acts.inform[details].any(),
        booked=tracker.booked & ~changed[details].any(),
        matches=matches,
        candidate=candidate,
        user_acts=join(*acts),
    )


def allowed(index: Index, layout: ActLayout, tracker: Tracker) -> Array:
    """Returns the acts that the database and the belief can fill."""
    offered = tracker.offered != NO_RECORD
    missing = (tracker.belief == UNKNOWN) & (index.value_count[tracker.domain] > 0)
    acts = SystemActs(
        offer=tracker.matches > 0,
        nooffer=tracker.matches == 0,
        book=offered & ~missing[layout.constraints :].any(),
        inform=jnp.full(layout.requests, offered),
        request=jnp.ones(layout.slots, bool),
        reqmore=jnp.ones((), bool),
    )
    return join(*acts) & (index.action_bit[tracker.domain] >= 0)


def observe(
    index: Index, layout: ActLayout, tracker: Tracker, places: np.ndarray, elapsed: Array
) -> dict[str, Array]:
    """Encodes the belief. `places`, `[domains, acts]`, has each action bit's position, or -1."""
    known, mask = tracker.belief != UNKNOWN, allowed(index, layout, tracker)
    fits = record_meets(index, tracker.offered, tracker.belief[: layout.constraints]).all()
    bucket = (tracker.matches >= np.array(MATCH_COUNTS)).sum() - 1
    own = jnp.asarray(places)[tracker.domain]
    bits = {
        "domain": jnp.arange(len(places)) == tracker.domain,
        "constraints": known[: layout.constraints],
        "details": known[layout.constraints :],
        "doubtful": tracker.doubtful,
        "requested": tracker.requested,
        "status": join(tracker.offered != NO_RECORD, fits, tracker.wants_booking, tracker.booked),
        "matches": jnp.arange(len(MATCH_COUNTS)) == bucket,
        "user_acts": tracker.user_acts,
        "system_acts": tracker.system_acts,
        "allowed": mask,
        "action_mask": mask[own] & (own >= 0),
    }
    elapsed = jnp.asarray(elapsed, jnp.float32)[None]
    return {name: x.astype(jnp.int8) for name, x in bits.items()} | {"elapsed": elapsed}


def observation_space(layout: ActLayout, domains: int, acts: int) -> spaces.Dict:
    system_acts = 4 + layout.requests + layout.slots
    sizes = {
        "domain": domains,
        "constraints": layout.constraints,
        "details": layout.details,
        "doubtful": layout.slots,
        "requested": layout.requests,
        "status": len(STATUS),
        "matches": len(MATCH_COUNTS),
        "user_acts": layout.slots + 1 + layout.requests,
        "system_acts": system_acts,
        "allowed": system_acts,
        "action_mask": acts,
    }
    bits: dict[str, spaces.Space] = {name: spaces.MultiBinary(n) for name, n in sizes.items()}
    return spaces.Dict(bits | {"elapsed": spaces.Box(0.0, 1.0, (1,))})
