"""The trained policies of an env with many agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from jaxppo._common import suggest
from jaxppo._control.agent import Agent
from jaxppo._learning import Weights
from jaxppo._python_envs import (
    MASK_KEY,
    OWN_KEY,
    STATE_KEY,
    Group,
    Roster,
    Seating,
    group_for,
    spaces,
)
from jaxppo.networks import ActorCritic, GroupPolicy
from jaxppo.types import Tree


class Team(Agent):
    """Acts for an env's agents: `team.act({name: observation})` gives `{name: action}`.

    `team[name]` is the `Agent` of an agent or a group. If all share one policy, the team also takes
    what that agent takes: one observation, or a batch.
    """

    def __init__(self, policy: ActorCritic, weights: Weights, roster: Roster) -> None:
        super().__init__(policy, weights)
        self._roster, members = roster, []
        for index, group in enumerate(roster.groups):
            own, variables = policy, self.variables
            if isinstance(policy, GroupPolicy):
                own, variables = policy.members[index], policy.variables_of(variables, index)
            share = self._weights._replace(params=variables.params, stats=variables.stats)
            members.append(_Member(own, share, roster, group))
        self._members = {x.name: member for x, member in zip(roster.groups, members, strict=True)}
        self._members |= {
            x: members[i] for x, i in zip(roster.agents, roster.group_of, strict=True)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        return Team, (self.policy, Weights(**state["weights"]), self._roster)

    @property
    def groups(self) -> dict[str, tuple[str, ...]]:
        """The agents that share each policy."""
        return {group.name: group.agents for group in self._roster.groups}

    def __getitem__(self, name: Any) -> Agent:
        home = str(name) if str(name) in self._members else group_for(str(name), self.groups)
        if home is None:
            raise KeyError(
                f"There is no agent or group {name!r}. {suggest(str(name), self._members)}"
            )
        return self._members[home]

    def step(
        self,
        observation: Any,
        memory: Tree = None,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        restart: Any = None,
        seed: int | None = None,
    ) -> tuple[Any, Tree]:
        """With observations by name, the masks and the memory are by name too.

        An agent that is left out of a step loses its memory, as one that leaves does in training.
        """
        if not self._is_by_name(observation):
            options = {"restart": restart, "seed": seed}
            return self._only().step(observation, memory, deterministic, action_mask, **options)
        for what, given in {"memory": memory, "action_mask": action_mask}.items():
            if not isinstance(given, Mapping | None):
                raise ValueError(f"The observations are by agent, so {what} must be a dict too.")
        names = [name for name in observation if name != "world_state"]  # As JaxMARL adds it.
        seeds: Any = np.random.SeedSequence(seed).generate_state(len(names)).tolist()
        actions, memories = {}, {}
        for name, own_seed in zip(names, seeds, strict=True):
            member = self._only() if len(self.groups) == 1 else self[name]
            own_memory, mask = ((given or {}).get(name) for given in (memory, action_mask))
            actions[name], memories[name] = member.step(
                observation[name], own_memory, deterministic, mask, restart=restart, seed=own_seed
            )
        return actions, None if self.policy.independent_steps else memories

    def apply(self, params: dict[str, Tree], *inputs: Any, **options: Any) -> tuple[Tree, Tree]:
        """For a shared policy. Otherwise use a group's: `team[name].apply`."""
        return self._only().apply(params, *inputs, **options)

    def value(self, observation: Any, memory: Tree = None) -> Any:
        """A critic of the global state needs `{"observation": ..., "global_state": ...}`."""
        if not self._is_by_name(observation):
            return self._only().value(observation, memory)
        return {x: self[x].value(own, (memory or {}).get(x)) for x, own in observation.items()}

    def _is_by_name(self, observation: Any) -> bool:
        if not isinstance(observation, Mapping):
            return False
        own_keys = [x for x in self._roster.view_spaces if isinstance(x, Dict)]
        return not any(key in space.spaces for space in own_keys for key in observation) or all(
            str(key) in self._roster.agents for key in observation
        )

    def _only(self) -> Agent:
        if len(self.groups) > 1:
            raise ValueError(
                f"This team has a policy for each of {', '.join(self.groups)}. Give a dict of "
                "observations by agent, or take one group's agent, as team[name]."
            )
        return self[self._roster.agents[0]]


class _Member(Agent):
    """Takes an agent's observation as the env gives it, and adds what else its policy reads."""

    def __init__(self, policy: ActorCritic, weights: Weights, roster: Roster, group: Group) -> None:
        super().__init__(policy, weights, masked=roster.takes_mask(group))
        self._roster, self._group = roster, group

    def __reduce__(self) -> tuple[Any, ...]:
        weights = Weights(**self.__getstate__()["weights"])
        return _Member, (self.policy, weights, self._roster, self._group)

    @property
    def observation_space(self) -> Any:
        return self._group.observation_space

    def _gathered(self, observation: Any, mask: Any) -> tuple[Any, Any]:
        mask = np.asarray(mask) if isinstance(mask, list) else mask
        space: Any = self.policy.observation_space
        is_view = isinstance(observation, Mapping) and not isinstance(self.observation_space, Dict)
        if is_view or (isinstance(observation, Mapping) and STATE_KEY in observation):
            view = dict(observation)
            mask = view.get(MASK_KEY) if mask is None else mask
        else:
            view = self._roster.view(self._group, observation, None, mask)
        if not self._masked:
            return view, mask
        super()._gathered(view, mask)
        if mask is None:
            leaf = next(spaces.leaves(self.observation_space))
            own = view if isinstance(self.observation_space, Dict) else view[OWN_KEY]
            shape = np.shape(spaces.flat(self.observation_space, own)[0])
            mask = np.ones(
                (*shape[: len(shape) - len(leaf.shape)], *space[MASK_KEY].shape), np.int8
            )
        return view | {MASK_KEY: mask}, None


def seating_of(agent: Agent) -> Seating:
    """How an env's agents must be laid out for it."""
    if isinstance(agent, _Member):
        return Seating(central_critic=agent._roster.seating.central_critic)
    return agent._roster.seating if isinstance(agent, Team) else Seating()
