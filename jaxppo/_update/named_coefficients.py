"""Coefficients as data: the state holds a number for each name, or NaN to follow a schedule."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._utils.messages import suggest
from jaxppo.types import Array, Coefficient, Scalar, Schedule

Declared: TypeAlias = Mapping[str, Scalar | Schedule]

OF_ENV = "env."
"""Starts the name of a JAX env's attribute. Those join the state when they are first set."""


def initial(declared: Declared) -> dict[str, Any]:
    return {name: _held(value) for name, value in declared.items()}


def first(declared: Declared, overrides: Mapping[str, Any]) -> dict[str, Array]:
    """Returns what a new state holds."""
    return changed(jax.tree.map(jnp.asarray, initial(declared)), overrides)


def at_step(declared: Declared, held: Mapping[str, Array], step: Array) -> dict[str, Any]:
    """Returns every named coefficient's value."""
    return {name: value_of(name, declared, held, step) for name in {**declared, **held}}


def value_of(
    coefficient: Coefficient, declared: Declared, held: Mapping[str, Array], step: Array
) -> Scalar:
    """A number that has been set in the state overrides a schedule."""
    if not isinstance(coefficient, str):
        return coefficient(step) if callable(coefficient) else coefficient
    if coefficient not in held and coefficient not in declared:
        raise unknown(coefficient, {**declared, **held})
    given = declared.get(coefficient)
    value = held[coefficient] if coefficient in held else _held(declared[coefficient])
    if not callable(given):
        return value
    return jnp.where(jnp.isnan(value), jnp.reshape(given(step), ()).astype(jnp.float32), value)


def annealed(rate: Scalar, iteration: Array, length: Any) -> Scalar:
    """Lowers a rate to 0 over `length` iterations, which may be traced. None or 0: not at all."""
    if not isinstance(length, jax.Array) and not length:
        return rate
    return rate * jnp.maximum(1 - iteration * (1 / length), 0)


def changed(held: Mapping[str, Array], changes: Mapping[str, Any]) -> dict[str, Array]:
    """Keeps each one's type and shape, so that a program that reads them is not compiled again."""
    result = dict(held)
    for name, value in changes.items():
        if callable(value) or value is None or isinstance(value, str):
            raise ValueError(
                f"{name} is {value!r}, but a state holds numbers. Give a schedule in the config."
            )
        if name.startswith(OF_ENV):
            result[name] = jnp.asarray(
                value, jnp.result_type(jnp.asarray(value), held.get(name, False))
            )
        elif name in held:
            result[name] = jnp.full_like(held[name], value)
        else:
            raise unknown(name, held)
    return result


def unknown(name: Any, known: Mapping[str, Any]) -> ValueError:
    names = ", ".join(sorted(known))
    return ValueError(
        f"There is no coefficient {name!r}. {suggest(str(name), known)} This run has {names}. "
        "A field that is None, or has no effect, is none."
    )


def _held(value: Scalar | Schedule) -> Any:
    if isinstance(value, jax.Array):
        return value.astype(jnp.float32)
    return np.float32(np.nan if callable(value) else value)
