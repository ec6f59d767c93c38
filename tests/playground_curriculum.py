"""Playground's CartpoleBalance with a curriculum and random masses, for runs in subprocesses."""

import jax.numpy as jnp
from mujoco_playground import registry, wrapper

from benchmarks.docking import randomize
from jaxppo.envs import Brax

LEVEL = "AutoResetWrapper_preserve_info"


class Wind(wrapper.Wrapper):
    """Pushes the cart harder, the more that the env has earned in all of its episodes."""

    def reset(self, rng):
        state = self.env.reset(rng)
        return state.replace(info=state.info | {LEVEL: 0.0}, metrics=state.metrics | {"wind": 0.0})

    def step(self, state, action):
        wind = state.info[LEVEL] / 1000
        data = state.data.replace(qfrc_applied=jnp.array([wind, 0]))
        state = self.env.step(state.replace(data=data), action)
        info = state.info | {LEVEL: state.info[LEVEL] + state.reward}
        return state.replace(info=info, metrics=state.metrics | {"wind": wind})


def make():
    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    return Brax(Wind(env), episode_length=7, randomization_fn=randomize)
