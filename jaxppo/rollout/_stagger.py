"""Truncates the first episodes, each at another step, so that later ones do not end together."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxppo.envs import THIS_STEP, Step, as_step, restarts
from jaxppo.types import Array, Tree

STAGGERED = f"{THIS_STEP}truncated by stagger_steps"


def first_lengths(steps: int, envs: int) -> np.ndarray:
    """Returns the lengths of the envs' first episodes, spread evenly up to `steps`."""
    return -(-np.arange(1, envs + 1) * steps // envs)


@dataclasses.dataclass(frozen=True)
class Staggered:
    """A JAX env whose state also counts down to a truncation. It is 0, for none, after a reset."""

    env: Any

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        state, observation = self.env.reset(key)
        return (state, jnp.int32(0)), observation

    @property
    def restart(self) -> Any:
        return self._restart if restarts(self.env) else None

    def _restart(self, state: Tree, key: Array) -> tuple[Tree, Tree]:
        inner, observation = self.env.restart(state[0], key)
        return (inner, jnp.int32(0)), observation

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        step, left = as_step(self.env, self.env.step(state[0], action, key)), state[1]
        staggered = (left == 1) & ~jnp.logical_or(step.terminated, step.truncated)
        return step._replace(
            state=(step.state, jnp.maximum(left - 1, 0)),
            truncated=jnp.logical_or(step.truncated, staggered),
            info={**(step.info or {}), STAGGERED: staggered},
        )
