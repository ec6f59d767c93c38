"""Reads a run's schedules before it starts, for values with which it cannot learn."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxppo._backends import compiler
from jaxppo._config.ppo_settings import PPOSettings
from jaxppo._devices import programs
from jaxppo.types import Array

_RATES = "learning_rate", "critic_learning_rate"
_POINTS = 64
_LATE = 40_000, 2**31 - 2  # A square overflows at the second.
_HUGE_FOR_ADAM = 0.1
_COUNTS = "A schedule gets the number of the gradient step, from 0 to {last:,}"
_NOT_PROGRESS = (
    "and not the share of the run that is left, as in Stable-Baselines3. For a rate that falls "
    "linearly to 0, give a number{anneal}."
)


def ppo_warnings(config: PPOSettings, iterations: int) -> Iterator[str]:
    if config.critic_warmup >= iterations:
        yield (
            f"critic_warmup is {config.critic_warmup}, and the run has {iterations} iterations, so "
            "the policy never learns. Lower it, or lengthen the run."
        )
    yield from schedule_warnings(config, iterations * config.epochs * config.minibatches)


def schedule_warnings(config: Any, planned: int) -> Iterator[str]:
    """For any config that has `coefficients`, a rate and an optimiser, and so many steps."""
    anneal = " and anneal_learning_rate=True" * (not config.anneal_learning_rate)
    counts = _COUNTS.format(last=planned - 1)
    yield from _coefficient_warnings(config, planned)
    for field in (*_RATES, "optimizer"):
        given = getattr(config, field, None)
        if given is None or isinstance(given, float):
            continue
        advice = f"{counts}, {_NOT_PROGRESS.format(anneal=anneal)}"
        steps, during, late = _read(field, given, planned, advice)
        subject = "the size of optimizer's steps" if field == "optimizer" else field
        climbs = late.max() > max(1, 10 * during[-1]) and during[-1] > during[0]
        soars = field != "optimizer" and during.max() > max(_HUGE_FOR_ADAM, 10 * during[0])
        if climbs or soars:
            yield (
                f"{subject} grows without bound: from {during[0]:.3g} to {during.max():.3g} in "
                f"this run. {advice}"
            )
        elif (negative := np.flatnonzero(during < -1e-6 * abs(during[0]))).size:
            yield (
                f"{subject} is {during[negative[0]]:.3g} at gradient step {steps[negative[0]]:,}, "
                f"and a negative rate climbs the loss. {counts}; keep it at 0 or above."
            )
        elif field != "optimizer" and planned > 2 and not during[len(during) // 4 :].any():
            first = steps[np.flatnonzero(during).max(initial=-1) + 1]
            yield f"{subject} is 0 from gradient step {first:,} on, so little is learned. {counts}."


def _read(name: str, given: Any, planned: int, advice: str) -> tuple[np.ndarray, ...]:
    """Returns some steps, a schedule's values at those in the run, and its values far beyond."""
    try:
        steps, values = _sample(_Same(id(given), given), planned)
    except TypeError as error:  # JAX's errors for `if` and `float` on a traced value too.
        raise ValueError(
            f"{name} must be a number, or a function from the gradient step's number, a JAX "
            "array, to one number, as optax's schedules are. Use jnp.where for `if`, and "
            f"jax.numpy for math. {advice} It raised: {str(error).splitlines()[0]}"
        ) from error
    return steps, *np.split(values, [-len(_LATE)])


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal only for the very same object, which need not be hashable."""

    identity: int
    value: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)  # A sweep's members share their schedule.
def _sample(given: _Same, planned: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps over the run and some far beyond it, and the rate at each."""
    during = np.unique(np.linspace(0, planned - 1, _POINTS).astype(np.int32))
    steps = np.append(during, _LATE).astype(np.int32)

    def sample(schedule: Callable[[Array], Any]) -> np.ndarray:
        each = functools.partial(jax.lax.map, lambda step: _one(schedule(step)))
        return np.asarray(programs.Shared(each, compiler_options=compiler.for_one_call())(steps))

    if not isinstance(given.value, optax.GradientTransformation):
        return steps, sample(given.value)
    with contextlib.suppress(Exception):  # Many optimisers need the real weights or the loss.
        return steps, sample(functools.partial(_step_size, given.value))
    return steps, np.zeros(len(steps))


def _coefficient_warnings(config: Any, planned: int) -> Iterator[str]:
    counts = _COUNTS.format(last=planned - 1)
    for name, schedule in config.coefficients.items():
        if not callable(schedule) or name in _RATES:
            continue
        steps, during, late = _read(name, schedule, planned, f"{counts}.")
        field = config.__dataclass_fields__.get(name)
        limit = field.metadata["limit"] if field else None
        for step, value in zip(steps, during, strict=False):
            if not np.isfinite(value):
                raise ValueError(f"{name} is {value} at gradient step {step:,}. {counts}.")
            if limit and not limit.holds(value):
                where = f"{name} is {value:.3g} at gradient step {step:,}"
                yield f"{where}, but should be {limit.wording}. {counts}."
                break
        else:
            if late.max() > 10 * during[-1] and during[-1] > max(1, 10 * during[0]):
                yield (
                    f"{name} grows without bound: from {during[0]:.3g} to {during.max():.3g} in "
                    f"this run. {counts}, and not the share of the run that is left."
                )


def _one(rate: Any) -> Array:
    return jnp.reshape(rate, ()).astype(jnp.float32)


def _step_size(optimizer: optax.GradientTransformation, step: Array) -> Array:
    """How far one weight moves downhill for a gradient of 1, at a step of the optimiser's count."""
    ones = {"actor": jnp.ones(1), "critic": jnp.ones(1)}
    state = jax.tree.map_with_path(
        lambda path, x: step if jax.tree_util.keystr(path).endswith(".count") else x,
        optimizer.init(ones),
    )
    updates: Any = optimizer.update(ones, state, ones)[0]
    return -updates["actor"][0]
