"""MiniGrid's observations, in a form that a network can read."""

import functools
import itertools
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxppo._python_envs.spaces import is_mission

# MiniGrid has 11 objects, 6 colours and 3 states of a door, or 4 directions of an agent.
_PLANES = (11, 6, 4)
_MISSION_BITS = 256


class MiniGrid(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs):
    """Wraps a MiniGrid or BabyAI env, as `env="MiniGrid-DoorKey-5x5-v0"` does.

    The view's codes become one-hot planes, and the mission a hashed bag of words and word pairs.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        given: Any = env.observation_space
        image = spaces.Box(0, 1, (*given["image"].shape[:2], sum(_PLANES)), np.uint8)
        mission = spaces.MultiBinary(_MISSION_BITS)
        self.observation_space = spaces.Dict({**given, "image": image, "mission": mission})
        self._codes = [np.eye(size, dtype=np.uint8) for size in _PLANES]

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        planes = [code[observation["image"][..., i]] for i, code in enumerate(self._codes)]
        image, mission = np.concatenate(planes, axis=-1), _bag(observation["mission"])
        return observation | {"image": image, "mission": mission.copy()}


def has_mission(env: gymnasium.Env) -> bool:
    parts = getattr(env.observation_space, "spaces", None)
    return isinstance(parts, dict) and is_mission(parts.get("mission"))


@functools.lru_cache(4096)
def _bag(mission: str) -> np.ndarray:
    words, bits = mission.split(), np.zeros(_MISSION_BITS, np.int8)
    for text in (*words, *map(" ".join, itertools.pairwise(words))):
        bits[zlib.crc32(text.encode()) % _MISSION_BITS] = 1
    return bits
