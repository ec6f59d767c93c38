"""Played dialogues as plain data: acts, filled with the database's values."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxppo.dialogue import _english
from jaxppo.dialogue._acts import Act
from jaxppo.dialogue._dynamics import Dynamics
from jaxppo.dialogue._goals import NO_SUBGOAL
from jaxppo.dialogue._index import DONT_CARE
from jaxppo.dialogue._play import PlayedDialogues
from jaxppo.dialogue._user import SystemTurn


@dataclasses.dataclass(frozen=True)
class Dialogue:
    """One dialogue as plain data. `str` gives it in English."""

    goal: list[dict[str, Any]]
    """For each domain: `constraints`, `first_choice`, `requests` and `booking`."""
    turns: list[dict[str, Any]]
    """Each has the `domain`, the acts that the `user` said, how they were `heard`, the `system`
    acts that the user took in, and how many more it `missed`."""
    success: bool
    failure: str | None
    """The cause."""

    def __str__(self) -> str:
        return _english.dialogue(self.goal, self.turns, self.failure)


def transcribe(
    dynamics: Dynamics, played: PlayedDialogues, row: int, failure: str | None
) -> Dialogue:
    numbers = [number for number in dynamics.goals.test[row] if number != NO_SUBGOAL]
    said = jax.tree.map(lambda x: x[row], played.turns.said)
    turns = []
    for time in range(played.lengths[row]):
        d = dynamics.goals.subgoals.domain[numbers[played.turns.stage[row, time]]]
        acts, values, heard_acts, heard_values = (x[row, time] for x in played.prompts)
        system = _system_acts(dynamics, d, jax.tree.map(lambda x, time=time: x[time], said))
        turns.append(
            {
                "domain": dynamics.domains[d].name,
                "user": _user_acts(dynamics, d, acts, values),
                "heard": _user_acts(dynamics, d, heard_acts, heard_values),
                "system": system,
                "missed": int(played.turns.act_count[row, time]) - len(system),
            }
        )
    goal = [_goal(dynamics, number) for number in numbers]
    return Dialogue(goal, turns, failure is None, failure)


def _goal(dynamics: Dynamics, number: int) -> dict[str, Any]:
    d, values, first_choice, requests = (table[number] for table in dynamics.goals.subgoals)
    domain, falls_back = dynamics.domains[d], (values != first_choice).any()
    return {
        "domain": domain.name,
        "constraints": _values(dynamics, d, values, domain.constraints),
        "first_choice": _values(dynamics, d, first_choice, domain.constraints)
        if falls_back
        else None,
        "requests": [domain.requests[r] for r in np.flatnonzero(requests)],
        "booking": _values(dynamics, d, values, domain.booking),
    }


def _values(dynamics: Dynamics, d: int, values: Any, slots: Any) -> dict[Any, Any]:
    """Those of the slots that have a definite value."""
    named = zip(dynamics.layout.slot_names(dynamics.domains[d]), values.tolist(), strict=True)
    return {slot: dynamics.texts[x] for slot, x in named if slot in slots and x > DONT_CARE}


def _user_acts(
    dynamics: Dynamics, d: int, bits: np.ndarray, values: np.ndarray
) -> list[dict[str, Any]]:
    names, acts = dynamics.layout.user_names(dynamics.domains[d]), []
    for place in np.flatnonzero(bits):
        act = _plain(names[place])
        acts.append(act | {"value": dynamics.texts[values[place]]} if place < len(values) else act)
    return acts


def _system_acts(dynamics: Dynamics, d: int, said: SystemTurn) -> list[dict[str, Any]]:
    domain, number = dynamics.domains[d], int(said.record)
    names, record, acts = dynamics.layout.system_names(domain), dynamics.records[d][number], []
    about = {"record": number, "name": record[domain.identifier]}
    believed = _values(dynamics, d, said.values, domain.constraints)
    for place in np.flatnonzero(np.hstack(said.acts)):
        act = _plain(names[place])
        match act["intent"]:
            case "offer":
                act |= about | {"values": {slot: record.get(slot) for slot in believed}}
            case "nooffer":
                act |= {"values": believed}
            case "book":
                act |= about | {"values": _values(dynamics, d, said.values, domain.booking)}
            case "inform":
                act |= about | {"value": record.get(act["slot"])}
        acts.append(act)
    return acts


def _plain(act: Act | None) -> dict[str, Any]:
    assert act is not None  # The mask keeps padding from being said.
    return {"intent": act.intent} | ({"slot": act.slot} if act.slot else {})
