"""PettingZoo's parallel envs, with a row for each agent that may ever take part."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxppo._python_envs import api_checks, faults, spaces
from jaxppo._python_envs.batch import ListedEnvs, PolicyInput
from jaxppo._python_envs.episodes import EpisodeEnd, Outcome
from jaxppo._python_envs.faults import EnvFault
from jaxppo._python_envs.infos import columns
from jaxppo._python_envs.multi_agent import AgentGrouping, MultiAgentSpec
from jaxppo._python_envs.readers import read_ends, read_rewards, stack_masks
from jaxppo._python_envs.spaces import MASK_KEY
from jaxppo._store import declarations
from jaxppo._utils.messages import Once

_STEP = "observations, rewards, terminations, truncations and infos"
_CONVERT = "Give the module's parallel_env, or convert with pettingzoo.utils.aec_to_parallel."
_WRAP_TURNS = (
    "This game changes after each move, so PettingZoo cannot convert it. Wrap it in a ParallelEnv "
    "whose agents lists only the player to move, or use one of pgx's games, such as 'pgx:chess'."
)


def is_pettingzoo(env: Any) -> bool:
    return isinstance(env, api_checks.imported(*api_checks.PETTINGZOO_BASES))


class ParallelEnvs(ListedEnvs):
    library = "PettingZoo"

    def __init__(self, envs: Sequence[Any], grouping: AgentGrouping) -> None:
        self.first = first = envs[0]
        self.name = str(getattr(first, "metadata", {}).get("name", type(first.unwrapped).__name__))
        self.declared = declarations.shared_entries(first.unwrapped, envs[-1].unwrapped)
        with faults.naming(self.name):
            self.agent_spec = agent_spec = _agent_spec(first, grouping)
            # `_agent_spec` has reset the first. Unless all are, results depend on the workers.
            for env in envs[1:]:
                _reset(env, seed=0)
        self.observation_space = agent_spec.observation_space
        self.action_space = agent_spec.action_space
        once = Once()
        self._sub_envs = [_AgentRows(env, agent_spec, self.name, once) for env in envs]
        self.count = len(envs) * self.num_agents

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        for env, seed in zip(self._sub_envs, seeds[:: self.num_agents], strict=True):
            env.reset(seed=seed)
        return self._view()

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        actions, size = spaces.unstack(self.action_space, actions, self.count), self.num_agents
        acted = np.logical_not(self.resetting)
        steps = [x.step(actions[i * size : (i + 1) * size]) for i, x in enumerate(self._sub_envs)]
        rows, rewards, terminated, truncated, infos = (
            list[Any](itertools.chain(*part)) for part in zip(*(x[:5] for x in steps), strict=True)
        )
        # Read before any reset, because an env may reuse its observations' memory.
        true_next = spaces.stack(self.observation_space, rows)
        info = columns(list(map(self._info_reader.of_one, infos))) if self._info_reader else {}
        over = np.array([step.over for step in steps])
        playing = acted | np.concatenate([step.waited for step in steps])
        staggered, endings = self._first_episodes.truncate(over), dict[int, EpisodeEnd | None]()
        for index in np.flatnonzero(over | staggered).tolist():
            env = self._sub_envs[index]
            endings[index * size] = None if staggered[index] else env.ending()
            env.reset()
        ends = np.array(terminated), np.array(truncated) | (staggered.repeat(size) & playing)
        outcome = Outcome(true_next, np.array(rewards, np.float32), *ends, acted, endings, info)
        return self._view(), outcome

    def _view(self) -> PolicyInput:
        self.resetting = ~np.concatenate([env.present for env in self._sub_envs])
        rows = [row for env in self._sub_envs for row in env.rows]
        return PolicyInput(spaces.stack(self.observation_space, rows), None)


class _AgentSteps(NamedTuple):
    """One env's step. The sequences are by row."""

    next_rows: Sequence[Any]
    rewards: Any
    terminated: Any
    truncated: Any
    infos: Sequence[Any]
    over: bool
    waited: np.ndarray
    """True for the agents that sat out this step. Its rewards and ends belong to their last one."""


class _AgentRows:
    """One PettingZoo env, with a row for each agent, and attributes as a Gymnasium env has."""

    def __init__(self, env: Any, agent_spec: MultiAgentSpec, name: str, once: Once) -> None:
        self._env, self._agent_spec, self.unwrapped = env, agent_spec, env.unwrapped
        self._warn = lambda kind, clause: once.warn(kind, faults.sentence(name, clause))
        self._masked_rows = set[int]()
        self.close = env.close

    def reset(self, **arguments: Any) -> None:
        observations, infos = _reset(self._env, **arguments)
        self._names = list(self._env.possible_agents)
        self._returns, self._length = np.zeros(len(self._names)), 0
        self._took_part, self._last_infos = np.zeros(len(self._names), bool), dict[int, Any]()
        self._waiting, self._came_back = np.zeros((2, len(self._names)), bool)
        self._latest = self._observe(observations, infos, self._env.agents)
        if not self.present.any():
            raise EnvFault("agents is empty after reset. List those that act first.")

    def step(self, actions: Sequence[Any]) -> _AgentSteps:
        names, acted, waited, before = self._names, self.present, self._waiting, self.rows
        acting = np.flatnonzero(acted).tolist()
        result = self._env.step({names[i]: self._agent_spec.action(i, actions[i]) for i in acting})
        if not _is_dicts(result, 5):
            raise EnvFault(f"step must return five dicts by agent: {_STEP}.")
        observations, rewards, *flags, infos = result
        if missing := [names[i] for i in acting if names[i] not in rewards]:
            self._warn("no reward", f"{missing[0]} acted and got no reward, which counts as 0.")
        reward = read_rewards([rewards.get(name, 0) for name in names], len(names))
        ends = [[flag.get(name, False) for name in names] for flag in flags]
        terminated, truncated = read_ends(ends[0], ends[1], len(names))
        over = self._is_over(terminated | truncated)
        seen = self._observe(observations, infos, () if over else self._env.agents)
        playing = acted | waited
        self._refuse_late_rewards(reward, playing)
        time_limit = truncated & ~terminated
        if unobserved := [names[i] for i in acting if time_limit[i] and i not in seen]:
            self._warn(
                "no last observation",
                f"{unobserved[0]} was truncated without a last observation, so the value of the "
                "one before stands for the rest. Return one for each agent that acted.",
            )
        self._returns += reward
        self._length += 1
        self._took_part |= acted
        self._came_back |= waited & self.present
        self._latest |= seen
        self._waiting = playing & ~(self.present | terminated | truncated)
        if over or self._agent_spec.legacy:
            # One that has taken turns would have gone on but for a time limit. Others have left.
            timed_out = self._waiting & self._came_back & time_limit.any()
            terminated, truncated = terminated | (self._waiting & ~timed_out), truncated | timed_out
            self._waiting = np.zeros_like(waited)
        self._last_infos |= {
            i: EpisodeEnd.of(infos.get(names[i])).info
            for i in np.flatnonzero(playing & ~self.present).tolist()
            if acted[i] or infos.get(names[i])
        }
        return _AgentSteps(
            [self._latest.get(i, row) for i, row in enumerate(before)],
            np.where(playing, reward, 0),
            terminated & playing,
            truncated & playing,
            [infos.get(name) if x else None for name, x in zip(names, acted, strict=True)],
            over,
            waited,
        )

    def ending(self) -> EpisodeEnd:
        """Returns the episode's return and info, as means over the agents that took part."""
        given = columns(list(self._last_infos.values()))
        info = {name: np.nanmean(values) for name, values in given.items()}
        info |= self._agent_spec.group_returns(self._returns, self._took_part)
        total = float(self._returns.sum() / self._took_part.sum())
        return EpisodeEnd({name: float(x) for name, x in info.items()}, (total, self._length))

    def __dir__(self) -> set[str]:
        """Lists the env's names, from which an error suggests one."""
        return {*dir(self._env), *dir(self.unwrapped)}

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._owner(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def _is_over(self, ended: np.ndarray) -> bool:
        names = set(itertools.compress(self._names, ended))
        if (over := names.issuperset(self._env.agents)) and self._env.agents:
            self._warn(
                "ended and listed",
                "all agents have ended, but are still in agents, and that counts as the episode's "
                "end. Empty agents at an end, and do not end an agent that plays on.",
            )
        return over

    def _refuse_late_rewards(self, reward: np.ndarray, playing: np.ndarray) -> None:
        late = (reward != 0) & self._took_part & ~(playing | self.present)
        if late.any() and not self._agent_spec.legacy:
            raise EnvFault(
                f"{self._names[late.argmax()]} got a reward after it had been terminated or "
                "truncated, and no policy could learn from that. Give it 0, or end the agent only "
                "once it has been paid: until then it may be left out of agents."
            )

    def _owner(self, name: str) -> Any:
        is_outer = name in vars(self._env) or hasattr(type(self._env), name)
        return self._env if is_outer else self.unwrapped

    def _observe(self, observations: Any, infos: Any, agents: Sequence[Any]) -> dict[int, Any]:
        """Notes who acts next and on what. Returns a row for each agent that has observed."""
        agent_spec, names = self._agent_spec, self._names
        known, listed = set(names), set(agents)
        for name in agents:
            if name not in known:
                raise EnvFault(f"the agent {name!r} is not in possible_agents. List all there.")
            if name not in observations:
                raise EnvFault(f"{name!r} is in agents, but has no observation.")
        self.present = np.array([name in listed for name in names])
        state = None
        if agent_spec.state_space is not None:
            state = _global_state(self._env, observations)
        seen = {
            row: agent_spec.row(row, observations[name], state, self._mask(row, infos.get(name)))
            for row, name in enumerate(names)
            if name in observations
        }
        self.rows = [seen[i] if x else agent_spec.blank_row(i) for i, x in enumerate(self.present)]
        return seen

    def _mask(self, row: int, info: Any) -> np.ndarray | None:
        if not self.present[row]:
            return None
        if not _has_mask(info):
            if row in self._masked_rows:
                raise EnvFault(f"{self._names[row]}'s {faults.MISSING_MASK}")
            return None
        if not self._agent_spec.masked:
            raise EnvFault(faults.MISSING_MASK)
        self._masked_rows.add(row)
        return stack_masks([info[MASK_KEY]])[0]


def _agent_spec(env: Any, grouping: AgentGrouping) -> MultiAgentSpec:
    if hasattr(env, "agent_iter"):
        advice = _CONVERT if getattr(env, "metadata", {}).get("is_parallelizable") else _WRAP_TURNS
        raise EnvFault(f"the API is PettingZoo's AEC, and jaxppo needs its parallel API. {advice}")
    observations, infos = _reset(env, seed=0)  # Only then do masks and the state show.
    if not hasattr(env, "possible_agents"):
        raise EnvFault("there is no possible_agents. List there every agent that may take part.")
    agents = {x: (env.observation_space(x), env.action_space(x)) for x in env.possible_agents}

    def state_space() -> gymnasium.Space:
        return spaces.like(_global_state(env, observations))

    return MultiAgentSpec.of(agents, grouping, state_space, any(map(_has_mask, infos.values())))


def _global_state(env: Any, observations: Mapping[Any, Any]) -> Any:
    """Returns the env's state, or else all agents' observations joined, with zeros if absent."""
    # PettingZoo's own `state` only raises, and fails otherwise in an env without `metadata`.
    bases: Any = api_checks.imported(*api_checks.PETTINGZOO_BASES)
    if type(env.unwrapped).state not in [base.state for base in bases]:
        with contextlib.suppress(NotImplementedError):
            if (state := env.state()) is not None:
                return state
    own = ((env.observation_space(name), observations.get(name)) for name in env.possible_agents)
    flatten, size = gymnasium.spaces.flatten, gymnasium.spaces.flatdim
    parts: Any = [np.zeros(size(space)) if x is None else flatten(space, x) for space, x in own]
    return np.concatenate(parts, dtype=np.float32)


def _reset(env: Any, **arguments: Any) -> tuple[Any, Any]:
    if not _is_dicts(result := env.reset(**arguments), 2):
        raise EnvFault("reset must return two dicts by agent: observations and infos.")
    return result


def _is_dicts(result: Any, count: int) -> bool:
    is_right = isinstance(result, tuple | list) and len(result) == count
    return is_right and all(hasattr(part, "keys") for part in result)


def _has_mask(info: Any) -> bool:
    return hasattr(info, "keys") and info.get(MASK_KEY) is not None
