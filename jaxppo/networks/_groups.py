"""A policy for each group of an env's agents, as one policy for all their rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict

from jaxppo._python_envs import AGENT_KEY, GROUP_KEY, STATE_KEY, MultiAgentSpec, map_leaves
from jaxppo.distributions import Joint
from jaxppo.networks import _agent_heads
from jaxppo.networks._actions import make_head
from jaxppo.networks._policy import ActorCritic, Decision
from jaxppo.networks._settings import unused_options
from jaxppo.types import Array, Evaluation, Trajectory, Tree, Variables, pytree

_ROLES = "actor", "critic"
KEY_LISTS = "critic_only_keys", "unnormalized_keys"
"""The settings of which each group gets the keys that its observations have."""


def policy_for(agent_spec: MultiAgentSpec, **settings: Any) -> ActorCritic:
    """Builds a multi-agent policy. Each group gets the `ActorCritic` settings that apply to it."""
    members = []
    known = [x.spaces if isinstance(x, Dict) else {} for x in agent_spec.view_spaces]
    anywhere = {key for keys in known for key in keys}
    for group, view, keys in zip(agent_spec.groups, agent_spec.view_spaces, known, strict=True):
        own = {k: x for k, x in settings.items() if k not in unused_options(group.action_space)}
        for name in KEY_LISTS:  # A key that no group has stays, and is refused.
            own[name] = tuple(x for x in settings.get(name, ()) if x in keys or x not in anywhere)
        if agent_spec.state_space is not None:
            own["critic_only_keys"] = (*own["critic_only_keys"], STATE_KEY)
        members.append(ActorCritic(view, group.action_space, **own))
    return members[0] if agent_spec.one_policy else GroupPolicy(agent_spec, members)


@pytree
class GroupDistribution(Joint):
    """Draws an action for every group, and scores only that of each row's own."""

    group: Array

    def log_prob(self, action: Tree) -> Array:
        return _select_by_group(self.group, self.map(lambda part, own: part.log_prob(own), action))

    def entropy(self) -> Array:
        return _select_by_group(self.group, self.map(lambda part: part.entropy()))

    def kl(self, other: Self) -> Array:
        return _select_by_group(self.group, self.map(lambda p, q: p.kl(q), other.parts))


class GroupPolicy(ActorCritic):
    """Runs every group's network on every row, as minibatches mix them, and keeps the row's own."""

    def __init__(self, agent_spec: MultiAgentSpec, members: Sequence[ActorCritic]) -> None:
        self.members, self._view_keys = tuple(members), agent_spec.view_keys
        self._heads = tuple(map(len, agent_spec.own_heads))
        self.observation_space = agent_spec.observation_space
        self.action_space = agent_spec.action_space
        self.huge_bounds = any(member.huge_bounds for member in members)
        self.observes_mask = any(member.observes_mask for member in members)
        self._settings = min(members, key=lambda x: len(unused_options(x.action_space)))._settings
        self.action_head = make_head(self.action_space, 0.0, False, False)  # For its masks.

    def _make_trunks(self) -> dict[str, Any]:
        return {}

    def variables_of(self, variables: Variables, index: int, head: Array | int) -> Variables:
        """Returns one group's variables, with the output layers of one agent or of each row's."""
        params = {role: variables.params[role]["groups"][str(index)] for role in _ROLES}
        if self._heads[index]:
            params = _with_heads(params, functools.partial(_agent_heads.select, agent=head))
        return variables.replace(params=params, stats=variables.stats["groups"][str(index)])

    def init(self, key: Array) -> Variables:
        keys = jax.random.split(key, len(self.members))
        each = [member.init(own) for member, own in zip(self.members, keys, strict=True)]
        own = [
            _with_heads(x.params, functools.partial(_agent_heads.add, agents=n)) if n else x.params
            for x, n in zip(each, self._heads, strict=True)
        ]
        params = {role: {"groups": _numbered([x[role] for x in own])} for role in _ROLES}
        return Variables(params, self._stats([x.stats for x in each]))

    def blank_memory(self, rows: int) -> Tree:
        if self.independent_steps:
            return None
        return tuple(member.blank_memory(rows) for member in self.members)

    def action_mask(self, observation: Tree, given: Any) -> Any:
        if not self.observes_mask:
            return None
        masks, rows = [], len(observation[GROUP_KEY])
        for member, key in zip(self.members, self._view_keys, strict=True):
            mask = member.action_mask(observation[key], None)
            masks.append(
                np.ones((rows, member.action_head.mask_size), bool) if mask is None else mask
            )
        return (np if all(isinstance(x, np.ndarray) for x in masks) else jnp).concatenate(masks, 1)

    def decide(
        self, variables: Variables, observation: Tree, memory: Tree = None, action_mask: Any = None
    ) -> Decision:
        each = [x.decide(*inputs) for x, *inputs in self._per_group(variables, observation, memory)]
        group = observation[GROUP_KEY]
        return Decision(
            GroupDistribution(tuple(x.distribution for x in each), group),
            _select_by_group(group, [x.value for x in each]),
            None if self.independent_steps else tuple(x.memory for x in each),
            _select_by_group(group, [x.extras for x in each]),
        )

    def to_env(self, action: Tree) -> Tree:
        return tuple(x.to_env(own) for x, own in zip(self.members, action, strict=True))

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        inputs = zip(
            self._per_group(variables, batch.observation, batch.context), batch.action, strict=True
        )
        each = [
            member.evaluate(own, batch.replace(observation=view, action=action, context=memory))
            for (member, own, view, memory), action in inputs
        ]
        group = batch.observation[GROUP_KEY]
        distribution = GroupDistribution(tuple(x.extras.pop("distribution") for x in each), group)
        chosen = _select_by_group(group, each)
        return chosen.replace(extras=chosen.extras | {"distribution": distribution})

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        observation, each = trajectory.observation, []
        for index, (member, key) in enumerate(zip(self.members, self._view_keys, strict=True)):
            mask = trajectory.mask & (observation[GROUP_KEY] == index)
            rows = trajectory.replace(observation=observation[key], mask=mask)
            each.append(member.update_stats(stats["groups"][str(index)], rows))
        return self._stats(each)

    def _stats(self, each: Sequence[Tree]) -> Tree:
        """Nests the groups' statistics. The joint observation has none: it is mostly padding."""
        return map_leaves(lambda _: None, self.observation_space) | {"groups": _numbered(each)}

    def _per_group(self, variables: Variables, observation: Tree, memory: Tree) -> Iterator[Any]:
        """Yields each group's policy, variables, view and memory."""
        for index, (member, key) in enumerate(zip(self.members, self._view_keys, strict=True)):
            own = self.variables_of(variables, index, observation.get(AGENT_KEY, 0))
            yield member, own, observation[key], memory and memory[index]


def _with_heads(params: Tree, change: Callable[[Tree], Tree]) -> Tree:
    return {role: x | {"head": change(x["head"])} for role, x in params.items()}


def _numbered(each: Sequence[Tree]) -> dict[str, Tree]:
    return {str(index): x for index, x in enumerate(each)}


def _select_by_group(group: Array, each: Sequence[Tree]) -> Tree:
    """Takes each row from its group's tree."""

    def select(*options: Array) -> Array:
        index = jnp.expand_dims(group, range(group.ndim, options[0].ndim))
        return jnp.select([index == i for i in range(len(options))], options)

    return jax.tree.map(select, *each)
