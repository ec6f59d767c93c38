"""Steps one group of Python envs through a rollout, and records what happens."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxppo._python_envs import (
    Columns,
    Episode,
    EpisodeTracker,
    Outcome,
    PolicyInput,
    PythonEnvs,
    as_actions,
    faults,
    spaces,
)
from jaxppo.networks import ActorCritic
from jaxppo.rollout._absent_agents import AbsentAgents
from jaxppo.rollout._actor import Actor, PackedVariables
from jaxppo.rollout._frames import Frames, Successor
from jaxppo.types import Tree

_SMALL_BYTES = 8192


def check_choice(policy: ActorCritic, envs: PythonEnvs, view: PolicyInput) -> None:
    """Refuses a mask that allows no action in a row that acts, and names a team's agent."""
    try:
        policy.check_choice(*view, envs.resetting)
    except ValueError:
        if not envs.agent_spec or (mask := policy.action_mask(*view)) is None:
            raise
        stuck = policy.action_head.allows_no_action(mask) & np.logical_not(envs.resetting)
        if not stuck.any():
            raise
        agent = envs.agent_spec.agents[stuck.argmax() % envs.num_agents]
        clause = (
            f"the action mask of {agent!r} allows no action. Allow at least one, such as an action "
            "that does nothing."
        )
        raise ValueError(faults.sentence(envs.name, clause)) from None


@dataclasses.dataclass
class Recording:
    """One group's part of a rollout."""

    first_memory: Tree
    frames: Frames | None = None
    """If the device keeps the observations, `steps` has none, and `ends` has the true next ones."""
    ends: list[Successor] = dataclasses.field(default_factory=list)
    steps: Any = None
    """The views, the choices and the outcomes, `[rows, time, ...]`."""
    infos: Sequence[Columns] = ()
    episodes: list[Episode] = dataclasses.field(default_factory=list)


class Player:
    """Holds a group's place between rollouts. `rows` are its own among this process's."""

    def __init__(self, envs: PythonEnvs, rows: np.ndarray, policy: ActorCritic) -> None:
        self.envs, self.rows, self._policy = envs, rows, policy
        self.view: Any = None
        self.memory = jax.device_get(policy.blank_memory(envs.count))
        self._episodes = EpisodeTracker(envs.count)
        self._absent = AbsentAgents(envs.count) if envs.agent_spec else None

    def play(
        self, actor: Actor, weights: PackedVariables, noise: Tree, into: Recording
    ) -> Iterator[None]:
        """Yields wherever it would wait, for the device or for the envs, to let another go on."""
        envs, view, records, infos = self.envs, self.view, [], []
        draws, structure = jax.tree.flatten(noise)
        for time, parts in enumerate(zip(*(x[:, self.rows] for x in draws), strict=True)):
            check_choice(self._policy, envs, view)
            drawn = structure.unflatten(parts)  # type: ignore[attr-defined]
            into.frames, wait = actor.start(weights, into.frames, view, self.memory, drawn)
            if not envs.steps_in_background:
                yield
            action, choice = wait()
            action = as_actions(envs.action_space, action)
            if envs.steps_in_background:
                envs.begin_step(action)
                yield
            after, outcome = envs.step(action)
            into.episodes += self._episodes.add(outcome)
            if self._absent:
                choice, outcome, after, self.memory = self._absent.complete_steps(
                    view, self.memory, choice, outcome, after, envs.resetting
                )
            elif choice.memory is not None:
                continues = outcome.mask & ~outcome.terminated & ~outcome.truncated
                self.memory = jax.tree.map(
                    lambda x, keep=continues: np.where(keep[:, None], x, 0), choice.memory
                )
            if into.frames:
                is_last = time == len(draws[0]) - 1
                into.ends += self._successors(time, outcome, after, is_last)
                view, outcome = view._replace(observation=None), Outcome(None, *outcome[1:])
            records.append((view, choice, outcome[:5]))
            infos.append(outcome.info)
            view = after
        self.view = view
        views, choices, outcomes = jax.tree.map(_by_row, *records)
        into.steps, into.infos = (views, choices, Outcome(*outcomes)), infos
        if self._absent:
            into.steps, into.infos = self._absent.close_gaps(into.steps, infos)

    def _successors(
        self, time: int, outcome: Outcome, after: PolicyInput, is_last: bool
    ) -> list[Successor]:
        if outcome.next_observation is after.observation and not is_last:
            return []
        space, true_next = self.envs.observation_space, outcome.next_observation
        rows = np.flatnonzero(outcome.terminated | outcome.truncated | is_last)
        # Copied, so that the whole batch need not be kept.
        taken = spaces.take(space, true_next, rows)
        return [
            Successor(row, time, spaces.take(space, taken, index))
            for index, row in enumerate(self.rows[rows].tolist())
        ]


def _by_row(*steps: np.ndarray) -> np.ndarray:
    """Stacks as `np.stack(steps, axis=1)` does, which is slow for many small arrays."""
    if steps[0].nbytes > _SMALL_BYTES:
        return np.stack(steps, axis=1)
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))
