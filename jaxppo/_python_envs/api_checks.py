"""Checks which API an env follows: Gymnasium's, the old Gym's, or another library's."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector.utils import concatenate, create_empty_array

from jaxppo._python_envs.faults import EnvFault, shown

PETTINGZOO_BASES = "pettingzoo.utils.env.ParallelEnv", "pettingzoo.utils.env.AECEnv"
UNPACKING_ERRORS = TypeError, ValueError, AssertionError
"""What a wrapper or a vector env raises when the env inside it breaks the API."""
USE_SPACE_DTYPE = "Use a Box of float32, or give the space's own dtype."


def imported(*paths: str) -> tuple[type, ...]:
    """Returns the named classes whose modules are imported. The others can have no instances."""
    places = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if isinstance(kind, type))


def accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Says whether a function's signature allows a call. One that cannot be read allows any."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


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


def check_reset(result: Any, info_types: tuple[type, ...] = ()) -> Any:
    """Returns what `reset` gave, if that is an observation and a dict or one of `info_types`."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (hasattr(result[1], "keys") or isinstance(result[1], info_types))):
        raise EnvFault(
            "reset must return (observation, info), as in Gymnasium, and not the observation "
            "alone, as in the old Gym API. End it with `return observation, {}`."
        )
    return result


def check_step(result: Any) -> Any:
    """Returns what `step` gave, if that is five values."""
    if isinstance(result, tuple | list) and len(result) == 5:
        return result
    found = f"{len(result)} values" if isinstance(result, tuple | list) else shown(result)
    raise EnvFault(
        f"step returned {found}, but Gymnasium's step returns five: observation, reward, "
        "terminated, truncated, info. Split the old Gym API's done into terminated (the task is "
        "over) and truncated (a time limit)."
    )


def diagnose(error: Exception, env: Any, action: Any = None, *, in_vector: bool = False) -> None:
    """Raises an `EnvFault` if a first `reset`, or a first `step` with `action`, broke the API.

    A wrapper or a vector env fails on such a result before jaxppo sees it. So this repeats the call
    one layer further in each time, and checks the result of the first layer that returns.
    """
    is_inner = in_vector
    while True:
        arguments = {"seed": 0, "options": None} if is_inner else {"seed": 0}
        if action is None and isinstance(error, TypeError) and not accepts(env.reset, **arguments):
            raise EnvFault(
                "reset does not take seed and options, as in the old Gym API. Write `def reset("
                "self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, and "
                "return (observation, info)."
            ) from error
        if is_inner and (results := _repeat(env, action, arguments)):
            break
        if not isinstance(env, gymnasium.Wrapper):
            return
        if isinstance(env, gymnasium.ActionWrapper) and action is not None:
            action = env.action(action)
        env, is_inner, in_vector = env.env, True, False
    try:
        observation = (check_reset if action is None else check_step)(results[0])[0]
        if in_vector:
            _check_dtype(env.observation_space, observation)
    except EnvFault as fault:
        raise fault from error


def _repeat(env: Any, action: Any, arguments: dict[str, Any]) -> list[Any]:
    """Returns a list of the call's result, which is empty if it fails."""
    try:
        return [env.reset(**arguments) if action is None else env.step(action)]
    except Exception:
        return []


def _check_dtype(space: gymnasium.Space, observation: Any) -> None:
    batch: Any = create_empty_array(space)
    try:
        concatenate(space, [observation], batch)
    except TypeError as error:
        clause = f"an observation does not have its space's dtype, and the vector env said: {error}"
        raise EnvFault(f"{clause}. {USE_SPACE_DTYPE}") from None
