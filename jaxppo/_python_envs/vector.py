"""A user's Gymnasium vector env, under any of the three auto-reset modes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from jaxppo._python_envs import attributes, spaces
from jaxppo._python_envs.batch import PythonEnvs, View, name_of
from jaxppo._python_envs.episodes import Ending, Outcome, recorders_counter
from jaxppo._python_envs.faults import MISSING_MASK, RESET_HAS_TWO, STEP_HAS_FIVE, EnvFault
from jaxppo._python_envs.infos import Columns, InfoReader, columns, row_of
from jaxppo._python_envs.readers import DICT_MASK, read_ends, read_rewards, stack_masks


class VectorEnvs(PythonEnvs):
    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self.count, self.name = env.num_envs, name_of(getattr(env.unwrapped, "envs", [env])[0])
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        spaces.check_supported(self.observation_space, self.action_space)
        # The attribute comes first, because some vector envs share one metadata dict.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.description = f"Gymnasium vector env, auto-reset mode {self._mode.value}"
        if self._mode is AutoresetMode.NEXT_STEP:
            self.description += ": steps spent on resets are counted, but not trained on"
        self.resetting: np.ndarray = np.zeros(self.count, bool)
        self._call = getattr(env.unwrapped, "call", None)
        self._local_envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else None
        self._has_mask_method = self._inner_envs_have("action_masks")
        self._counter = recorders_counter(self._inner_envs_have)
        self._unsettled: dict[int, Ending] = {}

    def reset(self, seeds: Sequence[int]) -> View:
        self.resetting, self._unsettled = np.zeros(self.count, bool), {}
        result: Any = self._env.reset(seed=seeds[0])
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise EnvFault(RESET_HAS_TWO)
        view = View(spaces.as_arrays(self.observation_space, result[0]), self._masks(result[1]))
        self.unknown_keys = spaces.unknown_keys(self.observation_space, result[0])
        return view

    def step(self, actions: Any) -> tuple[View, Outcome]:
        space, results = self.observation_space, self._env.step(actions)
        if len(results) != 5:
            raise EnvFault(f"step returned {len(results)} values, but {STEP_HAS_FIVE}")
        observation, reward, terminated, truncated, info = results
        shown = true_next = spaces.as_arrays(space, observation)
        reward = read_rewards(reward, self.count)
        terminated, truncated = read_ends(terminated, truncated, self.count)
        ended, acted = terminated | truncated, ~self.resetting
        last_infos = {row: _last_info(info, row) for row in np.flatnonzero(ended & acted).tolist()}
        endings = {row: Ending.of(last) for row, last in last_infos.items()}
        reader = self._info_reader
        numbers = _numbers(reader, info, acted & ~ended, last_infos) if reader else {}
        action_mask = self._masks(info, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            rows = np.flatnonzero(ended)
            finals = spaces.stack(space, [_final_observation(info, row) for row in rows])
            true_next = spaces.with_rows(space, shown, rows, finals)
        elif ended.any():
            observation, info = self._env.reset(options={"reset_mask": ended})
            shown = spaces.as_arrays(space, observation)
            if action_mask is not None:
                action_mask = np.where(ended[:, None], self._masks(info, ~ended), action_mask)
        outcome = Outcome(
            true_next, reward, terminated, truncated, acted, self._whole_episodes(endings), numbers
        )
        return View(shown, action_mask), outcome

    def close(self) -> None:
        """The env is the user's to close."""

    # Not the vector env's get_attr, which calls what it finds, or set_attr, which deals out a list.
    def get(self, name: str) -> list[Any]:
        if self._local_envs:
            return attributes.get_in(self._local_envs, name)
        return list(self._caller(name)("get_wrapper_attr", name))

    def set(self, name: str, value: Any) -> None:
        if self._local_envs:
            return attributes.set_in(self._local_envs, name, value)
        self._caller(name)("set_wrapper_attr", name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if self._local_envs:
            return attributes.call_in(self._local_envs, name, *args, **kwargs)
        attributes.check_call(name)
        return list(self._caller(name)(name, *args, **kwargs))

    def show_to(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        if not self._local_envs:
            return super().show_to(function, values)
        return list(map(function, values, self._local_envs))

    def _caller(self, name: str) -> Any:
        """Looks first, because an AsyncVectorEnv ends the process in which an error is raised."""
        if self._call is None:
            raise self._out_of_reach(name)
        if self._inner_envs_have(name):
            return self._call
        # Its processes cannot list their envs' names, but a new env can.
        for make in getattr(self._env.unwrapped, "env_fns", ())[:1]:
            with contextlib.closing(make()) as sample:
                raise attributes.missing(sample, name)
        raise AttributeError(f"Not every env of {self.name} has {name!r}.")

    def _inner_envs_have(self, attribute: str) -> bool:
        return bool(self._call and all(self._call("has_wrapper_attr", attribute)))

    def _whole_episodes(self, endings: dict[int, Ending]) -> dict[int, Ending]:
        """Leaves out lost lives. They show after the env's reset, which may be a step later."""
        if not (self._call and self._counter):
            return endings
        doubtful = {row: ending for row, ending in endings.items() if not ending.totals}
        sure = {row: ending for row, ending in endings.items() if ending.totals}
        if self._mode is AutoresetMode.NEXT_STEP:
            doubtful, self._unsettled = self._unsettled, doubtful
        counts = self._call(self._counter) if doubtful else ()
        return sure | {row: ending for row, ending in doubtful.items() if not counts[row]}

    def _masks(self, info: Any, excused: Any = False) -> Any:
        """Rows that are `excused` may lack a mask, and then get another row's."""
        if self._call and self._has_mask_method:
            return stack_masks(self._call("action_masks"))
        if isinstance(info, list):  # As from DictInfoToList.
            masks = [own.get("action_mask") for own in info]
            has_mask = np.array([mask is not None for mask in masks])
            info = {"action_mask": masks, "_action_mask": has_mask} if has_mask.any() else {}
        if "action_mask" not in info:
            return None
        if not np.all(info.get("_action_mask", True) | excused):
            raise EnvFault(MISSING_MASK)
        if isinstance(info["action_mask"], dict):
            raise EnvFault(DICT_MASK)
        given = next(mask for mask in info["action_mask"] if mask is not None)
        return stack_masks([given if mask is None else mask for mask in info["action_mask"]])


def _final_observation(infos: Any, row: Any) -> Any:
    for name in ("final_obs", "final_observation"):  # The second is from before Gymnasium 1.0.
        if isinstance(infos, list):
            found = infos[row].get(name)
        else:
            found = infos[name][row] if name in infos else None
        if found is not None:
            return found
    raise EnvFault(
        'the auto-reset mode is SameStep, but an episode ended without info["final_obs"], which '
        "its value needs. Give each last observation there, or declare the env's true mode in "
        'metadata["autoreset_mode"].'
    )


def _last_info(infos: Any, row: int) -> Any:
    info = infos[row] if isinstance(infos, list) else row_of(infos, row)
    if "final_info" in info:  # The rest is then the reset's, or from the vector's wrappers.
        info = info["final_info"] | {key: info[key] for key in info.keys() & {"episode"}}
    return info


def _numbers(reader: InfoReader, infos: Any, going: np.ndarray, last: dict[int, Any]) -> Columns:
    found = reader.of_vector(infos, going)
    for name, values in columns([reader.of_one(info) for info in last.values()]).items():
        found.setdefault(name, np.full(len(going), np.nan))[list(last)] = values
    return found
