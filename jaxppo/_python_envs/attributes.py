"""Reads and sets the attributes of Gymnasium envs, and calls their methods, through wrappers."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxppo._utils.messages import suggest

_RESERVED_METHODS = ("reset", "step", "close")


def get_in(envs: Sequence[gymnasium.Env], name: str) -> list[Any]:
    _require(envs, name)
    return [env.get_wrapper_attr(name) for env in envs]


def set_in(envs: Sequence[gymnasium.Env], name: str, value: Any) -> None:
    _require(envs, name)
    for env in envs:
        env.set_wrapper_attr(name, _own_copy(value))


def call_in(envs: Sequence[gymnasium.Env], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
    check_call(name)
    methods = get_in(envs, name)
    if not all(map(callable, methods)):
        raise TypeError(f"The env's {name!r} is not a method. Read it with get({name!r}).")
    return [method(*map(_own_copy, args), **_own_copy(kwargs)) for method in methods]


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


def _require(envs: Sequence[gymnasium.Env], name: str) -> None:
    for env in envs:
        if not env.has_wrapper_attr(name):
            raise missing(env, name)


def _own_copy(value: Any) -> Any:
    """Copies plain containers and arrays: if envs shared one, results would depend on workers."""
    if type(value) is dict:
        return {key: _own_copy(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_own_copy, value))
    return copy.copy(value) if isinstance(value, set | np.ndarray) else value
