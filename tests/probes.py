"""Small envs whose right answers are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxppo
from jaxppo.envs import Step


def box(*shape, limit=1.0):
    return spaces.Box(-limit, limit, shape, np.float32)


@dataclasses.dataclass(frozen=True)
class Aim:
    """One step: aim at half of the observation."""

    observation_space = box(8)
    action_space = box(8)

    def reset(self, key):
        target = jax.random.uniform(key, (8,), minval=-1, maxval=1)
        return target, target

    def step(self, state, action, key):
        return Step(state, state, -jnp.abs(action - state / 2).sum(), True, False)


def aim_config(width, **fields):
    return jaxppo.Config(
        env=Aim(),
        num_envs=32,
        rollout_steps=8,
        minibatches=4,
        epochs=10,
        total_steps=61_440,
        network=jaxppo.networks.MLP((width, width)),
        **fields,
    )


@dataclasses.dataclass(frozen=True)
class Counter:
    """Counts from 0 to `length` whatever the action, with the same reward at each step."""

    length: int = 3
    reward: float = 1.0
    truncates: bool = False

    observation_space = box(1, limit=1000)
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, state, action, key):
        state = state + 1
        over = state[0] >= self.length
        ends = over & (not self.truncates), over & self.truncates
        return Step(state, state, self.reward, *ends, {"final_count": state[0]})


@dataclasses.dataclass(frozen=True)
class Sign:
    """One step: action 1 pays for a positive observation, and action 0 for a negative one."""

    offset: float = 0.0

    observation_space = box(1, limit=np.inf)
    action_space = spaces.Discrete(2)

    def reset(self, key):
        sign = jax.random.rademacher(key, (1,), jnp.float32)
        return sign, sign + self.offset

    def step(self, state, action, key):
        return Step(state, state + self.offset, (action == 1) == (state[0] > 0), True, False)


@dataclasses.dataclass(frozen=True)
class Bulky:
    """A large state. It shows a number drawn at the reset, and ends at random in either way."""

    end_rate: float = 0.2
    size: int = 100

    observation_space = box(2, limit=1000)
    action_space = spaces.Discrete(2)

    def reset(self, key):
        state = jax.random.uniform(key, (self.size,)).at[1].set(0)
        return state, state[:2]

    def step(self, state, action, key):
        state, luck = state.at[1].add(1), jax.random.uniform(key) / self.end_rate
        return Step(state, state[:2], action * state[-1], luck < 0.5, (luck >= 0.5) & (luck < 1))


@dataclasses.dataclass(frozen=True)
class Glimpse:
    """Two steps: action 1 pays for a bright image, and action 0 for a dark one."""

    side: int = 6
    action_space = spaces.Discrete(2)

    @property
    def observation_space(self):
        return spaces.Box(0, 255, (self.side, self.side, 3), np.uint8)

    def reset(self, key):
        shade = jax.random.randint(key, (), 0, 256)
        return (shade, 0), self._image(shade)

    def step(self, state, action, key):
        shade, time = state[0], state[1] + 1
        return Step((shade, time), self._image(shade), action == shade // 128, False, time == 2)

    def _image(self, shade):
        return jnp.full(self.observation_space.shape, shade, jnp.uint8)


def tiny(**fields):
    """A config that compiles and runs quickly: four iterations of 64 steps."""
    defaults = {
        "env": "CartPole-v1",
        "num_envs": 4,
        "rollout_steps": 16,
        "total_steps": 256,
        "epochs": 2,
        "minibatches": 2,
        "network": jaxppo.networks.MLP((8,)),
        "devices": 1,
        "quiet": True,
    }
    return jaxppo.Config(**defaults | fields)


def first_rollout(config):
    """Returns the first trajectory that a run would learn from, and its metrics."""
    with config.build() as task:
        key = jax.random.key(0)
        variables = task.new_variables(key)
        collect = task.collector.collect
        collect = jax.jit(collect) if task.collector.traceable else collect
        _, trajectory, metrics = collect(variables, task.collector.init(variables, key), key)
        return jax.device_get(trajectory), metrics, task.learner.policy, variables


def assert_trees_close(ours, theirs, atol=0.0, rtol=0.0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol, atol, False), ours, theirs)


def assert_same_run(ours, theirs, tolerance=1e-4):
    assert ours.history.keys() == theirs.history.keys()
    for name, column in theirs.history.items():
        if not name.startswith("time/"):
            np.testing.assert_allclose(
                ours.history[name], column, tolerance, tolerance, err_msg=name
            )
    assert_trees_close(ours.agent.params, theirs.agent.params, tolerance)


def all_finite(tree):
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def differ(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(not np.array_equal(a, b) for a, b in pairs)
