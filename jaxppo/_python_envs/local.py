"""Calls a user's function for each env that this process steps."""

from collections.abc import Callable
from typing import Any

import gymnasium

from jaxppo._python_envs.batch import EnvList, PythonEnvs
from jaxppo._python_envs.multi_agent import AgentGrouping
from jaxppo._python_envs.pettingzoo import ParallelEnvs, is_pettingzoo

_MOST_AGENTS = 1_000_000


def is_one_env(env: Any) -> bool:
    """Whether a batch of it takes more of them."""
    return isinstance(env, gymnasium.Env) or is_pettingzoo(env)


def local_envs(
    make: Callable[[], Any], count: int, grouping: AgentGrouping, *made: Any
) -> PythonEnvs:
    """`made` is the first env, if `make` has been called already."""
    (first,) = made or [make()]
    agents = len(getattr(first, "possible_agents", ())) if is_pettingzoo(first) else 1
    if count * agents > _MOST_AGENTS:
        raise ValueError(
            f"{count:,} envs of {agents:,} agents make {count * agents:,} agents in one process, "
            f"but the limit is {_MOST_AGENTS:,}. Lower num_envs."
        )
    envs = [first, *(make() for _ in range(count - 1 if is_one_env(first) else 0))]
    opened = ParallelEnvs(envs, grouping) if is_pettingzoo(first) else EnvList(envs)
    if len({id(env.unwrapped) for env in envs}) < count:
        raise ValueError("The env function returned one env twice; it must make a new one.")
    return opened
