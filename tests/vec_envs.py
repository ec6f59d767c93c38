"""A stand-in for rsl_rl's VecEnv, in NumPy. Like a simulator, it writes over what it has given."""

import numpy as np


class Reach:
    """The best action is the goal, which changes at every step. Odd envs fall at step `fall`.

    The critic's group has the goal and the clock. Any further group has the env's index.
    """

    num_actions = 1

    def __init__(self, num_envs=8, groups=("policy", "critic"), limit=6, fall=None, final=False):
        self.num_envs, self.max_episode_length, self.cfg = num_envs, limit, {}
        self.fall, self.final = fall, final
        self.episode_length_buf = np.zeros(num_envs, np.int64)
        self._names, self._random = groups, np.random.default_rng(0)
        self._state = np.zeros((num_envs, 3), np.float32)
        self._state[:, 2] = np.arange(num_envs)
        self._reward, self._count = np.zeros(num_envs, np.float32), np.zeros((), np.float32)
        self._history, self._closed = [], False
        self._draw()

    def _draw(self):
        self._state[:, 0] = self._random.uniform(-1, 1, self.num_envs)
        self._state[:, 1] = self.episode_length_buf

    def _groups(self, state):
        parts = state[:, :1], state[:, :2], state[:, 2:]
        return dict(zip(self._names, parts, strict=False))

    def get_observations(self):
        return self._groups(self._state)

    def step(self, actions):
        before = self._state.copy()
        self._reward[:] = -np.square(actions[:, 0] - before[:, 0])
        self._history.append((before, actions.copy(), self._reward.copy()))
        actions[:] = 99
        self.episode_length_buf += 1
        self._count += 1
        self._draw()
        timed_out = self.episode_length_buf >= self.max_episode_length
        fell = (self.episode_length_buf == self.fall) & (np.arange(self.num_envs) % 2 == 1)
        log = {"/count": self._count, "Reward/each": self._reward, "level": 2, "text": "no"}
        extras = {"time_outs": timed_out, "log": log}
        if self.final and (timed_out | fell).any():
            extras["final_obs"] = self._groups(self._state.copy())
        self.episode_length_buf[timed_out | fell] = 0
        self._state[:, 1] = self.episode_length_buf
        return self.get_observations(), self._reward, (timed_out | fell).astype(np.int64), extras

    def close(self):
        self._closed = True


class Resettable(Reach):
    def seed(self, seed):
        self._random = np.random.default_rng(seed)

    def reset(self):
        self.episode_length_buf[:] = 0
        self._draw()
