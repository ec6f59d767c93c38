"""EnvPool's envs, which C++ threads step: Atari, MuJoCo and more."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxppo._python_envs import (
    EnvGroup,
    EpisodeEnd,
    Outcome,
    PolicyInput,
    PythonEnvs,
    api_checks,
    half_rows,
    row_of,
    spaces,
)
from jaxppo._utils.messages import require, suggest

_BASE = "envpool.python.gymnasium_envpool.GymnasiumEnvPoolMixin"
_BOOKKEEPING = ("elapsed_step", "env_id", "players", "reward", "terminated")


class Pool(PythonEnvs):
    """A user's own pool, which keeps the seed that it was made with."""

    description = "EnvPool, with the seed that it was made with"

    def __init__(self, pool: Any) -> None:
        self._pool, self.name = pool, type(pool).__name__
        self._take_spec(pool.spec)

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        self._game = np.zeros((self.count, 2))
        return PolicyInput(spaces.as_arrays(self.observation_space, self._pool.reset()[0]), None)

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        space = self.observation_space
        observation, reward, terminated, truncated, info = self._advance(actions)
        shown = true_next = spaces.as_arrays(space, observation)
        if "lives" in info:
            self._game += np.stack([info["reward"], np.ones(self.count)], axis=1)
        ended = np.flatnonzero(terminated | truncated)
        # Atari's info has the game's own reward and end, whatever reward_clip and episodic_life do.
        over = np.flatnonzero(info["terminated"] | truncated) if "lives" in info else ended
        endings = {row: self._ending(row_of(info, row), row) for row in over.tolist()}
        acted, numbers = np.ones(self.count, bool), {}
        if self._info_reader:
            own = {name: x for name, x in info.items() if name not in _BOOKKEEPING}
            numbers = self._info_reader.of_vector(own, acted)
        if ended.size:
            # An env spends the step after its end on a reset. `reset` would also restart a game
            # that has only lost a life.
            ignored = spaces.take(self.action_space, actions, ended)
            restarted = self._pool.step(ignored, ended.astype(np.int32))[0]
            shown = spaces.with_rows(space, true_next, ended, restarted)
        ends = np.array(terminated, bool), np.array(truncated, bool)
        reward = np.array(reward, np.float32)
        return PolicyInput(shown, None), Outcome(true_next, reward, *ends, acted, endings, numbers)

    def _advance(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def _ending(self, info: dict[str, Any], row: int) -> EpisodeEnd:
        ending = EpisodeEnd.of({name: x for name, x in info.items() if name not in _BOOKKEEPING})
        if "lives" not in info:
            return ending
        (score, length), self._game[row] = self._game[row].tolist(), 0
        return ending._replace(totals=(score, int(length)))

    def _take_spec(self, spec: Any) -> None:
        config = spec.config
        if config.batch_size not in (0, config.num_envs):
            raise ValueError(
                f"The pool's batch_size is {config.batch_size}, which makes it asynchronous. "
                f"Leave it out, so that all {config.num_envs} envs step together."
            )
        if config.max_num_players != 1:
            raise ValueError(f"The pool's max_num_players is {config.max_num_players}; use 1.")
        self.count = config.num_envs
        self.observation_space = spec.gymnasium_observation_space
        self.action_space = spec.gymnasium_action_space
        spaces.check_supported(self.observation_space, self.action_space)


class NamedPool(Pool):
    """A pool by name. It takes seeds only when it is made, so each `reset` makes a new one."""

    description = "EnvPool"
    _halves: Sequence[EnvGroup] = ()
    _is_stepping = False

    def __init__(self, name: str, count: int, /, **kwargs: Any) -> None:
        self._options = kwargs | {"num_envs": count}
        self._envpool, self._name, self._pool = require("envpool", "envpool"), name, None
        if name not in (known := self._envpool.list_all_envs()):
            raise ValueError(f"EnvPool has no env {name!r}. {suggest(name, known)}")
        self._take_spec(self._envpool.make_spec(name, **self._options))

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        self._close_pool()
        self._pool = self._envpool.make_gymnasium(self._name, **self._options | {"seed": seeds})
        return super().reset(seeds)

    def begin_step(self, actions: Any) -> None:
        self._pool.send(actions)
        self._is_stepping = True

    def halves(self) -> list[EnvGroup] | None:
        if self.count > 1 and not self._halves:
            self._halves = [
                EnvGroup(self._smaller(len(rows)), rows) for rows in half_rows(self.count)
            ]
        return list(self._halves) or None

    def close(self) -> None:
        for half in self._halves:
            half.envs.close()
        self._close_pool()

    def _smaller(self, count: int) -> "NamedPool":
        half = copy.copy(self)
        half._options = self._options | {"num_envs": count, "batch_size": count}
        half.count, half._pool, half.steps_in_background = count, None, True
        return half

    def _advance(self, actions: Any) -> Any:
        was_stepping, self._is_stepping = self._is_stepping, False
        return self._pool.recv() if was_stepping else self._pool.step(actions)

    def _close_pool(self) -> None:
        if self._is_stepping:  # A rollout was cut short.
            self._advance(None)
        if self._pool is not None:
            self._pool.close()
        self._pool = None


def is_pool(env: Any) -> bool:
    return isinstance(env, api_checks.imported(_BASE))
