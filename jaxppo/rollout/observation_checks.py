"""Finds invalid observations inside a compiled program, which cannot raise, and reports them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends import backend
from jaxppo._python_envs import EnvFault, ObservationValidator, Range, naming, spaces
from jaxppo._update import outliers as _outliers
from jaxppo._update.diagnostics import names_under
from jaxppo.networks import normalizer
from jaxppo.types import Array, Metrics, Tree

_PREFIX = "suspect/"
_VALUE, _INDEX = f"{_PREFIX}value/", f"{_PREFIX}index/"
_NEGATED = "negated_out_of_bounds"
# Rare values are left out of the normaliser, and sound envs have some, such as forces at contact.
_FAR, _FAR_IF_RARE = 1e4, 1e6


def check_layout(validator: ObservationValidator, observation: Tree) -> None:
    """Checks the keys and shapes of a JAX env's batch of observations, while it is traced."""

    def check(name: str, leaf: Any, x: Any) -> None:
        if not hasattr(x, "shape"):
            raise EnvFault(f"the {name} is a {type(x).__name__}, but {leaf} needs one array.")
        if x.shape[1:] != leaf.shape:
            raise spaces.wrong_shape(name, leaf, x.shape[1:])

    with naming(validator.env, "A JAX env's reset returns (state, observation), in that order."):
        spaces.map_parts(check, validator.space, observation)
    validator.unknown(spaces.unknown_keys(validator.space, observation))


def out_of_bounds(space: Any, observation: Tree, mask: Array, finite: bool = False) -> Metrics:
    """Looks for values that the space does not allow, and if `finite`, for NaN and infinity."""
    found: Metrics = {}

    def look(name: str, leaf: Any, x: Array) -> None:
        allowed, is_float = Range.of(leaf), jnp.issubdtype(x.dtype, jnp.floating)
        numbers, tests = x.astype(jnp.float32), []
        if allowed.limits(np.dtype(np.float32 if is_float else x.dtype)):
            low, high = (np.asarray(bound, np.float32) for bound in allowed)
            tests.append((numbers < low) | (numbers > high))
        if is_float and spaces.storage_dtype(leaf).kind != "f":
            tests.append(numbers != jnp.floor(numbers))
        if tests:
            wrong = (tests[0] | tests[-1]) & jnp.isfinite(numbers)
            found.update(_one_of(f"out_of_bounds/{name}", wrong, numbers, mask))
            if hasattr(leaf, "start"):  # The lowest too, since two such values are an error.
                found.update(_one_of(f"{_NEGATED}/{name}", wrong, -numbers, mask))
        if is_float and finite:
            found.update(_one_of(f"not_finite/{name}", ~jnp.isfinite(x), jnp.float32(0), mask))

    spaces.map_parts(look, space, observation)
    return found


def outliers(space: Any, stats: Tree, observation: Tree, mask: Array) -> Metrics:
    found: Metrics = {}

    def look(name: str, _: Any, moments: Any, x: Array) -> None:
        if moments is not None:
            remoteness = normalizer.remoteness(moments, x, mask)
            far = remoteness > _FAR
            far = (far & ~_outliers.if_rare(far)) | (remoteness > _FAR_IF_RARE)
            found.update(_one_of(f"outlier/{name}", far, x.astype(jnp.float32), mask))

    spaces.map_parts(look, space, stats, observation)
    return found


def first_of(earlier: Metrics, later: Metrics) -> Metrics:
    """Merges the findings of two steps."""

    def is_found(key: str) -> Array:
        return jnp.isfinite(earlier[key.replace(_INDEX, _VALUE, 1)])

    return {key: jnp.where(is_found(key), x, later[key]) for key, x in earlier.items()}


def report(validator: ObservationValidator, metrics: Metrics) -> None:
    """Takes the findings out of some metrics, and has the validator warn of them or refuse them."""
    findings = {name: metrics.pop(name) for name in names_under(_PREFIX, metrics)}
    for key, value in findings.items():
        if key.startswith(_VALUE) and math.isfinite(value):
            kind, name = key.removeprefix(_VALUE).split("/", 1)
            index = int(findings[f"{_INDEX}{kind}/{name}"])
            sign, method = (-1, "out_of_bounds") if kind == _NEGATED else (1, kind)
            with naming(validator.env):
                getattr(validator, method)(name, sign * float(value), index)


def screen(_: int, metrics: dict[str, np.ndarray]) -> np.ndarray:
    """Takes the findings out of many runs' metrics, and tells which runs have any to report."""
    findings = {name: metrics.pop(name) for name in names_under(_PREFIX, metrics)}
    return np.any([np.isfinite(x) for name, x in findings.items() if name.startswith(_VALUE)], 0)


def _one_of(name: str, wrong: Array, x: Array, mask: Array) -> Metrics:
    """Gives one wrong value, or -inf if there is none, and its flat index in its observation."""
    wrong &= jnp.expand_dims(mask, range(mask.ndim, wrong.ndim))

    def locate(_: Any) -> tuple[Array, Array]:
        by_feature = jnp.where(wrong, x, -jnp.inf).max(range(mask.ndim)).ravel()
        return by_feature.max(), by_feature.argmax().astype(jnp.int32)

    # A CPU is far quicker at a product than at a search, and so skips the search if it can.
    flags = wrong.astype(jnp.float32)
    nothing = jnp.float32(-jnp.inf), jnp.int32(0)
    if backend.on_cpu():
        value, index = jax.lax.cond(jnp.vdot(flags, flags) > 0, locate, lambda x: x, nothing)
    else:
        value, index = locate(None)
    return {f"{_VALUE}{name}": value, f"{_INDEX}{name}": index}
