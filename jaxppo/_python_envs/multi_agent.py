"""The agents of an env that has many, and how each becomes a row of a batch.

A row holds its agent's view: the observation, and with it any action mask and global state. With
several policies it also says which group it is of and which head is its agent's, and has blanks for
the other groups' views.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple

from jaxppo._python_envs import spaces
from jaxppo._python_envs.spaces import MASK_KEY
from jaxppo._utils.messages import suggest

OWN_KEY, STATE_KEY, GROUP_KEY, AGENT_KEY = "observation", "global_state", "group", "agent"
_MOST_GROUPS = 64


class AgentGrouping(NamedTuple):
    """`Config`'s `agent_groups` and `central_critic`."""

    groups: str | Mapping[str, Sequence[Any]] = "spaces"
    central_critic: bool = False
    trained: bool = False
    """Whether `groups` are a trained team's. An agent that they lack then joins by its role."""
    own_heads: tuple[tuple[str, ...], ...] | None = None
    """A trained team's agents that have output layers of their own, by group."""
    legacy: bool = False
    """As `MultiAgentSpec.legacy`."""


class Group(NamedTuple):
    """Agents that share a network."""

    name: str
    agents: tuple[str, ...]
    observation_space: Any
    action_space: Any


@dataclasses.dataclass(frozen=True)
class MultiAgentSpec:
    agents: tuple[str, ...]
    """In the order of their rows."""
    groups: tuple[Group, ...]
    """By name, because weights are stored by a group's index."""
    state_space: Space | None
    """None unless the critic sees the global state."""
    masked: bool
    """Whether the env gives action masks beside the observations."""
    own_heads: tuple[tuple[str, ...], ...]
    """By group, the agents that have output layers of their own, in the order of those."""
    legacy: bool = False
    """For a run from before agents had heads: "auto" means "spaces", and any absence is an end."""

    @classmethod
    def of(
        cls,
        agents: Mapping[Any, tuple[Space, Space]],
        grouping: AgentGrouping,
        state_space: Callable[[], Space],
        masked: bool,
    ) -> "MultiAgentSpec":
        """Groups the `agents`, which maps each to its observation space and action space."""
        own = {str(name): pair for name, pair in agents.items()}
        if not own:
            raise ValueError("The env has no agents. List each one that may take part.")
        groups = []
        for name, members in sorted(_grouped(own, grouping).items()):
            spaces.check_supported(*own[members[0]])
            if odd := next((x for x in members if own[x] != own[members[0]]), None):
                raise ValueError(
                    f"{members[0]} and {odd} cannot share the policy {name!r}: their spaces are "
                    f"{own[members[0]]} and {own[odd]}. Set agent_groups to 'spaces'."
                )
            groups.append(Group(name, tuple(members), *own[members[0]]))
        if len(groups) > _MOST_GROUPS:
            raise ValueError(
                f"agent_groups makes {len(groups)} groups; the limit is {_MOST_GROUPS}. Let more "
                "agents share a policy, as 'spaces' does for those with equal spaces."
            )
        state = state_space() if grouping.central_critic else None
        if state is not None and any(_has_key(x.observation_space, STATE_KEY) for x in groups):
            raise ValueError(
                f"The observations have a key {STATE_KEY!r}, which central_critic would replace. "
                f"Rename it, or set critic_only_keys=({STATE_KEY!r},) in place of central_critic."
            )
        heads = _agents_with_heads(groups, grouping)
        return cls(tuple(own), tuple(groups), state, masked, heads, grouping.legacy)

    @property
    def grouping(self) -> AgentGrouping:
        """The grouping that gives another env the same groups and critic."""
        groups = {group.name: group.agents for group in self.groups}
        central = self.state_space is not None
        if self.one_policy:
            return AgentGrouping("spaces", central, True, legacy=self.legacy)
        return AgentGrouping(groups, central, True, self.own_heads, self.legacy)

    @functools.cached_property
    def one_policy(self) -> bool:
        """Whether all agents share one policy, so that a row is just a view."""
        return len(self.groups) == 1 and not self.own_heads[0]

    @functools.cached_property
    def head_of(self) -> dict[str, int]:
        """The index of an agent's output layers among its group's, if it has its own."""
        return {name: index for names in self.own_heads for index, name in enumerate(names)}

    @functools.cached_property
    def group_of(self) -> tuple[int, ...]:
        """The index of each row's group."""
        places = {name: index for index, group in enumerate(self.groups) for name in group.agents}
        return tuple(places[name] for name in self.agents)

    @functools.cached_property
    def view_spaces(self) -> tuple[Space, ...]:
        """The space of each group's view."""
        return tuple(
            _as_space(self.view(x, x.observation_space, self.state_space, _mask_space(x)))
            for x in self.groups
        )

    @functools.cached_property
    def view_keys(self) -> tuple[str, ...]:
        """The key of each group's view in a row. Groups with equal views share one."""
        return tuple(
            f"view of {self.groups[self.view_spaces.index(x)].name}" for x in self.view_spaces
        )

    @functools.cached_property
    def observation_space(self) -> Space:
        if self.one_policy:
            return self.view_spaces[0]
        views = dict(zip(self.view_keys, self.view_spaces, strict=True))
        if self.head_of:
            views[AGENT_KEY] = Discrete(max(map(len, self.own_heads)))
        return Dict({GROUP_KEY: Discrete(len(self.groups)), **views})

    @functools.cached_property
    def action_space(self) -> Space:
        each = [group.action_space for group in self.groups]
        return each[0] if self.one_policy else Tuple(each)

    def is_masked(self, group: Group) -> bool:
        """Says whether the env's masks beside the observations apply to its actions."""
        return self.masked and spaces.mask_size(group.action_space) > 0

    def takes_mask(self, group: Group) -> bool:
        """Says whether the group's view adds that mask, which its observation lacks."""
        return self.is_masked(group) and not _has_key(group.observation_space, MASK_KEY)

    def view(self, group: Group, observation: Any, state: Any, mask: Any) -> Any:
        """Returns what the group's policy reads. It leaves out a `state` of None."""
        extras = {STATE_KEY: state} if self.state_space is not None and state is not None else {}
        if self.takes_mask(group):
            extras[MASK_KEY] = mask
        elif _both_masks(observation, mask):
            own = observation[MASK_KEY]
            extras[MASK_KEY] = own * (mask != 0).reshape(np.shape(own))
        elif self.state_space is None:
            return observation
        if isinstance(group.observation_space, Dict) and hasattr(observation, "keys"):
            return {key: observation[key] for key in observation} | extras
        return {OWN_KEY: observation} | extras

    def row(self, agent: int, observation: Any, state: Any, mask: Any) -> Any:
        """Returns the row of the agent at this index. A `mask` of None allows every action."""
        index = self.group_of[agent]
        if mask is None and self.takes_mask(self.groups[index]):
            mask = self._blank_views[index][MASK_KEY]
        return self._row(agent, self.view(self.groups[index], observation, state, mask))

    def blank_row(self, agent: int) -> Any:
        """Returns a placeholder row for an absent agent."""
        return self._row(agent, self._blank_views[self.group_of[agent]])

    def action(self, agent: int, row: Any) -> Any:
        """Takes an agent's own action out of its row's, which has one for each group."""
        return row if self.one_policy else row[self.group_of[agent]]

    def group_returns(self, returns: Any, present: Any) -> dict[str, Any]:
        """Returns each group's mean return over its `present` agents, from arrays by agent."""
        if len(self.groups) == 1:
            return {}
        members = np.equal.outer(range(len(self.groups)), self.group_of) & present
        return {
            f"return/{group.name}": (returns * own).sum() / own.sum()
            for group, own in zip(self.groups, members, strict=True)
            if own.any()
        }

    def describe(self) -> str:
        critic = "the global state" if self.state_space is not None else "its agent's observation"
        policies = ", ".join(f"{x.name} ({len(x.agents)})" for x in self.groups)
        shared = "one policy" if self.one_policy else f"policies for {policies}"
        if self.head_of:
            shared = f"output layers of their own, on trunks for {policies:.200}"
        return f"{len(self.agents)}, with {shared}; a critic sees {critic}"

    def to_json(self) -> dict[str, Any]:
        groups = [[x.name, list(x.agents), *map(spaces.to_json, x[2:])] for x in self.groups]
        state = None if self.state_space is None else spaces.to_json(self.state_space)
        return {
            "agents": list(self.agents),
            "groups": groups,
            "state": state,
            "masked": self.masked,
        } | ({} if self.legacy else {"headed": list(map(list, self.own_heads))})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "MultiAgentSpec":
        groups = (
            Group(name, tuple(agents), *map(spaces.from_json, own))
            for name, agents, *own in stored["groups"]
        )
        state = stored["state"] and spaces.from_json(stored["state"])
        heads = tuple(map(tuple, stored.get("headed", [()] * len(stored["groups"]))))
        legacy = "headed" not in stored
        return cls(tuple(stored["agents"]), tuple(groups), state, stored["masked"], heads, legacy)

    def _row(self, agent: int, view: Any) -> Any:
        if self.one_policy:
            return view
        index, row = self.group_of[agent], dict(zip(self.view_keys, self._blank_views, strict=True))
        if self.head_of:
            row[AGENT_KEY] = np.int32(self.head_of.get(self.agents[agent], 0))
        return row | {GROUP_KEY: np.int32(index), self.view_keys[index]: view}

    @functools.cached_property
    def _blank_views(self) -> list[Any]:
        return [spaces.map_parts(_blank, space) for space in self.view_spaces]


def _blank(name: str, leaf: Any) -> np.ndarray:
    """Returns a value that the space allows. As a mask, it forbids nothing."""
    value: Any = int(repr(MASK_KEY) in name)
    if isinstance(leaf, Box):
        value = np.clip(value, leaf.low, leaf.high)
    return np.full(leaf.shape, value + getattr(leaf, "start", 0), spaces.storage_dtype(leaf))


def _has_key(space: Space, key: str) -> bool:
    return isinstance(space, Dict) and key in space.spaces


def _both_masks(observation: Any, mask: Any) -> bool:
    return hasattr(mask, "shape") and hasattr(observation, "keys") and MASK_KEY in observation


def _mask_space(group: Group) -> Space:
    return MultiBinary(max(spaces.mask_size(group.action_space), 1))


def _as_space(parts: Any) -> Space:
    return parts if isinstance(parts, Space) else Dict(parts)


def _grouped(agents: Mapping[str, Any], grouping: AgentGrouping) -> Mapping[str, Sequence[str]]:
    if isinstance(how := grouping.groups, Mapping):
        lists = {str(name): list(map(str, x)) for name, x in how.items()}
        return _as_in_training(agents, lists) if grouping.trained else _checked(agents, lists)
    if how == "each":
        return {name: [name] for name in agents}
    kinds: list[Any] = []
    groups = collections.defaultdict(list)
    for name, own in agents.items():
        kinds += [own] * (own not in kinds)
        groups[_role(name) if how == "names" else kinds.index(own)].append(name)
    names = ["+".join(sorted(set(map(_role, x)))) for x in groups.values()]
    if len(set(names)) < len(names):
        names = [min(members) for members in groups.values()]
    return dict(zip(names, groups.values(), strict=True))


def _agents_with_heads(
    groups: Sequence[Group], grouping: AgentGrouping
) -> tuple[tuple[str, ...], ...]:
    """Lists the agents with heads of their own: those with equal spaces may still be rivals."""
    if grouping.own_heads is None:
        apart = grouping.groups == "auto" and not grouping.legacy
        return tuple(tuple(sorted(x.agents)) if apart and len(x.agents) > 1 else () for x in groups)
    for group, names in zip(groups, grouping.own_heads, strict=True):
        if names and (new := sorted(set(group.agents) - set(names))):
            raise ValueError(
                f"The env has the agent {new[0]!r}, for which the team has learned no policy. To "
                "play with new agents, train with agent_groups='spaces' or 'names'."
            )
    return grouping.own_heads


def group_for(agent: str, groups: Mapping[str, Sequence[str]]) -> str | None:
    """Finds an agent's group. One that is not listed joins the only group that has its role."""
    homes = [name for name, members in groups.items() if agent in members]
    homes = homes or [name for name, x in groups.items() if _role(agent) in map(_role, x)]
    return homes[0] if len(homes) == 1 else None


def _as_in_training(agents: Mapping[str, Any], lists: Mapping[str, list[str]]) -> Any:
    groups = {name: [x for x in agents if group_for(x, lists) == name] for name in lists}
    if sum(map(len, groups.values())) < len(agents) or not all(groups.values()):
        raise ValueError(
            f"The env has the agents {list(agents)!s:.300}, and the team's groups are "
            f"{lists!s:.300}. Each agent needs a group, and each group an agent. To play with new "
            "agents, train with agent_groups='spaces' or 'names'."
        )
    return groups


def _role(name: str) -> str:
    """Returns the name without its number."""
    return re.sub(r"[\W_]*\d+$", "", name) or "agent"


def _checked(agents: Mapping[str, Any], groups: Mapping[str, list[str]]) -> Mapping[str, list[str]]:
    listed = collections.Counter(name for members in groups.values() for name in members)
    for name in listed:
        if name not in agents:
            raise ValueError(
                f"agent_groups has {name!r}, and the env has not. {suggest(name, agents)}"
            )
    for name in agents:
        if listed[name] != 1:
            raise ValueError(f"{name!r} is in {listed[name]} of agent_groups, but must be in one.")
        if name not in groups.get(name, [name]):
            raise ValueError(
                f"agent_groups has a group {name!r}, but the agent of that name is in another "
                "group. Rename the group."
            )
    return groups
