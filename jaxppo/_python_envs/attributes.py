"""Checks the names, and copies the values, with which a callback reaches Gymnasium envs."""

import copy
from typing import Any

import gymnasium
import numpy as np

from jaxppo._utils.messages import suggest

_RESERVED_METHODS = ("reset", "step", "close")


def check_call(name: str) -> None:
    if name in _RESERVED_METHODS:
        raise ValueError(
            f"The envs' {name!r} cannot be called from outside: the rollout would not know. Set an "
            "attribute that the env reads at its next step or reset."
        )


def missing(env: gymnasium.Env, name: str) -> AttributeError:
    """Returns the error for a name that no layer of the env has."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    known = {x for layer in layers for x in dir(layer) if not x.startswith("_")}
    return AttributeError(
        f"Neither {type(env.unwrapped).__name__} nor a wrapper of it has {name!r}. "
        f"{suggest(name, known)}"
    )


def own_copy(value: Any) -> Any:
    """Copies plain containers and arrays: if envs shared one, results would depend on workers."""
    if type(value) is dict:
        return {key: own_copy(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    return copy.copy(value) if isinstance(value, set | np.ndarray) else value
