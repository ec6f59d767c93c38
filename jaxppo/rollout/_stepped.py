"""Copies of a JAX env that Python steps, for an expert or a camera that cannot be traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._devices import programs
from jaxppo._python_envs import EpisodeEnd, EpisodeTracker, Outcome, PolicyInput, PythonEnvs
from jaxppo.envs import Env, agent_spec_of, logged_info, reset_batch, traced
from jaxppo.rollout._agent_axis import AgentAxis
from jaxppo.rollout._scan import Envs, Steps, scan_with_memory, split_keys
from jaxppo.types import Array, Tree

_OUTCOME = "next_observation", "reward", "terminated", "truncated"


class SteppedJaxEnvs(PythonEnvs):
    """Steps JAX envs. One env chains its keys, and a batch splits them as a rollout does."""

    description = "JAX, stepped from Python"

    def __init__(self, env: Env, count: int) -> None:
        self.agent_spec, self._axis, self._env_count = agent_spec_of(env), AgentAxis.of(env), count
        self.count = count * self.num_agents
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = programs.Shared(functools.partial(_reset, env))
        self._step = programs.Shared(functools.partial(_step, env, count))

    @property
    def state(self) -> Tree:
        return self._envs.state

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        first, count = jax.random.key(seeds[0]), self._env_count
        if count == 1:
            keys = jax.random.split(first)
            self._key, keys = keys[0], keys[1:]
        else:
            self._key, keys = jax.random.key(seeds[1]), jax.random.split(first, count)
        self._envs, self._episodes = Envs(*self._reset(keys)), EpisodeTracker(count)
        return self._view()

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        self._envs, self._key, results = self._step(self._envs, self._key, actions)
        rows, (reward, *ends, info) = jax.device_get(results)
        by_env = Outcome(None, reward, ends[0], ends[1], np.ones(self._env_count, bool))
        endings: dict[int, EpisodeEnd | None] = {}
        for row, total, length, _ in self._episodes.add(by_env):
            last_info = {name: float(x[row]) for name, x in info.items()}
            endings[row * self.num_agents] = EpisodeEnd(last_info, (total, length))
        return self._view(), Outcome(**rows, mask=np.ones(self.count, bool), endings=endings)

    def call_with_envs(
        self, function: Callable[[Any, Any], Any], values: Sequence[Any]
    ) -> list[Any]:
        """Returns `function(value, state)` for each row, with the state of its env."""
        states = jax.tree.map(lambda x: x if _is_key(x) else np.asarray(x), self.state)
        return [
            function(value, jax.tree.map(lambda x, i=row // self.num_agents: x[i], states))
            for row, value in enumerate(values)
        ]

    def _view(self) -> PolicyInput:
        return PolicyInput(self._axis.to_rows(jax.device_get(self._envs.observation)), None)


def _is_key(x: Array) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _reset(env: Env, keys: Array) -> Tree:
    return reset_batch(traced(env), keys)


def _step(env: Env, count: int, envs: Envs, key: Array, action: Tree) -> Tree:
    key, used = jax.random.split(key)
    if count == 1:
        keys = jnp.stack([used, jax.random.fold_in(used, 1)]).reshape(1, 1, 2)
    else:
        _, keys = split_keys(used, 1, count)
    axis, env = AgentAxis.of(env), traced(env)
    action = axis.to_envs(action)
    envs, _, steps = scan_with_memory(env, lambda *_: (action, None, None), envs, None, None, keys)
    rows: Steps = axis.rows_of(steps)
    by_env = steps.reward, steps.terminated, steps.truncated, logged_info(steps.info)
    results = {name: getattr(rows, name) for name in _OUTCOME}, by_env
    return envs, key, jax.tree.map(lambda x: x[:, 0], results)
