"""The trained policies of an env with many agents."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Dict

from jaxppo._env_task.agent import Agent
from jaxppo._python_envs import (
    MASK_KEY,
    OWN_KEY,
    STATE_KEY,
    AgentGrouping,
    Group,
    MultiAgentSpec,
    group_for,
    spaces,
)
from jaxppo._utils.messages import suggest
from jaxppo.networks import ActorCritic, GroupPolicy
from jaxppo.task import Weights
from jaxppo.types import Tree


class Team(Agent):
    """Acts for an env's agents: `team.act({name: observation})` gives `{name: action}`.

    `team[name]` is the `Agent` of an agent or a group. If all share one policy, the team also takes
    what that agent takes: one observation, or a batch.
    """

    def __init__(self, policy: ActorCritic, weights: Weights, agent_spec: MultiAgentSpec) -> None:
        super().__init__(policy, weights, masked=any(map(agent_spec.is_masked, agent_spec.groups)))
        self._agent_spec = agent_spec
        self._members: dict[str, Agent] = {}  # Made when asked for: there may be thousands.
        self._policies: dict[str, tuple[int, tuple[str, ...]]] = {}
        for index, (group, own_heads) in enumerate(
            zip(agent_spec.groups, agent_spec.own_heads, strict=True)
        ):
            shares = {x: (x,) for x in group.agents} if own_heads else {group.name: group.agents}
            self._policies |= {name: (index, agents) for name, agents in shares.items()}
        # The name of the policy that serves each agent or group.
        self._policy_names = {name: name for name in self._policies}
        self._policy_names |= {x: name for name, agents in self.groups.items() for x in agents}

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (self.policy, jax.device_get(self._weights), self._agent_spec)

    @property
    def groups(self) -> dict[str, tuple[str, ...]]:
        """The agents that share each policy."""
        return {name: agents for name, (_, agents) in self._policies.items()}

    def __getitem__(self, name: Any) -> Agent:
        text, spec = str(name), self._agent_spec
        key = self._policy_names.get(text) or group_for(
            text, {x.name: x.agents for x in spec.groups if x.agents[0] not in spec.head_of}
        )
        if key is None:
            raise KeyError(f"No policy belongs to {name!r}. {suggest(text, self._policy_names)}")
        if key not in self._members:
            index, policy, variables = self._policies[key][0], self.policy, self.variables
            with jax.ensure_compile_time_eval():  # The first caller may be under `jit`.
                if isinstance(policy, GroupPolicy):
                    variables = policy.variables_of(variables, index, spec.head_of.get(key, 0))
                    policy = policy.members[index]
                weights = self._weights._replace(params=variables.params, stats=variables.stats)
                self._members[key] = _Member(policy, weights, spec, spec.groups[index])
        return self._members[key]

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
        """Acts as `Agent.step` does. With observations by name, masks and memory are by name too.

        An agent that is left out of a step keeps its memory, as an inactive one does in training.
        `restart` may be a dict too, such as the env's terminations.
        """
        if not self._is_by_name(observation):
            options = {"restart": restart, "seed": seed}
            return self._shared().step(observation, memory, deterministic, action_mask, **options)
        for what, given in {"memory": memory, "action_mask": action_mask}.items():
            if not isinstance(given, Mapping | None):
                raise ValueError(f"The observations are by agent, so {what} must be a dict too.")
        names = [name for name in observation if name != "world_state"]  # As JaxMARL adds it.
        seeds: Any = np.random.SeedSequence(seed).generate_state(len(names)).tolist()
        kept, masks = dict(memory or {}), action_mask or {}
        if isinstance(restart, Mapping):
            kept = {x: own for x, own in kept.items() if not np.all(restart.get(x, False))}
        # An env may mask only some of its agents. A None beside their masks says so.
        some_masked = any(x is not None for x in masks.values())
        actions = {}
        memories = {} if self._agent_spec.legacy else kept.copy()
        for name, own_seed in zip(names, seeds, strict=True):
            member: Any = self._shared() if self._agent_spec.one_policy else self[name]
            own_observation, mask = observation[name], masks.get(name)
            if mask is None and name in masks and some_masked:
                mask = member._all_allowed_mask(own_observation)
            restarts = restart.get(name) if isinstance(restart, Mapping) else restart
            actions[name], memories[name] = member.step(
                own_observation,
                kept.get(name),
                deterministic,
                mask,
                restart=restarts,
                seed=own_seed,
            )
        return actions, None if self.policy.independent_steps else memories

    def apply(self, params: dict[str, Tree], *inputs: Any, **options: Any) -> tuple[Tree, Tree]:
        """Calls `Agent.apply` of the shared policy. With several, use `team[name].apply`."""
        return self._shared().apply(params, *inputs, **options)

    def value(self, observation: Any, memory: Tree = None) -> Any:
        """Returns values. A central critic needs `{"observation": ..., "global_state": ...}`."""
        if not self._is_by_name(observation):
            return self._shared().value(observation, memory)
        return {x: self[x].value(own, (memory or {}).get(x)) for x, own in observation.items()}

    def _stored_entries(self) -> dict[str, Any]:
        return {"roster": self._agent_spec.to_json()}

    def _is_by_name(self, observation: Any) -> bool:
        if not isinstance(observation, Mapping):
            return False
        own_keys = [x for x in self._agent_spec.view_spaces if isinstance(x, Dict)]
        return not any(key in space.spaces for space in own_keys for key in observation) or all(
            str(key) in self._agent_spec.agents for key in observation
        )

    def _shared(self) -> Agent:
        if not self._agent_spec.one_policy:
            raise ValueError(
                f"This team has a policy for each of {', '.join(self.groups):.200}. Give a dict of "
                "observations by agent, or take one's agent, as team[name]."
            )
        return self[self._agent_spec.agents[0]]


class _Member(Agent):
    """Takes an agent's observation as the env gives it, and adds what else its policy reads."""

    def __init__(
        self, policy: ActorCritic, weights: Weights, agent_spec: MultiAgentSpec, group: Group
    ) -> None:
        super().__init__(policy, weights, masked=agent_spec.is_masked(group))
        self._agent_spec, self._group = agent_spec, group

    def __reduce__(self) -> tuple[Any, ...]:
        weights = jax.device_get(self._weights)
        return _Member, (self.policy, weights, self._agent_spec, self._group)

    @property
    def observation_space(self) -> Any:
        return self._group.observation_space

    def _stored_entries(self) -> dict[str, Any]:
        return {"member": {"group": self._group.name, "roster": self._agent_spec.to_json()}}

    def _policy_inputs(self, observation: Any, mask: Any) -> tuple[Any, Any]:
        mask = np.asarray(mask) if isinstance(mask, list) else mask
        is_view = isinstance(observation, Mapping) and not isinstance(self.observation_space, Dict)
        if is_view or (isinstance(observation, Mapping) and STATE_KEY in observation):
            view = dict(observation)
            mask = view.get(MASK_KEY) if mask is None else mask
        else:
            view = self._agent_spec.view(self._group, observation, None, mask)
        super()._policy_inputs(view, mask)
        if not self._agent_spec.takes_mask(self._group):
            return view, mask
        return view | {MASK_KEY: mask}, None

    def _all_allowed_mask(self, observation: Any) -> np.ndarray | None:
        """Returns a mask that allows every action, for one observation or a batch."""
        if not self._masked:
            return None
        space = self.observation_space
        if isinstance(observation, Mapping) and not isinstance(space, Dict):
            observation = observation[OWN_KEY]
        shape = np.shape(spaces.flat(space, observation)[0])
        batch = shape[: len(shape) - len(next(spaces.leaves(space)).shape)]
        return np.ones((*batch, spaces.mask_size(self.action_space)), np.int8)


def stored_member(policy: ActorCritic, weights: Weights, stored: Mapping[str, Any]) -> Agent:
    """Rebuilds a `team[name]` that was saved alone."""
    spec = MultiAgentSpec.from_json(stored["roster"])
    return _Member(policy, weights, spec, {x.name: x for x in spec.groups}[stored["group"]])


def grouping_of(agent: Agent) -> AgentGrouping:
    """Returns the grouping with which a multi-agent env must be opened for this agent."""
    if isinstance(agent, _Member):
        return agent._agent_spec.grouping._replace(groups="spaces", own_heads=None)
    return agent._agent_spec.grouping if isinstance(agent, Team) else AgentGrouping()
