"""Validates what a batch of Python envs gives, and names the env in what goes wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxppo._python_envs import faults, spaces
from jaxppo._python_envs.batch import EnvGroup, PolicyInput, PythonEnvs
from jaxppo._python_envs.episodes import Outcome
from jaxppo._python_envs.validator import ObservationValidator, place
from jaxppo._utils.cache_scope import uncached
from jaxppo._utils.messages import Once

_STEPS_TO_JUDGE_PRECISION = 16
# Below this, float32 tells apart any two numbers that differ by a thousandth.
_COARSE = 1e4
_FORWARDED = (
    *("stepping", "begin_step", "steps_in_background", "gather_info"),
    *("stagger", "call_with_envs", "get", "set", "call"),
)


class CheckedEnvs(PythonEnvs):
    def __init__(self, envs: PythonEnvs, name: str, once: Once) -> None:
        self._envs, self.name, self.declared = envs, name, envs.declared
        self.count, self.description = envs.count, envs.description
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.first, self.agent_spec = getattr(envs, "first", None), envs.agent_spec
        self.validator = ObservationValidator(envs.observation_space, name, once)
        self._early: list[Any] | None = []
        self._reset, self._step = uncached(envs.reset), uncached(envs.step)
        self._once = once
        self._whole: PythonEnvs | None = None
        """The batch of which this is a half."""
        vars(self).update({method: getattr(envs, method) for method in _FORWARDED})

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        with faults.naming(self.name):
            view = self._reset(seeds)
            self.validator.unknown(self._envs.unknown_keys)
            self.masked = view.action_mask is not None
            return self._validate(view)

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        try:
            given, outcome = self._step(actions)
            view = self._validate(given)
            # An episode's last observation is often a placeholder, and the policy never acts on it.
            last = view.observation
            if outcome.next_observation is not given.observation:
                last = self.validator.validate(outcome.next_observation, unread=True)
            return view, Outcome(last, *outcome[1:])
        except faults.EnvFault:
            with faults.naming(self.name):  # Entering it at every step would cost time.
                raise

    def halves(self) -> list[EnvGroup] | None:
        halves = []
        for envs, rows in self._envs.halves() or ():
            half = CheckedEnvs(envs, self.name, self._once)
            half.validator, half._whole = self.validator, self
            halves.append(EnvGroup(half, rows))
        return halves or None

    def close(self) -> None:
        self._envs.close()

    def _validate(self, view: PolicyInput) -> PolicyInput:
        self.resetting = self._envs.resetting
        if (view.action_mask is not None) != self.masked:
            raise faults.EnvFault(faults.MISSING_MASK)
        observation = self.validator.validate(view.observation, self.resetting)
        if self.masked and not (whole := self._whole or self).needs_mask:
            whole.needs_mask = _forbids_more(view.action_mask, observation)
        if self._early is not None:
            self._early.append(view.observation)
            if len(self._early) == _STEPS_TO_JUDGE_PRECISION:
                spaces.map_parts(self._check_precision, self.observation_space, *self._early)
                self._early = None
        return PolicyInput(observation, view.action_mask)

    def _check_precision(self, name: str, leaf: Any, *batches: np.ndarray) -> None:
        """Warns of a value, such as a clock, that moves only in digits that float32 lacks."""
        if spaces.storage_dtype(leaf) == leaf.dtype or batches[0].dtype.kind not in "iuf":
            return
        given = np.concatenate(batches).reshape(-1, int(np.prod(leaf.shape))).astype(float)
        with np.errstate(all="ignore"):
            size, spread = abs(given).max(0), np.ptp(given, axis=0)
            lost = (size > _COARSE) & (spread > 1e-3) & (spread < 4 * np.spacing(np.float32(size)))
        if lost.any() and spaces.storage_dtype(leaf).kind == "f":
            index = int(lost.argmax())
            self.validator.warn(
                f"{name} precision",
                f"{place(name, leaf, index)} holds {given[0, index]:.15g} and moves by only "
                f"{spread[index]:.3g}, which the cast to float32 loses. Subtract an offset in "
                "the env.",
            )


def _forbids_more(mask: Any, observation: Any) -> bool:
    """Says whether a mask in `info` forbids an action that the observation's own mask allows."""
    own = observation.get(spaces.MASK_KEY) if isinstance(observation, dict) else None
    if not isinstance(own, np.ndarray) or own.size != mask.size:
        return True
    return bool(np.any(own.reshape(mask.shape), where=~mask))
