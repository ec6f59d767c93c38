"""Puts the `nonfinite/` metrics into words."""

import math

from jaxppo._update.metrics import names_under
from jaxppo.types import Metrics

_PREFIX = "nonfinite/"
# Each can spoil those after it, so the first that is present is the cause.
_IN_ORDER = {
    "observation": "the env's {}",
    "reward": "the env's reward",
    "policy": "the log-probability that the network gave",
    "state/": "the method's {}, which therefore stays as it was,",
    "advantage": "an advantage or value target",
    "loss/": "the term {}",
    "gradient": "the gradient",
}


def first_cause(iteration: int, metrics: Metrics) -> str | None:
    """Names the first quantity that was not finite in an iteration, and where, if any was."""
    found = {
        name.removeprefix(_PREFIX): metrics[name]
        for name in names_under(_PREFIX, metrics)
        if not math.isnan(metrics[name])
    }
    if not found:
        return None
    for start, wording in _IN_ORDER.items():
        for name in found:
            if name.startswith(start):
                place = f"in iteration {iteration}"
                if "first_env" in found:
                    env, time = int(found["first_env"]), int(found["first_time"])
                    place = f"in env {env}, at step {time + 1} of iteration {iteration}"
                return f"{wording.format(name)} was NaN or infinite {place}"
    return None
