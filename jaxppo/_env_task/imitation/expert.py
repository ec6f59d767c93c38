"""Records an expert's play. The expert is called from Python, so it need not be traceable."""

import inspect
from typing import Any

import jax
import numpy as np

from jaxppo._env_task.agent import Agent, keep_inactive_memory
from jaxppo._env_task.imitation.demonstrations import Demonstrations, checked
from jaxppo._python_envs import Actor, PolicyInput, PythonEnvs, spaces, transitions
from jaxppo._utils.cache_scope import uncached
from jaxppo.rollout import env_seeds
from jaxppo.types import Array, Tree


def record(expert: Any, envs: PythonEnvs, steps: int, key: Array) -> Demonstrations:
    """Lets the expert play exactly `steps` steps, and returns them env by env."""
    records, recorded = [], 0
    act, seeds = _actor(expert, envs), env_seeds(key, envs.count)
    for view, action, outcome, ended in transitions(envs, act, envs.action_space, seeds):
        kept = outcome.mask & (recorded + np.cumsum(outcome.mask) <= steps)
        records.append((Demonstrations(view.observation, action, view.action_mask, ended), kept))
        recorded += kept.sum()
        if recorded == steps:
            break
    data, kept = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *records)
    # An end belongs to the last step that was kept: an agent may end while inactive. And each
    # row's steps follow the last one's, so its final step must end an episode.
    data.ended[:, -1] = True
    ends_before = np.cumsum(data.ended) - data.ended.ravel()
    ended = np.diff(ends_before[kept.ravel()], append=data.ended.sum()) > 0
    return jax.tree.map(lambda x: x[kept], data)._replace(ended=ended)


def _checked_actions(envs: PythonEnvs, given: Any) -> Tree:
    def check(name: str, leaf: Any, values: Any) -> np.ndarray:
        values = checked(f"A batch of the expert's {name}", leaf, values)
        if len(values) != envs.count:
            raise ValueError(f"The expert gave {len(values)} {name} for {envs.count} observations.")
        return values

    space = envs.action_space
    if isinstance(given, list) and spaces.is_nested(space):  # One action for each env.
        given = spaces.map_parts(lambda _, __, *xs: xs, space, *given, name="expert's action")
    return spaces.map_parts(check, space, given, name="actions")


def _needs_two_arguments(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # An agent, or a built-in function.
        return False
    positional = (x for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
    return sum(x.default is x.empty for x in positional) == 2


def _actor(expert: Any, envs: PythonEnvs) -> Actor:
    sees_env = _needs_two_arguments(expert)

    def act(view: PolicyInput, memory: Tree, restart: np.ndarray) -> tuple[Tree, Tree]:
        observation, mask = view
        if isinstance(expert, Agent):
            memory = expert._memory(memory, envs.count, restart)
            action, after = expert.step(observation, memory, action_mask=mask)
            memory = keep_inactive_memory(envs, memory, after)
        elif hasattr(expert, "act"):
            action = expert.act(observation, **({} if mask is None else {"action_mask": mask}))
        else:
            rows = range(envs.count)
            singles = (jax.tree.map(lambda x, i=i: x[i].copy(), observation) for i in rows)
            action = (
                envs.call_with_envs(expert, list(singles))
                if sees_env
                else list(map(expert, singles))
            )
        return _checked_actions(envs, action), memory

    return act if isinstance(expert, Agent) else uncached(act)
