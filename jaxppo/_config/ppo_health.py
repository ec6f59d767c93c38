"""Signs of trouble in any PPO run, with advice that leaves out what the run has set already."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxppo._config import schedule_checks
from jaxppo._config.fields import Limit
from jaxppo._config.ppo_settings import PPOSettings
from jaxppo.task import Check, Columns, Screened, Warn
from jaxppo.types import Metrics

_LOW_LR_SCALE = 0.1
# Far above rounding error, also in bfloat16.
_MAX_INITIAL_KL = 0.01


class Sign(NamedTuple):
    is_present: Callable[[Any], Any]
    """Takes a number, or an array of them."""
    message: str


def watch(signs: Mapping[str, Sign], warn: Warn) -> Check:
    """Returns a check that warns of each sign, by the name of its metric."""

    def check(iteration: int, metrics: Metrics) -> None:
        for name, sign in signs.items():
            if name in metrics and sign.is_present(metrics[name]):
                message = sign.message.replace("{value}", f"{metrics[name]:.7g}")
                warn(name, f"At iteration {iteration}, {message}")

    def screen(_: int, metrics: Columns) -> np.ndarray:
        return np.any(
            [x.is_present(metrics[name]) for name, x in signs.items() if name in metrics], 0
        )

    return Screened(check, screen)


def ppo_check(config: PPOSettings, iterations: int, warn: Warn, for_initial_kl: str) -> Check:
    """Warns at once of schedules with which the run cannot learn."""
    for message in schedule_checks.ppo_warnings(config, iterations):
        warn(message, message)
    too_fast = rate_field(config) + " or epochs" * (config.epochs > 1)
    signs = {
        "update/throttle": Sign(
            lambda scale: scale < _LOW_LR_SCALE,
            "KL early stopping keeps ending iterations, and has cut the policy's rate to under a "
            "tenth. " + either([f"lower {too_fast}", "raise target_kl"]),
        ),
        "policy/initial_kl": Sign(
            lambda kl: kl > _MAX_INITIAL_KL,
            f"the policy scored its own actions differently before any learning. {for_initial_kl}",
        ),
        "clamp/reward": Sign(
            np.isfinite,
            "the env gave a reward of {value}, thousands of times any other. The learner cut it "
            "down, or it would have flattened all others for the rest of the run. If such rewards "
            "recur, they will count in full, and drown the rest: bring the rewards nearer in size.",
        ),
    }
    for name, first in config.coefficients.items():
        field = config.__dataclass_fields__.get(name)
        # Only a method can set one out of its range unchecked, and schedules have been read.
        if config.methods and field and not callable(first) and (limit := field.metadata["limit"]):
            message = f"a method has set {name} to {{value}}, but it should be {limit.wording}."
            signs[f"coefficient/{name}"] = Sign(functools.partial(_breaks, limit), message)
    return watch(signs, warn)


def _breaks(limit: Limit, values: Any) -> np.ndarray:
    return np.array([not limit.holds(x) for x in np.ravel(values)])


def rate_field(config: PPOSettings) -> str:
    if config.desired_kl is not None:
        return "desired_kl"
    return "learning_rate" if config.optimizer is None else "the rate in optimizer"


def either(ways: list[str]) -> str:
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}."
