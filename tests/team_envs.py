"""PettingZoo envs whose right answers are known. This imports no JAX, so they can go to workers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """`a` acts at times 0 and 1, and `b` at 1, 2 and 3. Each sees the time, and is paid 1 or 10."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("a", "b", "never")
    bonus = 0.0

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a"]
        return {"a": np.zeros(1, np.float32)}, {"a": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = [[], ["a", "b"], ["b"], ["b"], []][self.time]
        told = [*dict.fromkeys([*actions, *self.agents])]
        return (
            {x: np.full(1, self.time, np.float32) for x in told},
            {x: (x in actions) * {"a": 1.0 + self.bonus, "b": 10.0}[x] for x in told},
            {x: x == "a" and self.time == 2 for x in told},
            dict.fromkeys(told, self.time == 4),
            {x: {"cost": self.time} for x in told},
        )

    def state(self):
        return np.array([100.0 + self.time])


class Opposites(ParallelEnv):
    """All see a sign for two steps. Red earns 1 by naming it, and blue by naming its opposite.

    `uneven` gives blue other spaces, `masked` forbids the last action by `info`, and `hidden` shows
    the sign only at the first step, and pays only at the second.
    """

    possible_agents = ("red_0", "red_1", "blue_0")

    def __init__(self, uneven=False, masked=False, hidden=False):
        self.uneven, self.masked, self.hidden = uneven, masked, hidden

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2 if self.uneven and "blue" in agent else 1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self.uneven and "blue" in agent else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.sign, self.time = self.random.choice([-1, 1]), 0
        self.agents = list(self.possible_agents)
        return self._observe()

    def step(self, actions):
        assert all(self.action_space(x).contains(a) for x, a in actions.items())
        assert not (self.masked and any(np.all(a == 2) for a in actions.values()))
        named = {x: 1 if np.all(a > 0) else -1 for x, a in actions.items()}
        self.time += 1
        right = {x: n == self.sign * (1 if "red" in x else -1) for x, n in named.items()}
        rewards = {x: float(ok and self.time > self.hidden) for x, ok in right.items()}
        observations, infos = self._observe()
        over = dict.fromkeys(self.agents, self.time == 2)
        self.agents = [] if self.time == 2 else self.agents
        return observations, rewards, over, dict.fromkeys(over, False), infos

    def _observe(self):
        shown = 0 if self.hidden and self.time else self.sign
        seen = {x: np.full(self.observation_space(x).shape, shown, "f4") for x in self.agents}
        info = {"action_mask": np.array([1, 1, 0], np.int8)} if self.masked else {}
        return seen, {x: info if self.action_space(x).shape == () else {} for x in self.agents}
