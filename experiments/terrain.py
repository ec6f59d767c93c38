"""Each env has a terrain curriculum of its own, through `restart`, and each episode a new mass."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
from common import CAR_CONFIG, late, options, train_with_a_break

import jaxppo

TOP = 10


@dataclasses.dataclass(frozen=True)
class Valley:
    """A car must climb out of a valley that deepens with the level. Its mass is not observed."""

    first_level: int
    observation_space = gymnasium.spaces.Box(-jnp.inf, jnp.inf, (3,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, key):
        return self.start(self.first_level, key)

    def restart(self, state, key):
        has_won = state["place"] >= 0.5
        level = state["level"] + jnp.where(has_won, 1, -1)
        return self.start(jnp.clip(level, self.first_level, TOP), key)

    def start(self, level, key):
        place, mass = jnp.array([-0.6, 0.8]) + jnp.array([0.2, 0.4]) * jax.random.uniform(key, 2)
        state = {"level": level, "mass": mass, "place": place, "speed": 0.0, "time": 0}
        return state, jnp.array([place, 0.0, level])

    def step(self, state, action, key):
        slope = state["level"] / TOP * jnp.cos(3 * state["place"])
        speed = state["speed"] + 0.001 * (action - 1) / state["mass"] - 0.0025 * slope
        place = jnp.maximum(state["place"] + speed, -1.2)
        speed, has_won = jnp.where(place > -1.2, speed, 0.0), place >= 0.5
        state = state | {"place": place, "speed": speed, "time": state["time"] + 1}
        observation, info = jnp.array([place, speed, state["level"]]), {"level": state["level"]}
        return state, observation, 1.0 * has_won, has_won, state["time"] >= 180, info


steps, seeds = options(409_600)
for name, env in {"with the curriculum": Valley(0), "without": Valley(TOP)}.items():
    for seed in seeds:
        config = CAR_CONFIG.replace(env=env, total_steps=steps, seed=seed, entropy_coef=0.05)
        result = train_with_a_break(config)
        success = jaxppo.evaluate(result.agent, Valley(TOP), episodes=100).mean_return
        print(f"{name}: level {late(result, 'episode/level'):.1f}, success {success:.2f} at {TOP}")
