"""Copies of a JAX env that Python steps, for an expert or a camera that cannot be traced."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._python_envs import Outcome, PythonEnvs, View
from jaxppo.envs import Env, reset_batch
from jaxppo.rollout._scan import Envs, scan_with_memory, split_keys
from jaxppo.types import Array, Tree


class SteppedJaxEnvs(PythonEnvs):
    """A single env takes its keys from one chain, and a batch splits them as a rollout does."""

    description = "JAX, stepped from Python"

    def __init__(self, env: Env, count: int) -> None:
        self.count = count
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(functools.partial(reset_batch, env))
        self._step = jax.jit(functools.partial(_step, env, count))

    @property
    def state(self) -> Tree:
        return self._envs.state

    def reset(self, seeds: Sequence[int]) -> View:
        first = jax.random.key(seeds[0])
        if self.count == 1:
            keys = jax.random.split(first)
            self._key, keys = keys[0], keys[1:]
        else:
            self._key, keys = jax.random.key(seeds[1]), jax.random.split(first, self.count)
        self._envs = Envs(*self._reset(keys))
        return View(jax.device_get(self._envs.observation), None)

    def step(self, actions: Any) -> tuple[View, Outcome]:
        self._envs, self._key, results = self._step(self._envs, self._key, actions)
        observation, results = jax.device_get((self._envs.observation, results))
        return View(observation, None), Outcome(**results, mask=np.ones(self.count, bool))

    def close(self) -> None:
        """A JAX env holds nothing."""


def _step(env: Env, count: int, envs: Envs, key: Array, action: Tree) -> Tree:
    key, used = jax.random.split(key)
    if count == 1:
        keys = jnp.stack([used, jax.random.fold_in(used, 1)]).reshape(1, 1, 2)
    else:
        _, keys = split_keys(used, 1, count)
    envs, _, steps = scan_with_memory(env, lambda *_: (action, None, None), envs, None, None, keys)
    names = "next_observation", "reward", "terminated", "truncated"
    return envs, key, jax.tree.map(lambda x: x[:, 0], {x: getattr(steps, x) for x in names})
