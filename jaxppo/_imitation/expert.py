"""Records an expert's play. The expert is called from Python, so it need not be traceable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxppo import rollout
from jaxppo._host import spaces
from jaxppo._host.batch import HostEnvs, Outcome, View
from jaxppo._imitation.demonstrations import Demonstrations, checked
from jaxppo.agent import Agent
from jaxppo.envs._protocol import Env
from jaxppo.rollout._host import env_seeds
from jaxppo.types import Array, Tree

# Few enough that each plays whole episodes, whatever num_envs is.
_COMPILED_ROWS = 16


def on_host(env: Env | HostEnvs) -> HostEnvs:
    return env if isinstance(env, HostEnvs) else _Stepped(env)


def record(expert: Any, envs: HostEnvs, steps: int, key: Array) -> Demonstrations:
    act = _batched(expert, envs.count)
    view, memory = envs.reset(env_seeds(key, envs.count)), None
    ended = np.zeros(envs.count, bool)
    records, recorded = [], 0
    while recorded < steps:
        action, memory = act(view, memory, ended)
        action = _checked_actions(envs, action)
        after, outcome = envs.step(spaces.as_actions(envs.action_space, action))
        ended = outcome.terminated | outcome.truncated | ~outcome.mask
        kept = outcome.mask & (recorded + np.cumsum(outcome.mask) <= steps)
        records.append((Demonstrations(view.observation, action, view.action_mask, ended), kept))
        view, recorded = after, recorded + kept.sum()
    shown, kept = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *records)
    # Each env's steps follow the last one's, so its final step must end an episode.
    shown.ended[~np.pad(kept[:, 1:], ((0, 0), (0, 1)))] = True
    return jax.tree.map(lambda x: x[kept], shown)


def _checked_actions(envs: HostEnvs, given: Any) -> Tree:
    def check(name: str, leaf: Any, values: Any) -> np.ndarray:
        values = checked(f"A batch of the expert's {name}", leaf, values)
        if len(values) != envs.count:
            raise ValueError(f"The expert gave {len(values)} {name} for {envs.count} observations.")
        return values

    space = envs.action_space
    if isinstance(given, list) and spaces.is_nested(space):  # One action for each env.
        given = spaces.map_parts(lambda _, __, *xs: xs, space, *given, name="expert's action")
    return spaces.map_parts(check, space, given, name="actions")


def _batched(expert: Any, rows: int) -> Callable[[View, Tree, np.ndarray], tuple[Any, Tree]]:
    def act(view: View, memory: Tree, restart: np.ndarray) -> tuple[Any, Tree]:
        observation, mask = view
        if isinstance(expert, Agent):
            return expert.step(observation, memory, action_mask=mask, restart=restart)
        if hasattr(expert, "act"):
            return expert.act(observation, **({} if mask is None else {"action_mask": mask})), None
        singles = (jax.tree.map(lambda x, i=i: x[i].copy(), observation) for i in range(rows))
        return [expert(single) for single in singles], None

    return act


class _Stepped(HostEnvs):
    """A JAX env, a step at a time."""

    count = _COMPILED_ROWS

    def __init__(self, env: Env) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(functools.partial(rollout.reset, env, rows=self.count))

        @jax.jit
        def step(envs: rollout.Envs, key: Array, action: Array) -> Any:
            key, used = jax.random.split(key)
            envs, steps = rollout.scan(env, lambda *_: (action, None), envs, used, 1)
            steps = jax.tree.map(lambda x: x[:, 0], steps)
            ends = steps.terminated, steps.truncated
            return envs, key, Outcome(None, steps.reward, *ends, np.ones(self.count, bool))

        self._step = step

    def reset(self, seeds: Sequence[int]) -> View:
        self._envs, self._key = self._reset(jax.random.key(seeds[0])), jax.random.key(seeds[1])
        return View(jax.device_get(self._envs.observation), None)

    def step(self, actions: np.ndarray) -> tuple[View, Outcome]:
        self._envs, self._key, outcome = self._step(self._envs, self._key, actions)
        return jax.device_get((View(self._envs.observation, None), outcome))

    def close(self) -> None:
        """A JAX env holds nothing."""
