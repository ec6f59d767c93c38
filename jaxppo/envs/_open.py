"""Turns whatever a user gave as `env` into a JAX env or a batch of host envs."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from jaxppo._common import Once
from jaxppo._python_envs import (
    CheckedEnvs,
    Door,
    EnvList,
    PythonEnvs,
    VectorEnvs,
    faults,
    make_registered,
    require_packages,
    spaces,
    worker_pool,
)
from jaxppo.envs import _brax, _envpool, _gymnax
from jaxppo.envs._classic import Acrobot, CartPole, Pendulum
from jaxppo.envs._protocol import Env
from jaxppo.envs._recall import Recall

EnvLike: TypeAlias = str | Env | Callable[[], gymnasium.Env] | VectorEnv

BUILT_IN: dict[str, Env] = {
    "CartPole-v1": CartPole(),
    "Pendulum-v1": Pendulum(),
    "Acrobot-v1": Acrobot(),
    "Recall-v0": Recall(),
}
_ADAPTERS: dict[str, Callable[[str, int], Env | PythonEnvs]] = {
    "gymnax": lambda name, _: _gymnax.by_name(name),
    "envpool": _envpool.NamedPool,
    "playground": lambda name, _: _brax.by_name(name),
}
# Env comes last: testing for it reads the spaces, which in an adapter can take seconds or fail.
_READY = PythonEnvs, VectorEnv, _brax.Brax, _gymnax.Gymnax, Env
_MOST_HOST_ENVS = 200_000
# Families that are in Gymnasium's registry only once a module is imported, and its package.
_REGISTRARS = {
    r"ALE/|\w+NoFrameskip-v|\w+Deterministic-v": ("ale_py", "ale-py"),
    r"MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    r"Fetch[A-Z]|(Ant|Point)Maze_|AdroitHand": ("gymnasium_robotics", "gymnasium-robotics"),
    r"dm_control/": ("shimmy", "shimmy[dm-control]"),
}


def check_env(env: Any, field: str = "env") -> None:
    """Refuses what cannot be an env, without making one."""
    if isinstance(env, str | VectorEnv):
        return
    if isinstance(env, gymnasium.Env):
        raise ValueError(
            f"{field} is a single Gymnasium env, but several are needed. Pass its name, a vector "
            "env, or a function that makes one, such as lambda: gymnasium.make(...)."
        )
    if other := faults.other_api(env):
        raise ValueError(f"{field} is {other}.")
    if _steps_itself(env):
        raise ValueError(
            f"{field} is a {type(env).__name__}, whose step takes only an action. Derive it from "
            "gymnasium.Env and pass its class, or write it as a JAX env, with reset(key) and "
            "step(state, action, key)."
        )
    if not (isinstance(_adapted(env), _READY) or callable(env)):
        raise ValueError(
            f"{field} is {env!r}. Use a name, a function that makes a Gymnasium env, a Gymnasium "
            "vector env, a gymnax or Brax-style env, or a JAX env with reset, step, "
            "observation_space and action_space."
        )


@contextlib.contextmanager
def open_env(
    env: EnvLike, count: int, workers: int = 0, once: Once | None = None
) -> Iterator[Env | PythonEnvs]:
    """Opens `count` copies of a host env, unless it is already a batch, or one JAX env.

    What a host env gives is checked, and `once` gives the warnings.
    """
    check_env(env)
    source: Any = _by_name(env, count) if isinstance(env, str) else _adapted(env)
    is_factory = isinstance(source, type) or not isinstance(source, _READY)
    if workers and not is_factory:
        raise ValueError(
            f"workers is {workers}, but {env_name(env)} does not run in workers. They are for a "
            "Gymnasium env given by function or by name, such as 'gymnasium:CartPole-v1'."
        )
    if count > _MOST_HOST_ENVS and (is_factory or isinstance(source, _envpool.NamedPool)):
        raise ValueError(
            f"num_envs is {count:,}, but the limit for envs that Python steps is "
            f"{_MOST_HOST_ENVS:,} in a process. Lower it, or use a JAX env."
        )
    opened: PythonEnvs
    if is_factory:
        opened = (
            worker_pool.WorkerPool(source, count, workers) if workers else EnvList(source, count)
        )
    elif isinstance(source, PythonEnvs):
        opened = source
    elif isinstance(source, VectorEnv):
        opened = VectorEnvs(source)
    else:
        spaces.check_supported(source.observation_space, source.action_space)
        yield source
        return
    with contextlib.closing(opened):
        yield CheckedEnvs(opened, env if isinstance(env, str) else opened.name, once or Once())


def env_name(env: EnvLike) -> str:
    if isinstance(env, str):
        return env
    env = _adapted(env) if isinstance(env, tuple) else env
    named = env.env if isinstance(env, _brax.Brax | _gymnax.Gymnax) else env
    return getattr(named, "__name__", type(named).__name__)


def door_for(env: EnvLike, opened: Env | PythonEnvs, once: Once) -> Door:
    """Returns the door of what `open_env` gave, which also judges what compiled programs find."""
    if isinstance(opened, CheckedEnvs):
        return opened.door
    return Door(opened.observation_space, env_name(env), once)


def describe(env: EnvLike, opened: Env | PythonEnvs) -> str:
    """Says which env this is and what runs it."""
    if isinstance(opened, PythonEnvs):
        return f"{opened.name} ({opened.description})"
    built_in = isinstance(opened, tuple(map(type, BUILT_IN.values())))
    return f"{env_name(env)} ({'built-in ' * built_in}JAX env, compiled)"


def module_in(name: str) -> str:
    """Returns the module that a name in Gymnasium's "module:Name" form would import, or ""."""
    if name.partition(":")[0] in _ADAPTERS:
        return ""
    return name.removeprefix("gymnasium:").rpartition(":")[0]


def _steps_itself(env: Any) -> bool:
    """Whether an object keeps its own state as a Gymnasium env does, without being one."""
    if callable(env) or _envpool.is_pool(env) or isinstance(env, PythonEnvs):
        return False
    try:
        inspect.signature(env.step).bind("action")
        inspect.signature(env.step).bind("state", "action")
    except TypeError as error:
        return "too many" in str(error)
    except (AttributeError, ValueError):
        pass
    return False


def _hint(name: str) -> str:
    """Says where else an unknown name may be at home."""
    bare = name.rpartition(":")[2]
    for pattern, (module, package) in _REGISTRARS.items():
        if re.match(pattern, bare):
            if module_in(name) == module and module in sys.modules:
                return ""
            name_it = f", and name the env '{module}:{bare}'" * (module_in(name) != module)
            return f" It comes from the package {package}: install that{name_it}."
    if name.startswith("gymnasium:") or module_in(name) in sys.modules:
        return ""
    if "/" in bare:
        return " If a module registers it, name the env 'module:NAME'."
    return (
        f" For another library's env, start the name with {':, '.join(_ADAPTERS)}:, or with the "
        "module that registers it in Gymnasium."
    )


def _adapted(env: Any) -> Any:
    """Wraps an env object of another library, which it knows without importing that library."""
    if _envpool.is_pool(env):
        return _envpool.Pool(env)
    if isinstance(env, tuple) and len(env) == 2 and _gymnax.is_gymnax(env[0]):
        return _gymnax.Gymnax(*env)
    if isinstance(getattr(env, "action_space", None), gymnasium.Space):
        return env
    if _gymnax.is_gymnax(env):
        return _gymnax.Gymnax(env)
    return _brax.Brax(env) if _brax.is_brax(env) else env


def _by_name(name: str, count: int) -> Env | PythonEnvs | Callable[[], gymnasium.Env]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    prefix, _, rest = name.partition(":")
    if prefix in _ADAPTERS:
        return _ADAPTERS[prefix](rest, count)
    try:
        if module := module_in(name):
            importlib.import_module(module)
        spec = gymnasium.spec(name.rpartition(":")[2])
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        cause = str(error).rstrip(". ")
        stop = "" if cause.endswith("?") else "."
        is_version = isinstance(
            error, gymnasium.error.VersionNotFound | gymnasium.error.DeprecatedEnv
        )
        hint = "" if is_version else _hint(name)
        raise ValueError(f"env {name!r} is not known: {cause}{stop}{hint}") from None
    require_packages(spec)
    return functools.partial(make_registered, spec)
