"""Gymnasium envs that go to workers. This imports no JAX, which would cost each worker seconds."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 3
"""An episode's steps. It divides no rollout, so rows start in the middle of episodes."""


def masks(action_space):
    """The mask at each step. That of the last observation allows nothing, as in board games."""
    if isinstance(action_space, spaces.MultiBinary):
        rows = np.arange(np.prod(action_space.shape)) % LENGTH != np.arange(LENGTH)[:, None]
    else:
        sizes = np.ravel(getattr(action_space, "nvec", getattr(action_space, "n", None)))
        rows = [np.concatenate([np.arange(n) != t % n for n in sizes]) for t in range(LENGTH)]
    return np.array([*rows, np.zeros_like(rows[0])], np.int8)


def is_legal(space, action, mask, xp=np):
    """Whether an action lies in its space and obeys the mask."""
    assert action.shape == space.shape
    if isinstance(space, spaces.Box):
        return xp.all((action >= space.low) & (action <= space.high))
    if isinstance(space, spaces.MultiBinary):
        return xp.all(
            (action >= 0) & (action <= (1 if mask is None else mask.reshape(space.shape)))
        )
    sizes = np.ravel(getattr(space, "nvec", getattr(space, "n", None)))
    index = xp.ravel(action - space.start)
    inside = xp.all((index >= 0) & (index < sizes))
    return inside if mask is None else inside & xp.all(mask[sizes.cumsum() - sizes + index] == 1)


def with_mask(seen, action_space):
    mask = spaces.MultiBinary(masks(action_space).shape[1])
    return spaces.Dict({"action_mask": mask, "seen": seen})


class HostMenu(gymnasium.Env):
    """`Menu` for Gymnasium. `masked` is "key", "info", "method" or None."""

    def __init__(self, seen, action_space, masked=None):
        self.seen, self.action_space, self.masked = seen, action_space, masked
        self.observation_space = with_mask(seen, action_space) if masked == "key" else seen
        if masked == "method":
            self.action_masks = self.mask

    def mask(self):
        return masks(self.action_space)[self.time] if self.masked else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seen.seed(seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        legal = is_legal(self.action_space, np.asarray(action), self.mask())
        self.time += 1
        over, cut = self.time == LENGTH, self.np_random.random() < 0.5
        observation, info = self._observe()
        return observation, float(legal), over and not cut, over and cut, info

    def _observe(self):
        seen = self.seen.sample()
        if self.masked == "key":
            return {"action_mask": self.mask(), "seen": seen}, {}
        return seen, {"action_mask": self.mask()} if self.masked == "info" else {}


class HostCounter(gymnasium.Env):
    """`Counter` for Gymnasium. Like some real envs, it can reuse its observation's memory."""

    observation_space = spaces.Box(-1000, 1000, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, truncates=False, reuses=False):
        self.reuses = reuses
        self.length, self.reward, self.truncates = length, reward, truncates
        self.count = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = self.count if self.reuses else np.zeros(1)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        over = bool(self.count[0] >= self.length)
        return self.count, self.reward, over and not self.truncates, over and self.truncates, {}


class Gives(gymnasium.Env):
    """Shows `value`, or `value(time)`, whether or not the space allows it."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value):
        self.observation_space = space
        self.show = value if callable(value) else lambda _: value

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(0), {}

    def step(self, action):
        self.time += 1
        return self.show(self.time), float(action), self.time == LENGTH, False, {}


class UsesGlobals(Gives):
    def __init__(self):
        made = random.random(), np.random.random()
        super().__init__(
            spaces.Box(0, 1, (4,)), lambda _: [*made, random.random(), np.random.random()]
        )


class Game(HostCounter):
    """Six steps that pay 10 each. A life is lost at every second one."""

    def __init__(self):
        super().__init__(length=6, reward=10.0)

    def step(self, action):
        *results, _ = super().step(action)
        time = int(self.count[0])
        info = {"lives": 3 - time // 2, "cost": np.float32(time / 2), "name": "x", "ram": [1, 2]}
        return *results, info | ({"is_success": True, "goal": {"gap": 0.25}} if time == 6 else {})


class EachLife(gymnasium.Wrapper):
    """Ends at each lost life, and resets the game only when that is over."""

    over = True

    def reset(self, *, seed=None, options=None):
        if self.over or seed is not None:
            return self.env.reset(seed=seed)
        return self.unwrapped.count.copy(), {}

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        return observation, reward, observation[0] % 2 == 0, truncated, info


def clipped_game(recorded=True, lives=False):
    env = gymnasium.wrappers.RecordEpisodeStatistics(Game()) if recorded else Game()
    return gymnasium.wrappers.ClipReward(EachLife(env) if lives else env, -1, 1)


class Workshop(HostCounter):
    """Has nested actions, and attributes and methods to reach."""

    action_space = spaces.Dict(
        [
            ("tool", spaces.Discrete(3, start=1)),
            ("arm", spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(2)])),
            ("dials", spaces.MultiDiscrete([2, 3])),
        ]
    )
    goals = shape = None

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward * action["tool"], *rest

    def take_goal(self, plus=0):
        return self.goals.pop() + plus

    def fail(self):
        raise KeyError("no such part")

    def stream(self):
        return (x for x in ())


def wrapped_workshop():
    return gymnasium.wrappers.TimeLimit(Workshop(), 10)


class Costly(HostCounter):
    """Its cost is the step's number. All such envs write into one info dict."""

    info: dict = {}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.steps = 0
        self.info.clear()
        self.info.update(cost=-1.0, from_reset=1)
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *results, _ = super().step(action)
        self.steps += 1
        self.info.clear()
        self.info.update(cost=self.count[0], arm={"moved": np.bool_(action)}, name="x", ram=[1, 2])
        self.info.update({"won": True} if results[2] else {})
        self.info.update({"late": 7} if self.steps > 12 else {})
        return *results, self.info
