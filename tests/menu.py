"""Envs with any spaces, compiled and on the host, that check their actions; and users' modules."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from gymnasium.vector import SyncVectorEnv
from host_envs import LENGTH, HostMenu, is_legal, masks, with_mask

from jaxppo._python_envs.spaces import map_leaves, storage_dtype
from jaxppo.envs import Step


@dataclasses.dataclass(frozen=True)
class Menu:
    """Shows random observations, and pays 1 for each legal action. Some episodes are cut."""

    seen: Any
    action_space: Any
    masked: bool = False

    @property
    def observation_space(self):
        return with_mask(self.seen, self.action_space) if self.masked else self.seen

    def reset(self, key):
        return (0, key), self._observe(0, key)

    def step(self, state, action, key):
        time, cut = state[0] + 1, jax.random.bernoulli(state[1])
        legal = is_legal(self.action_space, action, self._mask(state[0]), jnp)
        over = time == LENGTH
        return Step((time, key), self._observe(time, key), legal, over & ~cut, over & cut)

    def _mask(self, time):
        return jnp.asarray(masks(self.action_space))[time] if self.masked else None

    def _observe(self, time, key):
        self.seen.seed(0)
        samples, pick = [self.seen.sample() for _ in range(16)], jax.random.randint(key, (), 0, 16)
        seen = map_leaves(
            lambda leaf, *xs: jnp.array(xs, storage_dtype(leaf))[pick], self.seen, *samples
        )
        return {"action_mask": self._mask(time), "seen": seen} if self.masked else seen


class Flat(nnx.Module):
    def __init__(self, example, rngs):
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(example))
        self.layer = nnx.Linear(size, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, inputs):
        x = jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(inputs)], axis=1)
        return self.dropout(jnp.tanh(self.layer(x)))


class Normed(linen.Module):
    gain: float = 1.0

    @linen.compact
    def __call__(self, inputs):
        x = jnp.concatenate(jax.tree.leaves(inputs), axis=1)
        return self.gain * linen.LayerNorm()(linen.Dense(8)(x))


def host(*arguments):
    return functools.partial(HostMenu, *arguments)


def vector(mode, *arguments):
    return SyncVectorEnv([host(*arguments)] * 4, autoreset_mode=mode)
