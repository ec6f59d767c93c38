"""A batch of envs that Python steps, and the plainest such batch: a list."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxppo._host import spaces


class View(NamedTuple):
    """What a batch of envs shows the policy."""

    observation: Any
    action_mask: np.ndarray | None


class Outcome(NamedTuple):
    """What followed from one action in each env."""

    next_observation: Any
    """The true one, which at an episode's end is not the one in the next `View`."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    mask: np.ndarray
    """False for an env that ignored its action and spent the step on a reset."""


class HostEnvs(abc.ABC):
    """Envs that start a new episode by themselves when one ends."""

    count: int
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    description: str
    resetting: np.ndarray | bool = False
    """True for the envs that will ignore their next action, and spend that step on a reset."""

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> View: ...

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> tuple[View, Outcome]: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class EnvList(HostEnvs):
    """Gymnasium envs, stepped in turn.

    Unlike `SyncVectorEnv` it does not merge the envs' info dicts, which is slow.
    """

    description = "Gymnasium, in this process"

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        self._envs = [make() for _ in range(count)]
        self.first = first = self._envs[0]
        if not isinstance(first, gymnasium.Env):
            raise ValueError(
                f"The env function returned a {type(first).__name__}, not one gymnasium.Env. "
                "Pass a vector env or a JAX env itself, not a function that makes it."
            )
        if len({id(env.unwrapped) for env in self._envs}) < count:
            raise ValueError("The env function returned one env twice; it must make a new one.")
        self.count = count
        self.observation_space, self.action_space = first.observation_space, first.action_space
        spaces.check_supported(self.observation_space, self.action_space)
        self._has_mask_method = first.has_wrapper_attr("action_masks")

    def reset(self, seeds: Sequence[int]) -> View:
        results = [env.reset(seed=seed) for env, seed in zip(self._envs, seeds, strict=True)]
        if not (isinstance(results[0], tuple) and isinstance(results[0][-1], dict)):
            raise ValueError("The env's reset must return (observation, info), as in Gymnasium.")
        observations, infos = zip(*results, strict=True)
        return View(spaces.stack(self.observation_space, observations), self._masks(infos))

    def step(self, actions: np.ndarray) -> tuple[View, Outcome]:
        results = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = map(list, zip(*results, strict=True))
        # Copied before any reset, because an env may reuse its observation's memory.
        shown = true_next = spaces.stack(self.observation_space, observations)
        outcome = Outcome(
            true_next,
            np.array([_number(reward) for reward in rewards], np.float32),
            np.array(terminated, bool).reshape(self.count),
            np.array(truncated, bool).reshape(self.count),
            np.ones(self.count, bool),
        )
        ended = np.flatnonzero(outcome.terminated | outcome.truncated)
        for index in ended:
            observations[index], infos[index] = self._envs[index].reset()
        if ended.size:
            shown = spaces.stack(self.observation_space, observations)
        return View(shown, self._masks(infos)), outcome

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _masks(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self._has_mask_method:
            return stack_masks([env.get_wrapper_attr("action_masks")() for env in self._envs])
        masks = [info["action_mask"] for info in infos if "action_mask" in info]
        if 0 < len(masks) < self.count:
            raise ValueError(MISSING_MASK)
        return stack_masks(masks) if masks else None


def _number(reward: Any) -> float:
    return reward if isinstance(reward, float) else float(np.squeeze(reward))


MISSING_MASK = (
    'info["action_mask"] came with some steps or resets and not with others; give it with all.'
)


def stack_masks(masks: Sequence[Any]) -> np.ndarray:
    """Flattens each env's mask, which for MultiDiscrete may be a tuple with one for each choice."""
    return np.array([flat_mask(mask) for mask in masks], bool)


def flat_mask(mask: Any) -> np.ndarray:
    ragged = isinstance(mask, list | tuple) and len(mask) and np.ndim(mask[0])
    return np.concatenate(mask, axis=None) if ragged else np.ravel(mask)
