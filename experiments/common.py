"""What the methods' scripts share: two tasks, each as a JAX env and as a Gymnasium env."""

import dataclasses
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxppo
from jaxppo import envs, losses

LOG_COST = {"cost": losses.Term(lambda now, batch: batch.info["cost"], weight=0.0)}


@dataclasses.dataclass(frozen=True)
class MountainCar:
    """Gymnasium's MountainCar-v0, with a reward of 1 for the flag in 180 steps. Pushing costs."""

    gravity: float = 0.0025
    observation_space = gymnasium.spaces.Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07]))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, key):
        car = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return (car, 0), car

    def step(self, state, action, key):
        (place, speed), time = state
        speed = jnp.clip(
            speed + 0.001 * (action - 1) - self.gravity * jnp.cos(3 * place), -0.07, 0.07
        )
        place = jnp.clip(place + speed, -1.2, 0.6)
        car, won = jnp.array([place, jnp.where(place > -1.2, speed, 0.0)]), place >= 0.5
        return envs.Step((car, time + 1), car, 1.0 * won, won, time >= 179, {"cost": action != 1})


class SparseAndCostly(gymnasium.Wrapper):
    def step(self, action):
        car, _, won, truncated, _ = self.env.step(action)
        return car, float(won), won, truncated, {"cost": action != 1}


class Pendulum(envs.Pendulum):
    """Its cost is the share of the motor's full torque that a step uses."""

    def step(self, state, action, key):
        return super().step(state, action, key)._replace(info={"cost": jnp.abs(action[0]) / 2})


class TorqueCost(gymnasium.Wrapper):
    def step(self, action):
        *rest, _ = self.env.step(action)
        return *rest, {"cost": abs(action[0]) / 2}


CARTPOLE = {"JAX": "CartPole-v1", "Gymnasium": "gymnasium:CartPole-v1"}
PENDULUM = {"JAX": Pendulum(), "Gymnasium": lambda: TorqueCost(gymnasium.make("Pendulum-v1"))}
MOUNTAIN_CAR = {
    "JAX": MountainCar(),
    "Gymnasium": lambda: SparseAndCostly(gymnasium.make("MountainCar-v0", max_episode_steps=180)),
}
CAR_CONFIG = jaxppo.Config(env=MountainCar(), num_envs=16, learning_rate=1e-3, entropy_coef=0.01)


def options(steps, seeds=1):
    """Reads `SCRIPT [STEPS [SEEDS]]`, and returns the steps and the seeds."""
    given = [*map(int, sys.argv[1:3])]
    steps, seeds = given + [steps, seeds][len(given) :]
    return steps, range(seeds)


def train_with_a_break(config):
    """Stops a run halfway, and resumes it from its checkpoint."""
    halfway = (*config.callbacks, lambda now: now.iteration >= config.planned_iterations // 2)
    stopped = jaxppo.train(config.replace(callbacks=halfway, quiet=True))
    return jaxppo.train(config.replace(run_dir=stopped.run_dir, quiet=True))


def late(result, metric):
    """Returns a metric's mean over the last fifth of a run."""
    values = result.history[metric]
    return np.nanmean(values[len(values) * 4 // 5 :])
