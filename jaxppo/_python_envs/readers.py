"""Reads the rewards, episode ends and action masks of a batch of Python envs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxppo._python_envs.faults import EnvFault, shown

DICT_MASK = (
    "an action mask is a dict. Give one array: the masks of all parts that are no Box, end to end "
    "in the action space's order."
)


def read_rewards(rewards: Any, count: int) -> np.ndarray:
    return _read("reward", rewards, count, "biuf", _number).astype(np.float32)


def read_ends(terminated: Any, truncated: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    return (
        _read("terminated", terminated, count, "b", _flag),
        _read("truncated", truncated, count, "b", _flag),
    )


def stack_masks(masks: Sequence[Any]) -> np.ndarray:
    """Flattens each env's mask, which for MultiDiscrete may be a tuple with one for each choice."""
    if isinstance(masks, dict):
        raise EnvFault(DICT_MASK)
    flat = [_flat_mask(mask) for mask in masks]
    if len(sizes := set(map(len, flat))) > 1:
        raise EnvFault(
            f"action masks have {sorted(sizes)} entries. Give True or False for every action, and "
            "not a list of those that are allowed."
        )
    given = np.array(flat)
    # Logits to add, 0 and -inf, would allow just what they forbid.
    if given.dtype.kind not in "bu" and (given.dtype.kind in "SU" or _has_odd_entry(given)):
        odd = next(x for x in given.ravel().tolist() if isinstance(x, str) or _has_odd_entry(x))
        raise EnvFault(
            f"an action mask holds {shown(odd)}. Give True for each action that is allowed, and "
            "False for the others."
        )
    return given.astype(bool, copy=False)


def _has_odd_entry(mask: Any) -> bool:
    return not (np.asarray(mask, np.float32) >= 0).all()


def _flat_mask(mask: Any) -> np.ndarray:
    if isinstance(mask, dict):
        raise EnvFault(DICT_MASK)
    ragged = isinstance(mask, list | tuple) and len(mask) and np.ndim(mask[0])
    return np.concatenate(mask, axis=None) if ragged else np.ravel(mask)


def _read(
    name: str, values: Any, count: int, kinds: str, read_one: Callable[[str, Any], Any]
) -> np.ndarray:
    """Returns a value for each env: all at once if NumPy finds one of these `kinds` of dtype."""
    try:
        given = np.array(values)
        if given.dtype.kind in kinds and given.shape == (count,):
            return given
    except (TypeError, ValueError, RuntimeError):  # Scalars beside arrays, or another library's.
        pass
    is_sized = hasattr(values, "__len__") and getattr(values, "shape", None) != ()
    if not is_sized or len(values) != count:
        raise EnvFault(f"{name} is {shown(values)}, but needs an entry for each of {count} envs.")
    return np.array([read_one(name, x) for x in values])


def _number(name: str, reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, int | np.number) else np.squeeze(reward))
    except (TypeError, ValueError, OverflowError):
        raise EnvFault(f"the {name} is {shown(reward)}, but must be one number.") from None


def _flag(name: str, flag: Any) -> bool:
    given = np.asarray(False if flag is None else flag)
    if given.size != 1 or given.dtype.kind not in "biuf" or given.item() % 1:
        raise EnvFault(
            f"{name} is {shown(flag)}, but must be True or False. step returns observation, "
            "reward, terminated, truncated and info, in that order."
        )
    return bool(given.item())
