"""Atari games in ALE's own vector env, which C++ threads step and preprocess."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxppo._python_envs import EnvGroup, PolicyInput, VectorEnvs, half_rows
from jaxppo._utils.messages import require, suggest


def by_name(name: str, count: int, /, **kwargs: Any) -> "Atari":
    games = require("ale_py.roms", "atari").get_all_rom_ids()
    spelled = {game.replace("_", ""): game for game in games}
    if not (game := spelled.get(name.removesuffix("-v5").replace("_", "").lower())):
        raise ValueError(f"ALE has no game {name!r}. {suggest(name, games)}")
    vector = require("ale_py.vector_env", "atari").AtariVectorEnv
    return Atari(functools.partial(vector, game, **{"reward_clipping": False} | kwargs), count)


class Atari(VectorEnvs):
    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        super().__init__(make(count))
        self._make, self._halves = make, list[EnvGroup]()

    def halves(self) -> list[EnvGroup] | None:
        if self.count > 1 and not self._halves:
            first, second = half_rows(self.count)
            leader = _AtariHalf(self._make(len(first)))
            follower = _AtariHalf(self._make(len(second)), leader)
            self._halves = [EnvGroup(leader, first), EnvGroup(follower, second)]
        return self._halves or None

    def close(self) -> None:
        for envs in (self, *(half.envs for half in self._halves)):
            envs._env.close()  # type: ignore[attr-defined]


class _AtariHalf(VectorEnvs):
    """ALE counts up its envs' seeds and ids, so the second half goes on from the `first`."""

    steps_in_background = True

    def __init__(self, env: Any, first: "_AtariHalf | None" = None) -> None:
        super().__init__(env)
        self._ale, self._first = env, first
        self._is_stepping, self._next_seed = False, 0

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        if self._is_stepping:  # A rollout was cut short.
            self._advance(None)
        seed = self._first._next_seed if self._first else seeds[0]
        self._next_seed = seed + self.count
        return super().reset([seed])

    def begin_step(self, actions: Any) -> None:
        self._ale.send(actions)
        self._is_stepping = True

    def _advance(self, actions: Any) -> Any:
        if not self._is_stepping:
            self.begin_step(actions)
        self._is_stepping = False
        *results, info = self._ale.recv()
        if self._first:
            info["env_id"] = info["env_id"] + self._first.count
        return *results, info
