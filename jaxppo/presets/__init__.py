"""Tuned configs, and `auto(env)` for an env that has none.

Change one with `replace`, or with flags after `jaxppo train NAME`.
A value that a change leaves without effect goes back to its default, unless the user set it.

Each is imported on first use, so that a control run does not wait for transformers.
"""

import importlib
from typing import Any

from jaxppo._config.fields import as_preset

_HOMES = {
    **dict.fromkeys(["acrobot", "cartpole", "halfcheetah", "pendulum"], "_control"),
    **dict.fromkeys(["dialogue", "dialogue_noisy", "dialogue_scratch"], "_dialogue"),
    "convlab": "_convlab",
    **dict.fromkeys(["sentiment", "smollm2"], "_language"),
    **dict.fromkeys(["arithmetic", "calculator", "calculator_sft"], "_language"),
    **dict.fromkeys(["dpo", "reward_model", "sft"], "_language"),
    **dict.fromkeys(["hopper", "locomotion", "lunarlander", "walker2d"], "_control"),
    **dict.fromkeys(["breakout", "cartpole_balance", "pong", "recall", "spread"], "_control"),
}

NAMES = tuple(_HOMES)
__all__ = ["auto", *NAMES]


def __getattr__(name: str) -> Any:
    if name == "auto":
        return importlib.import_module(f"{__name__}._auto").auto
    if name not in _HOMES:
        raise AttributeError(f"There is no preset {name!r}. Choose from: {', '.join(_HOMES)}.")
    return as_preset(getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted(__all__)
