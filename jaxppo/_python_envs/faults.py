"""What is wrong with an env's output, in words. Whoever knows the env's name adds it."""

import contextlib
import re
import reprlib
import traceback
from collections.abc import Iterator
from typing import Any

import gymnasium

from jaxppo._utils.messages import printable

STEP_HAS_FIVE = (
    "Gymnasium's step returns five: observation, reward, terminated, truncated, info. Split the "
    "old Gym API's done into terminated (the task is over) and truncated (a time limit)."
)
RESET_TAKES_SEED = (
    "reset does not take seed and options, as in the old Gym API. Write "
    "`def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, and "
    "return (observation, info)."
)
RESET_HAS_TWO = (
    "reset must return (observation, info), as in Gymnasium, and not the observation alone, as in "
    "the old Gym API. End it with `return observation, {}`."
)
MISSING_MASK = (
    'info["action_mask"] came with some steps or resets and not with others; give it with all.'
)
_BATCHING = "gymnasium.vector.utils.space_utils"
_OTHER_APIS = {
    "stable_baselines3": (
        "a Stable-Baselines3 VecEnv, whose step and reset differ from Gymnasium's. Pass the "
        "function that makes one of its envs, with num_envs and workers"
    ),
    "gym": (
        "an env of the old gym package. Make it a gymnasium.Env with gymnasium.spaces, or wrap it "
        "in shimmy.GymV21CompatibilityV0, and pass a function that makes it"
    ),
    "pettingzoo": (
        "a single PettingZoo env, but several are needed. Pass a function that makes one, such as "
        "its module's parallel_env"
    ),
}


class EnvFault(ValueError):
    """Its text is a clause that can follow "In the env X, "."""


def sentence(env: str | None, clause: object) -> str:
    """With no env, the clause is about what an agent was given."""
    text = str(clause)
    return printable(f"In the env {env}, {text}" if env else text[0].upper() + text[1:])


@contextlib.contextmanager
def naming(env: str | None, advice: str = "") -> Iterator[None]:
    """Turns an `EnvFault` into an error that names the env."""
    try:
        yield
    except EnvFault as fault:
        raise ValueError(sentence(env, f"{fault} {advice}".rstrip())) from fault.__cause__


def shown(value: Any) -> str:
    return reprlib.repr(value)


def other_api(env: Any) -> str | None:
    """Says what an object is and what to pass instead, if it is another library's kind of env."""
    kinds = (env if isinstance(env, type) else type(env)).__mro__
    for kind in reversed(kinds):
        package = kind.__module__.partition(".")[0]
        if package == "gymnasium" or (package == "pettingzoo" and isinstance(env, type)):
            return None
        if package in _OTHER_APIS:
            return _OTHER_APIS[package]
    is_vec_env = all(hasattr(env, name) for name in ("step_async", "step_wait", "env_method"))
    return _OTHER_APIS["stable_baselines3"] if is_vec_env else None


def explain(error: Exception) -> None:
    """A wrapper or a vector env trips over an env, as one for the old Gym, before jaxppo does."""
    text = str(error)
    if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", text):
        raise EnvFault(RESET_TAKES_SEED) from error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frame, modules = frames[-1], [frame.f_globals.get("__name__", "") for frame in frames]
    is_wrapper = isinstance(frame.f_locals.get("self"), gymnasium.Wrapper)
    if "Cannot cast array data" in text and _BATCHING in modules:
        raise EnvFault(
            f"an observation does not have its space's dtype, and the vector env said: {text}. "
            "Use a Box of float32, or give the space's own dtype."
        ) from error
    if is_wrapper or modules[-1].startswith("gymnasium."):
        if "(expected 5, got 4)" in text:
            raise EnvFault(f"step returned 4 values, but {STEP_HAS_FIVE}") from error
        if "reset" in frame.f_code.co_name and re.search("unpack|not a dictionary", text):
            raise EnvFault(RESET_HAS_TWO) from error
