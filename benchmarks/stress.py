"""The stability benchmark's tasks and its verdict on a run. It imports no learner."""

import dataclasses

import numpy as np

STEPS = 61_440
TASKS = {
    "aim": {"num_envs": 32, "rollout_steps": 8, "minibatches": 4, "epochs": 10, "gamma": 0.99},
    "pendulum": {"num_envs": 8, "rollout_steps": 128, "minibatches": 8, "epochs": 10, "gamma": 0.9},
}
BEST_RETURN = {"aim": 0.0, "pendulum": -150.0, "cartpole": 500.0, "acrobot": -80.0}
BEST_RETURN |= {"recall": 1.0, "glimpse": 2.0, "bits": 1.0}
_STRETCHES = 10


@dataclasses.dataclass(frozen=True)
class Grid:
    width: int
    rates: tuple = (3e-4, 3e-3, 1e-2)
    bonuses: tuple = (0.0, 0.05, 0.5)
    scales: tuple = (1e-3, 1.0, 1e6)
    seeds: int = 1


def verdict(task, returns, went_non_finite):
    """Judges a run by its training returns in order, unscaled, and averaged over tenths."""
    if went_non_finite:
        return "non-finite"
    returns = np.asarray(returns)
    start = returns[: max(len(returns) // 40, 1)].mean()
    curve = [stretch.mean() for stretch in np.array_split(returns, _STRETCHES)]
    gained = max(curve) - start
    # Less is noise, or an entropy bonus that outweighs the reward: there is nothing to lose.
    if gained < 0.1 * (BEST_RETURN[task] - start):
        return "never learned"
    return "collapsed" if max(curve) - curve[-1] > gained / 2 else "kept"
