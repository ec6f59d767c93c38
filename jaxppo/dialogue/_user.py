"""An agenda-based user, after Schatzmann et al. 2007, and a semantic error model.

The agenda is a stack of acts still to be said. Here each possible act has a height, 0 if it is not
on the stack, so that pushing an act again moves it up and the stack never outgrows its array.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxppo.dialogue._acts import MAX_ACTS, ActLayout, SystemActs, UserActs, join
from jaxppo.dialogue._goals import Subgoals
from jaxppo.dialogue._index import DONT_CARE, NO_RECORD, UNKNOWN, Index, record_meets
from jaxppo.dialogue._tracker import NoisyUserTurn
from jaxppo.types import Array

_MAX_VOLUNTEERED = 3
_TOLERATED_REPEATS = 3
_OVERLOOK_RATE = 0.25
_DELETION_SHARE = 1 / 3
_LOW_CONFIDENCE_RATE_IF_WRONG = 0.8


class Annoyance(enum.IntEnum):
    """Why a turn cost patience. If several apply, the highest is named."""

    NONE = 0
    UNHELPFUL = 1
    SILENCE = 2
    NEEDLESS = 3
    WRONG_BOOKING = 4
    WRONG_NOOFFER = 5
    WRONG_OFFER = 6
    FLOOD = 7


class User(NamedTuple):
    """The simulated user's state while it talks about one domain."""

    wants: Array
    """`[slots]`: the first choice, until it has fallen back."""
    agenda: Array
    urgent: Array
    """How many acts on top of the agenda are answers or corrections."""
    repeats: Array
    """`[slots]`: how often it has said each."""
    prompted: Array
    """Whether it has been asked for anything else."""
    record: Array
    accepted: Array
    answered: Array
    """`[requests]`, about `record`."""
    booking: Array
    """`[slots]`: the details with which `record` is booked, if it is."""
    content: Array
    """Whether it thinks that booking right."""


class SystemTurn(NamedTuple):
    """A system turn as the user took it in, with the values that fill its acts."""

    acts: SystemActs
    record: Array
    values: Array
    flooded: Array


def begin(layout: ActLayout, subgoal: Subgoals) -> User:
    no, is_detail = jnp.zeros((), bool), _is_detail(layout)
    constraints = (subgoal.first_choice > DONT_CARE) & ~is_detail
    # With nothing to search by, as for a taxi, it starts with the booking.
    details = (subgoal.values > DONT_CARE) & is_detail & ~constraints.any()
    none = jnp.zeros(layout.requests, bool)
    return User(
        wants=subgoal.first_choice,
        agenda=join(constraints | details, 2 * details.any(), none).astype(jnp.int32),
        urgent=jnp.int32(0),
        repeats=jnp.zeros(layout.slots, jnp.int32),
        prompted=no,
        record=jnp.int32(NO_RECORD),
        accepted=no,
        answered=none,
        booking=jnp.full(layout.slots, UNKNOWN, jnp.int32),
        content=no,
    )


def wants_booking(layout: ActLayout, subgoal: Subgoals) -> Array:
    return subgoal.values[..., layout.constraints] != UNKNOWN


def booked_correctly(layout: ActLayout, subgoal: Subgoals, user: User) -> Array:
    right = (user.booking == subgoal.values)[layout.constraints :].all()
    return wants_booking(layout, subgoal) & user.accepted & right


def satisfied(layout: ActLayout, subgoal: Subgoals, user: User) -> Array:
    booked = user.content | ~wants_booking(layout, subgoal)
    return user.accepted & booked & (user.answered == subgoal.requests).all()


def limit_acts(chosen: Array, uniform: Array) -> Array:
    """Keeps the few acts that the user takes in: a run of them, which may start anywhere."""
    count = chosen.sum()
    places = (chosen & np.tri(len(chosen), k=-1, dtype=bool)).sum(1)
    first = (uniform * jnp.maximum(count - MAX_ACTS + 1, 0)).astype(jnp.int32)
    return chosen & (places >= first) & (places < first + MAX_ACTS)


def update_agenda(
    index: Index, layout: ActLayout, subgoal: Subgoals, user: User, said: SystemTurn, uniform: Array
) -> tuple[User, Array]:
    """Takes in a system turn, and returns the user with a new agenda, and an `Annoyance`."""
    acts, is_detail = said.acts, _is_detail(layout)

    # An offer that meets the fallback will do. Answers and a booking hold for one record only.
    same = said.record == user.record
    accepted = record_meets(index, said.record, subgoal.values).all()
    violated = ~record_meets(index, said.record, user.wants) & (said.record != NO_RECORD)
    answered = (user.answered & same) | (acts.inform & subgoal.requests & accepted)

    # "Nothing has these values": either they are the user's, or it was misunderstood.
    misstated = acts.nooffer & ~is_detail & (said.values > DONT_CARE) & (said.values != user.wants)
    falls_back = acts.nooffer & ~misstated.any() & ~accepted
    wants = jnp.where(falls_back, subgoal.values, user.wants)

    booking = jnp.where(acts.book, said.values, jnp.where(same, user.booking, UNKNOWN))
    misbooked = is_detail & (booking != UNKNOWN) & (booking != wants)
    seems_right = accepted & (~misbooked.any() | (uniform < _OVERLOOK_RATE))
    content = jnp.where(acts.book, seems_right, user.content & same)
    to_book = wants_booking(layout, subgoal) & ~content

    asked = acts.request & jnp.where(is_detail, to_book, ~accepted)
    helpful = join(
        accepted & ~user.accepted,
        falls_back,
        answered & ~user.answered,
        content & ~user.content,
        asked & (user.repeats < _TOLERATED_REPEATS),
        acts.reqmore & ~user.prompted,
    ).any()
    needless = join(
        acts.offer & user.accepted,
        acts.book & user.content & same,
        acts.inform & (~answered | (user.answered & same)),
        acts.request & ~asked,
    )
    causes = {
        Annoyance.UNHELPFUL: ~helpful,
        Annoyance.SILENCE: ~join(*acts).any(),
        Annoyance.NEEDLESS: needless.any(),
        Annoyance.WRONG_BOOKING: acts.book & ~content,
        Annoyance.WRONG_NOOFFER: misstated.any(),
        Annoyance.WRONG_OFFER: acts.offer & ~accepted,
        Annoyance.FLOOD: said.flooded,
    }
    annoyance = join(*(applies * int(cause) for cause, applies in causes.items())).max()

    restates = acts.reqmore | ~helpful
    urgent = (
        asked
        | misstated
        | (wants != user.wants)
        | (violated & ~accepted & (acts.offer | restates))
        | (misbooked & to_book & (acts.book | restates))
    )
    user = user._replace(
        wants=wants,
        prompted=user.prompted | acts.reqmore,
        record=said.record,
        accepted=accepted,
        answered=answered,
        booking=booking,
        content=content,
    )
    return _push(layout, subgoal, user, urgent, asked, to_book), annoyance


def _push(
    layout: ActLayout, subgoal: Subgoals, user: User, urgent: Array, asked: Array, to_book: Array
) -> User:
    """Restacks the agenda: old acts, then what is wanted of the record, then urgent acts."""
    old, top, is_detail = layout.user_acts(user.agenda), user.agenda.max(), _is_detail(layout)
    waiting = jnp.where(is_detail, to_book, ~user.accepted) * old.inform
    unsaid = is_detail & (user.wants != UNKNOWN) & (user.repeats == 0) & user.accepted
    agenda = UserActs(
        inform=jnp.where(urgent, top + 4, jnp.where(unsaid, top + 1, waiting)),
        book=(top + 2) * (user.accepted & to_book & ~asked.any()),
        request=(top + 3) * (user.accepted & subgoal.requests & ~user.answered),
    )
    return user._replace(agenda=join(*agenda), urgent=urgent.sum(dtype=jnp.int32))


def pop_agenda(layout: ActLayout, user: User, uniform: Array) -> tuple[User, UserActs]:
    """Pops all that is urgent, or one to three acts if that is more."""
    volunteered = 1 + (uniform * _MAX_VOLUNTEERED).astype(jnp.int32)
    count = jnp.clip(user.urgent, volunteered, MAX_ACTS)
    size = len(user.agenda)
    heights = user.agenda * size - np.arange(size)
    popped = (user.agenda > 0) & ((heights > heights[:, None]).sum(1) < count)
    acts = layout.user_acts(popped)
    return user._replace(agenda=user.agenda * ~popped, repeats=user.repeats + acts.inform), acts


def apply_error_model(
    index: Index,
    layout: ActLayout,
    domain: Array,
    acts: UserActs,
    values: Array,
    error_rate: float,
    uniforms: Array,
) -> NoisyUserTurn:
    """Deletes or substitutes each act with the error rate. `uniforms` is `[3, user acts]`."""
    if not error_rate:
        return NoisyUserTurn(acts, values, jnp.zeros_like(acts.inform))
    error, swap, confidence = map(layout.user_acts, uniforms)

    def other(place: Any, count: Array, uniform: Array) -> Array:
        """Returns any place but the one given, which may be -1."""
        others = count - (place >= 0)
        return (place + 1 + (uniform * others).astype(jnp.int32)) % jnp.maximum(count, 1)

    first = index.first_value[domain]
    place = jnp.maximum(values - first, -1)
    swapped = first + other(place, index.value_count[domain], swap.inform)
    corrupted = error.inform < error_rate
    lost = (error.inform < error_rate * _DELETION_SHARE) | (corrupted & (swapped == values))

    places = np.arange(layout.requests)
    askable = (layout.system_acts(index.action_bit[domain]).inform >= 0).sum()
    mistaken = other(places, askable, swap.request)
    survives = (error.request >= error_rate * _DELETION_SHARE) & (mistaken != places)
    heard_as = jnp.where(error.request < error_rate, jnp.where(survives, mistaken, -1), places)
    requests = (acts.request & (heard_as == places[:, None])).any(1)

    return NoisyUserTurn(
        UserActs(acts.inform & ~lost, acts.book & (error.book >= error_rate), requests),
        jnp.where(corrupted, swapped, values),
        confidence.inform < jnp.where(corrupted, _LOW_CONFIDENCE_RATE_IF_WRONG, error_rate / 2),
    )


def _is_detail(layout: ActLayout) -> np.ndarray:
    return np.arange(layout.slots) >= layout.constraints
