"""A user's Gymnasium vector env, under any of the three auto-reset modes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from jaxppo._python_envs import api_checks, attributes, spaces
from jaxppo._python_envs.batch import PolicyInput, PythonEnvs, name_of
from jaxppo._python_envs.episodes import EpisodeEnd, Outcome, episode_counter_of
from jaxppo._python_envs.faults import MISSING_MASK, EnvFault
from jaxppo._python_envs.infos import Columns, InfoReader, columns, row_of
from jaxppo._python_envs.readers import DICT_MASK, read_ends, read_rewards, stack_masks

_CAST_HINT = "If an observation could not be cast: use a Box of float32, or give its space's dtype."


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
        self._sub_envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else ()
        self._has_mask_method = self._inner_envs_have("action_masks")
        self._counter = episode_counter_of(self._inner_envs_have)
        self._unconfirmed: dict[int, EpisodeEnd] = {}
        self._has_stepped = False

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        self.resetting, self._unconfirmed = np.zeros(self.count, bool), {}
        try:
            observation, info = api_checks.reset(self._env, seeds[0], (list, tuple))
        except TypeError as error:
            api_checks.add_hint(error, _CAST_HINT)
            raise
        view = PolicyInput(spaces.as_arrays(self.observation_space, observation), self._masks(info))
        self.unknown_keys = spaces.unknown_keys(self.observation_space, observation)
        return view

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        try:
            space, results = self.observation_space, self._advance(actions)
        except (TypeError, ValueError) as error:
            if isinstance(error, TypeError):
                api_checks.add_hint(error, _CAST_HINT)
            elif not self._has_stepped:
                api_checks.add_hint(error, api_checks.STEP_HINT)
            raise
        self._has_stepped = True
        observation, reward, terminated, truncated, info = api_checks.check_step(results)
        shown = true_next = spaces.as_arrays(space, observation)
        reward = read_rewards(reward, self.count)
        terminated, truncated = read_ends(terminated, truncated, self.count)
        ended, acted = terminated | truncated, ~self.resetting
        last_infos = {row: _last_info(info, row) for row in np.flatnonzero(ended & acted).tolist()}
        endings = {row: EpisodeEnd.of(last) for row, last in last_infos.items()}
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
        return PolicyInput(shown, action_mask), outcome

    def _advance(self, actions: Any) -> Any:
        return self._env.step(actions)

    # Not the vector env's get_attr, which calls what it finds, or set_attr, which deals out a list.
    def get(self, name: str) -> list[Any]:
        if self._sub_envs:
            return super().get(name)
        return list(self._caller(name)("get_wrapper_attr", name))

    def set(self, name: str, value: Any) -> None:
        if self._sub_envs:
            return super().set(name, value)
        self._caller(name)("set_wrapper_attr", name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if self._sub_envs:
            return super().call(name, *args, **kwargs)
        attributes.check_call(name)
        return list(self._caller(name)(name, *args, **kwargs))

    def _caller(self, name: str) -> Any:
        """Returns `call` if all sub-envs have `name`: an error would end an async env's process."""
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

    def _whole_episodes(self, endings: dict[int, EpisodeEnd]) -> dict[int, EpisodeEnd]:
        """Leaves out lost lives. They show after the env's reset, which may be a step later."""
        if not (self._call and self._counter):
            return endings
        unconfirmed = {row: ending for row, ending in endings.items() if not ending.totals}
        sure = {row: ending for row, ending in endings.items() if ending.totals}
        if self._mode is AutoresetMode.NEXT_STEP:
            unconfirmed, self._unconfirmed = self._unconfirmed, unconfirmed
        counts = self._call(self._counter) if unconfirmed else ()
        return sure | {row: ending for row, ending in unconfirmed.items() if not counts[row]}

    def _masks(self, info: Any, excused: Any = False) -> Any:
        """Returns the action masks. A row that is `excused` may lack one, and gets another's."""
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
