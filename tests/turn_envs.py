"""PettingZoo envs whose agents sit out. This imports no JAX, so they can go to workers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Turns(ParallelEnv):
    """`a` moves at even times and `b` at odd ones. No flag is set until the time is up.

    The mover sees the time, and is paid its action. The other is paid 10 times the time.
    """

    possible_agents = ("a", "b")

    def __init__(self, length=5, limit=False):
        self.length, self.limit = length, limit

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a"]
        return {"a": self.observe("a")}, {}

    def step(self, actions):
        ((mover, action),) = actions.items()
        other = {"a": "b", "b": "a"}[mover]
        rewards, info = self.pay(mover, other, action), {mover: {"time": self.time}}
        self.time += 1
        over = self.time == self.length
        self.agents = [] if over else [other]
        seen = {x: self.observe(x) for x in self.agents or [mover]}
        return seen, rewards, {mover: over and not self.limit}, {mover: over and self.limit}, info

    def observe(self, agent):
        return np.float32([self.time])

    def pay(self, mover, other, action):
        return {mover: float(action), other: 10.0 * self.time}


class Invest(Turns):
    """In each of ten turns, take 1 now, or invest for 3 at the next turn: 10 or 27 in all."""

    def __init__(self):
        super().__init__(length=20)

    def reset(self, seed=None, options=None):
        self.invested = {"a": 0, "b": 0}
        return super().reset()

    def observe(self, agent):
        return np.float32([self.invested[agent]])

    def pay(self, mover, other, action):
        reward, self.invested[mover] = 3.0 * self.invested[mover] + 1 - action, action
        return {mover: reward}


class Remember(Turns):
    """Each sees a cue at its first turn, and earns 1 by naming it at its second."""

    def __init__(self):
        super().__init__(length=4)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.cues = dict(zip("ab", self.random.integers(2, size=2), strict=True))
        return super().reset()

    def observe(self, agent):
        return np.float32([2 * self.cues[agent] if self.time < 2 else 1])

    def pay(self, mover, other, action):
        return {mover: float(self.time >= 2 and action == self.cues[mover])}
