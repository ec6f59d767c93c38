"""Makes the envs of Gymnasium's registry."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from jaxppo._python_envs.minigrid import MiniGrid, has_mission
from jaxppo._utils.messages import require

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
    try:
        with _mujoco_warnings_in_python() if is_mujoco else contextlib.nullcontext():
            env = gymnasium.make(spec, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"env {spec.id!r} needs a package: {error}") from None
    except TypeError as error:
        if isinstance(error.__cause__, TypeError):  # Gymnasium adds the arguments, secrets and all.
            error.args = (f"env {spec.id!r} was given {sorted(kwargs)}: {error.__cause__}",)
        raise
    return MiniGrid(env) if has_mission(env) else env


@contextlib.contextmanager
def _mujoco_warnings_in_python() -> Iterator[None]:
    """MuJoCo would print each warning once for each env, and leave a MUJOCO_LOG.TXT behind."""
    mujoco = require("mujoco", "mujoco")
    messages: list[str] = []
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
    for message in messages:
        # What Gymnasium's own model files deprecate is nothing that a user can act on.
        kind = DeprecationWarning if "deprecated" in message else UserWarning
        warnings.warn(f"MuJoCo: {message}", kind, stacklevel=1)
