"""Makes envs in this process: one from Gymnasium's registry, or a batch from a function."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from jaxppo._python_envs.batch import EnvList, PythonEnvs
from jaxppo._python_envs.minigrid import MiniGrid, has_mission
from jaxppo._python_envs.multi_agent import AgentGrouping
from jaxppo._python_envs.pettingzoo import ParallelEnvs, is_pettingzoo
from jaxppo._utils.messages import require

_MOST_AGENTS = 1_000_000
# A family of Gymnasium's envs, the module that it needs, and the extra that installs it.
_NEEDS = {
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
}


def require_packages(spec: EnvSpec) -> None:
    """Says which extra is missing, before any worker starts."""
    for family, (module, extra) in _NEEDS.items():
        if str(spec.entry_point).startswith(family):
            require(module, extra)


def make_registered(spec: EnvSpec, /, **kwargs: Any) -> gymnasium.Env:
    is_mujoco = str(spec.entry_point).startswith("gymnasium.envs.mujoco")
    # What MuJoCo says of Gymnasium's own model files is nothing that a user can act on.
    kind = UserWarning if "xml_file" in spec.kwargs | kwargs else DeprecationWarning
    try:
        with _mujoco_warnings_as(kind) if is_mujoco else contextlib.nullcontext():
            env = gymnasium.make(spec, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"env {spec.id!r} needs a package: {error}") from None
    except TypeError as error:
        if isinstance(error.__cause__, TypeError):  # Gymnasium adds the arguments, secrets and all.
            error.args = (f"env {spec.id!r} was given {sorted(kwargs)}: {error.__cause__}",)
        raise
    return MiniGrid(env) if has_mission(env) else env


@contextlib.contextmanager
def _mujoco_warnings_as(kind: type[Warning]) -> Iterator[None]:
    """Reissues MuJoCo's warnings, which it would print for each env and write to MUJOCO_LOG.TXT."""
    mujoco = require("mujoco", "mujoco")
    messages: list[str] = []
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
    for message in messages:
        warnings.warn(f"MuJoCo: {message}", kind, stacklevel=1)


def is_one_env(env: Any) -> bool:
    """Says whether it is a single Gymnasium or PettingZoo env, of which a batch needs several."""
    return isinstance(env, gymnasium.Env) or is_pettingzoo(env)


def local_envs(
    make: Callable[[], Any], count: int, grouping: AgentGrouping, *made: Any
) -> PythonEnvs:
    """Makes a batch of `count` envs. `made` is the first, if `make` has been called already."""
    (first,) = made or [make()]
    agents = len(getattr(first, "possible_agents", ())) if is_pettingzoo(first) else 1
    if count * agents > _MOST_AGENTS:
        raise ValueError(
            f"{count:,} envs of {agents:,} agents make {count * agents:,} agents in one process, "
            f"but the limit is {_MOST_AGENTS:,}. Lower num_envs."
        )
    envs = [first, *(make() for _ in range(count - 1 if is_one_env(first) else 0))]
    opened = ParallelEnvs(envs, grouping) if is_pettingzoo(first) else EnvList(envs)
    if len({id(env.unwrapped) for env in envs}) < count:
        raise ValueError("The env function returned one env twice; it must make a new one.")
    return opened
