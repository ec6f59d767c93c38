"""The dynamics of a dialogue: the system acts, the user replies, the tracker updates its belief."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.dialogue import _tracker, _user
from jaxppo.dialogue._acts import MAX_ACTS, ActLayout, all_acts, join
from jaxppo.dialogue._database import Record
from jaxppo.dialogue._domains import Domain
from jaxppo.dialogue._goals import NO_SUBGOAL, Subgoals, draw_goals
from jaxppo.dialogue._index import Index, build_index
from jaxppo.dialogue._tracker import Tracker
from jaxppo.dialogue._user import Annoyance, SystemTurn, User
from jaxppo.types import Array

TURN_COST = 1.0
MISTAKE_COST = 5.0
UNWANTED_INFORM_COST = 1.0
BONUS = 3.0
SUCCESS_BONUS = 20.0


class DialogueState(NamedTuple):
    goal: Array
    stage: Array
    """Which subgoal is being talked about."""
    turns: Array
    patience: Array
    flawless: Array
    """Whether every subgoal so far was truly met, whatever the user thought."""
    earned: Array
    """This subgoal's bonuses that have been paid: the offer, the booking, each request."""
    user: User
    tracker: Tracker


class UserTurn(NamedTuple):
    acts: Array
    values: Array
    heard_acts: Array
    heard_values: Array


class Turn(NamedTuple):
    """All that happened in a turn. `accepted` to `met` are about the subgoal at `stage`."""

    stage: Array
    said: SystemTurn
    act_count: Array
    annoyance: Array
    accepted: Array
    booked: Array
    answered: Array
    satisfied: Array
    met: Array
    completed: Array
    success: Array
    out_of_patience: Array
    ended: Array
    reward: Array


class _Uniforms(NamedTuple):
    attention: Array
    overlook: Array
    start: Array
    talk: Array
    channel: Array


class Dynamics:
    """A simulator's tables, and its dynamics as pure functions of one dialogue."""

    def __init__(
        self,
        domains: Sequence[Domain],
        records: Sequence[list[Record]],
        error_rate: float,
        patience: int,
        max_turns: int,
    ) -> None:
        self.domains, self.records, self.layout = domains, records, ActLayout.of(domains)
        self.error_rate, self.patience, self.max_turns = error_rate, patience, max_turns
        indexed = build_index(domains, records)
        self.index, self.texts = indexed.arrays, indexed.texts
        self.goals = draw_goals(domains, indexed)
        is_bit = self.index.action_bit[:, None] == np.arange(len(all_acts(domains)))[:, None]
        self._places = np.where(is_bit.any(2), is_bit.argmax(2), -1).astype(np.int32)

    def begin(self, goal: Array, key: Array) -> tuple[DialogueState, UserTurn]:
        """Returns the state after the user's first words."""
        uniforms, zero = self._uniforms(key), jnp.int32(0)
        fresh = self._begin_subgoal(goal[0], uniforms)
        state = DialogueState(goal, zero, zero, zero + self.patience, jnp.ones((), bool), *fresh)
        return self._user_speaks(state, uniforms)

    def turn(
        self, state: DialogueState, action: Array, key: Array
    ) -> tuple[DialogueState, Turn, UserTurn]:
        index, layout, uniforms = self._index, self.layout, self._uniforms(key)
        subgoal, tracker = self._subgoal(state.goal[state.stage]), state.tracker

        chosen = jnp.asarray(action, bool)[index.action_bit[tracker.domain]]
        chosen &= _tracker.allowed(index, layout, tracker)
        acts = layout.system_acts(_user.limit_acts(chosen, uniforms.attention))
        tracker = _tracker.after_system(tracker, acts)
        said = SystemTurn(acts, tracker.offered, tracker.belief, chosen.sum() > MAX_ACTS)
        user, annoyance = _user.update_agenda(
            index, layout, subgoal, state.user, said, uniforms.overlook
        )

        satisfied = _user.satisfied(layout, subgoal, user)
        booked = _user.booked_correctly(layout, subgoal, user)
        met = satisfied & (booked == _user.wants_booking(layout, subgoal))
        following = join(state.goal[1:], NO_SUBGOAL)[state.stage]
        completed = satisfied & (following == NO_SUBGOAL)
        success = completed & met & state.flawless
        annoyed = annoyance != Annoyance.NONE
        turns, patience = state.turns + 1, state.patience - annoyed
        ended = completed | (patience <= 0) | (turns >= self.max_turns)

        earned = state.earned | join(user.accepted, booked, user.answered)
        # A failure pays for the turns that it did not use, so driving the user away saves nothing.
        paid_turns = 1 + (ended & ~success) * (self.max_turns - turns)
        reward = (
            BONUS * (earned & ~state.earned).sum()
            + SUCCESS_BONUS * success
            - TURN_COST * paid_turns
            - MISTAKE_COST * (annoyed | (acts.book & ~booked))
            - UNWANTED_INFORM_COST * (layout.system_acts(chosen).inform & ~subgoal.requests).sum()
        )
        turn = Turn(
            *(state.stage, said, chosen.sum(), annoyance, user.accepted, booked, user.answered),
            *(satisfied, met, completed, success, patience <= 0, ended, reward),
        )

        moves_on = satisfied & ~completed
        talk = jax.tree.map(
            functools.partial(jnp.where, moves_on),
            self._begin_subgoal(following, uniforms),
            (earned, user, tracker),
        )
        flawless = state.flawless & (met | ~satisfied)
        state = DialogueState(state.goal, state.stage + moves_on, turns, patience, flawless, *talk)
        state, reply = self._user_speaks(state, uniforms)
        return state, turn, reply

    def observe(self, state: DialogueState) -> dict[str, Array]:
        elapsed = jnp.minimum(state.turns / self.max_turns, 1)
        return _tracker.observe(self._index, self.layout, state.tracker, self._places, elapsed)

    @property
    def _index(self) -> Index:
        return jax.tree.map(jnp.asarray, self.index)

    def _subgoal(self, number: Array) -> Subgoals:
        return jax.tree.map(lambda table: jnp.asarray(table)[number], self.goals.subgoals)

    def _begin_subgoal(self, number: Array, uniforms: _Uniforms) -> tuple[Array, User, Tracker]:
        subgoal = self._subgoal(number)
        tracker = _tracker.begin(self._index, self.layout, subgoal.domain, uniforms.start)
        return jnp.zeros(2 + self.layout.requests, bool), _user.begin(self.layout, subgoal), tracker

    def _user_speaks(
        self, state: DialogueState, uniforms: _Uniforms
    ) -> tuple[DialogueState, UserTurn]:
        index, layout, domain = self._index, self.layout, state.tracker.domain
        user, acts = _user.pop_agenda(layout, state.user, uniforms.talk)
        heard = _user.apply_error_model(
            index, layout, domain, acts, user.wants, self.error_rate, uniforms.channel
        )
        tracker = _tracker.after_user(index, layout, state.tracker, heard)
        spoken = UserTurn(join(*acts), user.wants, join(*heard.acts), heard.values)
        return state._replace(user=user, tracker=tracker), spoken

    def _uniforms(self, key: Array) -> _Uniforms:
        """Draws a whole turn's uniforms at once, because on a CPU a draw has a high fixed cost."""
        user_acts = self.layout.slots + 1 + self.layout.requests if self.error_rate else 0
        draws: Any = jax.random.uniform(key, (4 + 3 * user_acts,), jnp.float32)
        return _Uniforms(draws[0], draws[1], draws[2], draws[3], draws[4:].reshape(3, user_acts))
