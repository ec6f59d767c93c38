"""Finds the env that a name stands for."""

import contextlib
import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from jaxppo._config.importing import import_from_here
from jaxppo._python_envs import make_registered, require_packages
from jaxppo._utils.messages import suggest
from jaxppo.envs import _atari, _brax, _craftax, _envpool, _gymnax, _jaxmarl, _pgx
from jaxppo.envs._classic import Acrobot, CartPole, Pendulum
from jaxppo.envs._recall import Recall

BUILT_IN: dict[str, Any] = {
    "CartPole-v1": CartPole(),
    "Pendulum-v1": Pendulum(),
    "Acrobot-v1": Acrobot(),
    "Recall-v0": Recall(),
}
# Families that are in Gymnasium's registry only once a module is imported, and its package.
_REGISTRARS = {
    r"ALE/|\w+NoFrameskip-v|\w+Deterministic-v": ("ale_py", "ale-py"),
    r"MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    r"Fetch[A-Z]|(Ant|Point)Maze_|AdroitHand": ("gymnasium_robotics", "gymnasium-robotics"),
    r"dm_control/": ("shimmy", "shimmy[dm-control]"),
}
# Each takes the rest of the name, the number of envs, and `env_kwargs`.
_ADAPTERS: dict[str, Callable[..., Any]] = {
    "atari": _atari.by_name,
    "craftax": _craftax.by_name,
    "envpool": _envpool.NamedPool,
    "gymnax": _gymnax.by_name,
    "jaxmarl": _jaxmarl.by_name,
    "pgx": _pgx.by_name,
    "playground": _brax.by_name,
}


def by_name(name: str, count: int, kwargs: Mapping[str, Any]) -> Any:
    """Returns an env, a batch of envs, or a function that makes one of those."""
    if not name:
        raise ValueError('env is "". Give one, as in --env my_env:make or replace(env=...).')
    if name in BUILT_IN:
        own = {field.name for field in dataclasses.fields(BUILT_IN[name])}
        if own >= kwargs.keys() or name not in gymnasium.registry:
            return BUILT_IN[name].replace(**kwargs) if kwargs else BUILT_IN[name]
    prefix, _, rest = name.partition(":")
    if prefix in _ADAPTERS:
        return _ADAPTERS[prefix](rest, count, **kwargs)
    bare = name.rpartition(":")[2]
    try:
        module = _import_module_of(name)
        if module and bare not in gymnasium.registry and re.fullmatch(r"[\w.]+", bare):
            return with_kwargs(_code_in(module, bare), kwargs)
        spec = gymnasium.spec(bare)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        cause = str(error).rstrip(". ")
        stop = "" if cause.endswith("?") else "."
        wrong_version = gymnasium.error.VersionNotFound, gymnasium.error.DeprecatedEnv
        hint = "" if isinstance(error, wrong_version) else _hint(name)
        raise ValueError(f"env {name!r} is not known: {cause}{stop}{hint}") from None
    require_packages(spec)
    return functools.partial(make_registered, spec, **kwargs)


def with_kwargs(env: Any, kwargs: Mapping[str, Any]) -> Any:
    if kwargs and not callable(env):
        raise ValueError(
            f"env_kwargs has {list(kwargs)}, but would have no effect: the env is a "
            f"{type(env).__name__} that has been made already. Give its class, or its name."
        )
    return functools.partial(env, **kwargs) if kwargs else env


def module_in(name: str) -> str:
    """Returns the module that a name of the form "module:name" would import, or ""."""
    if name.partition(":")[0] in _ADAPTERS:
        return ""
    return name.removeprefix("gymnasium:").rpartition(":")[0]


def names_an_env(text: str) -> bool:
    """Says whether the text has the form of an env's name, rather than a preset's."""
    return text in gymnasium.registry or bool(re.search(r":|-v\d+$", text))


def _import_module_of(name: str) -> Any:
    """Imports what registers the env, and returns the module if the name spells one out."""
    if module := module_in(name):
        if module.endswith(".py") or not re.fullmatch(r"[\w.-]+", module):
            raise ValueError(
                f"env {name!r} must name a module, not a file: 'my_env:make' for make in "
                "my_env.py in the working folder."
            )
        return import_from_here(module)
    for pattern, (module, _) in _REGISTRARS.items():
        if re.match(pattern, name.rpartition(":")[2]):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(module)
    return None


def _code_in(module: Any, path: str) -> Any:
    found = module
    for name in path.split("."):
        if not hasattr(found, name):
            known = [x for x in dir(found) if not x.startswith("_")]
            place = getattr(module, "__file__", None) or module.__name__
            raise ValueError(
                f"env names {path!r}, which is neither in {place} nor in Gymnasium's registry. "
                f"{suggest(name, known)}"
            )
        found = getattr(found, name)
    return found


def _hint(name: str) -> str:
    """Says where else an unknown name may be found."""
    bare = name.rpartition(":")[2]
    for pattern, (module, package) in _REGISTRARS.items():
        if re.match(pattern, bare):
            is_missing = module not in sys.modules
            return f" It comes from the package {package}: install that." * is_missing
    if name.startswith("gymnasium:") or module_in(name) in sys.modules:
        return ""
    if "/" in bare:
        return " If a module registers it, name the env 'module:NAME'."
    return (
        f" For another library's env, start the name with {':, '.join(_ADAPTERS)}:. For your own, "
        "write module:function, with the module in the working folder or installed."
    )
