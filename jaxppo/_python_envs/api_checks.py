"""Checks which API an env follows: Gymnasium's, the old Gym's, or another library's."""

import sys
from typing import Any

import gymnasium

from jaxppo._python_envs.faults import EnvFault, shown

PETTINGZOO_BASES = "pettingzoo.utils.env.ParallelEnv", "pettingzoo.utils.env.AECEnv"
_RESET_RULE = (
    "reset must return (observation, info), and take seed and options, unlike in the old Gym API. "
    "Write `def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, "
    "and end it with `return observation, {}`."
)
_STEP_RULE = (
    "Gymnasium's step returns five: observation, reward, terminated, truncated, info. Split the "
    "old Gym API's done into terminated (the task is over) and truncated (a time limit)."
)
STEP_HINT = f"If the env's step returned 4 values: {_STEP_RULE}"


def imported(*paths: str) -> tuple[type, ...]:
    """Returns the named classes whose modules are imported. The others can have no instances."""
    places = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if isinstance(kind, type))


def other_api(env: Any) -> str | None:
    """Says what an object is and what to pass instead, if it is another library's kind of env."""
    kind = env if isinstance(env, type) else type(env)
    if issubclass(kind, gymnasium.Env | gymnasium.vector.VectorEnv):
        return None
    if issubclass(kind, imported("gym.Env")):
        return (
            "an env of the old gym package. Make it a gymnasium.Env with gymnasium.spaces, or wrap "
            "it in shimmy.GymV21CompatibilityV0, and pass a function that makes it"
        )
    if isinstance(env, imported(*PETTINGZOO_BASES)):
        return (
            "a single PettingZoo env, but several are needed. Pass a function that makes one, such "
            "as its module's parallel_env"
        )
    if all(hasattr(env, name) for name in ("step_async", "step_wait", "env_method")):
        return (
            "a Stable-Baselines3 VecEnv, whose step and reset differ from Gymnasium's. Pass the "
            "function that makes one of its envs, with num_envs and workers"
        )
    return None


def reset(env: Any, seed: int, info_types: tuple[type, ...] = ()) -> Any:
    """Resets an env or a vector env with a seed, and checks the result."""
    try:
        result = env.reset(seed=seed)
    except (TypeError, ValueError, AssertionError) as error:
        add_hint(error, f"If the env was written for Gym: {_RESET_RULE}")
        raise
    return check_reset(result, info_types)


def check_reset(result: Any, info_types: tuple[type, ...] = ()) -> Any:
    """Returns what `reset` gave, if that is an observation and a dict or one of `info_types`."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (hasattr(result[1], "keys") or isinstance(result[1], info_types))):
        raise EnvFault(_RESET_RULE)
    return result


def check_step(result: Any) -> Any:
    """Returns what `step` gave, if that is five values."""
    if isinstance(result, tuple | list) and len(result) == 5:
        return result
    found = f"{len(result)} values" if isinstance(result, tuple | list) else shown(result)
    raise EnvFault(f"step returned {found}, but {_STEP_RULE}")


def add_hint(error: Exception, hint: str) -> None:
    """Adds a likely cause to an error from an env. As a note, the command line would not show it.

    A wrapper or a vector env fails on a wrong result before jaxppo sees it, and to find out more
    would take a second call of the user's env.
    """
    if len(error.args) == 1:
        error.args = (f"{error}\n{hint}",)
