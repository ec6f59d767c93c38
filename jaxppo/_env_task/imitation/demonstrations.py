"""Checks demonstrations against a policy's spaces, and lays them out as rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box, Space

from jaxppo._env_task.imitation.settings import ARRAYS, Imitation
from jaxppo._python_envs import EnvFault, ObservationValidator, Range, spaces, stack_masks
from jaxppo._utils.messages import Once
from jaxppo.networks import MASK_KEY, ActorCritic
from jaxppo.types import Trajectory, Tree


class Demonstrations(NamedTuple):
    """Steps in order, `[steps, ...]`, with actions as the env takes them."""

    observation: Tree
    action: Tree
    action_mask: np.ndarray | None
    ended: np.ndarray


def from_arrays(given: Imitation, policy: ActorCritic) -> Demonstrations:
    space = policy.observation_space
    action = _each_part("imitation.actions", checked, policy.action_space, given.actions)
    steps = len(jax.tree.leaves(action)[0])
    observation = _each_part("imitation.observations", _valid, space, given.observations)
    try:
        observation = ObservationValidator(space, None, Once()).validate(observation)
    except EnvFault as fault:
        raise ValueError(f"In imitation.observations, {fault}") from None
    if given.episode_ends is None and not policy.independent_steps:
        raise ValueError(
            "A recurrent network needs imitation.episode_ends, to know when to forget."
        )
    ended = np.ones(steps, bool) if given.episode_ends is None else np.ravel(given.episode_ends)
    mask = None if given.action_masks is None else stack_masks(given.action_masks)
    if len(sizes := {len(x) for x in jax.tree.leaves(action)}) > 1:
        raise ValueError(f"The parts of imitation.actions have {sorted(sizes)} steps.")
    named = {"observations": observation, "episode_ends": ended, "action_masks": mask}
    for name, tree in named.items():
        for x in jax.tree.leaves(tree):
            if len(x) != steps:
                raise ValueError(f"imitation has {steps} actions, but {len(x)} {name}.")
    return Demonstrations(observation, action, mask, ended.astype(bool))


def from_function(settings: Imitation, policy: ActorCritic) -> Demonstrations:
    given = settings.demonstrations()
    if not (hasattr(given, "keys") and set(ARRAYS[:2]) <= set(given) <= set(ARRAYS)):
        found = list(given) if hasattr(given, "keys") else f"a {type(given).__name__}"
        raise ValueError(
            f"imitation.demonstrations returned {found}, but must return a dict of observations "
            "and actions, and may add action_masks and episode_ends."
        )
    return from_arrays(Imitation(**given), policy)


def _each_part(source: str, check: Callable[..., np.ndarray], space: Space, values: Any) -> Tree:
    """Checks a list of steps, or arrays `[steps, ...]` that are nested like the space."""
    try:
        if isinstance(values, list):
            values = spaces.map_parts(lambda _, __, *xs: xs, space, *values, name="step")
        spaces.map_parts(lambda *_: None, space, values, name="value")
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{source} does not fit {space}: {error!r}") from None
    return spaces.map_parts(check, space, values, name=source)


def _clipped(leaf: Space, action: np.ndarray) -> np.ndarray:
    return np.clip(action, leaf.low, leaf.high) if isinstance(leaf, Box) else action


def checked(source: str, leaf: Space, values: Any) -> np.ndarray:
    """Returns a batch of a space's values in its stored type, or names the first wrong one."""
    return _valid(source, leaf, values).astype(spaces.storage_dtype(leaf), copy=False)


def _valid(source: str, space: Any, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} is not an array of numbers: {error}") from None
    if not array.size:
        raise ValueError(f"{source} is empty.")
    if array.ndim == 0 or _squeezed(array.shape[1:]) != _squeezed(space.shape):
        wanted = ", ".join(map(str, ("steps", *space.shape)))
        raise ValueError(f"{source} has the shape {array.shape}, but {space} needs ({wanted}).")
    array = array.reshape(len(array), *space.shape)
    valid = np.isfinite(array)
    if not isinstance(space, Box):
        low, high = Range.of(space)
        valid &= (array >= low) & (array <= high) & (np.where(valid, array, 0) % 1 == 0)
    if not valid.all():
        index = np.argwhere(~valid)[0][0]
        raise ValueError(f"{source} holds {array[index]} at index {index}, outside {space}.")
    return array


def as_rows(data: Demonstrations, policy: ActorCritic, batch_size: int) -> tuple[Trajectory, int]:
    """Returns padded rows that divide into minibatches, and the number of those."""
    action = spaces.map_leaves(_clipped, policy.action_space, data.action)
    action, steps = policy.action_head.from_env(action), len(data.ended)
    table = np.arange(steps)[:, None] if policy.independent_steps else _pack(data.ended)
    minibatches = min(-(-steps // batch_size), len(table))
    table = np.pad(table, ((0, -len(table) % minibatches), (0, 0)), constant_values=-1)
    observation, action, action_mask, ended = jax.tree.map(
        lambda x: x[table], data._replace(action=action)
    )
    zeros: Any = np.zeros(table.shape, np.float32)
    rows = Trajectory(
        observation=observation,
        action=action,
        **dict.fromkeys(("log_prob", "value", "reward", "next_value"), zeros),
        terminated=ended,
        truncated=np.zeros_like(ended),
        mask=jax.device_put(table >= 0),
        context=policy.blank_memory(len(table)),
        extras={} if action_mask is None else {MASK_KEY: action_mask},
    )
    return rows, minibatches


def _pack(ended: np.ndarray) -> np.ndarray:
    """Returns rows of step indices, padded with -1, that hold whole episodes only."""
    episodes = np.split(np.arange(len(ended)), np.flatnonzero(ended[:-1]) + 1)
    width = max(map(len, episodes))
    rows: list[list[int]] = [[]]
    for episode in episodes:
        if len(rows[-1]) + len(episode) > width:
            rows.append([])
        rows[-1] += episode.tolist()
    return np.array([row + [-1] * (width - len(row)) for row in rows])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
