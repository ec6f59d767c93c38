"""How the learner starts its methods, gathers their terms and calls their hooks."""

import copy
import dataclasses
import difflib
import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo._update import objective
from jaxppo._update.state import StepContext
from jaxppo._utils.functions import alternatives
from jaxppo._utils.messages import TrainingWarning, shown
from jaxppo.losses import Term
from jaxppo.method._interface import READS, Iteration, Method, like
from jaxppo.types import Array, Metrics, Trajectory, Tree

_HOOKS = ("after_rollout", "before_update", "after_update")
_TARGETS = {"advantage", "value_target"}
_OVERRIDABLE = (*_HOOKS, "init_params", "init_state")
# The groups of weights, and the families of metrics, that PPO has itself.
_TAKEN = (
    *("actor", "critic", "clamp", "coefficient", "episode", "eval", "imitation", "loss"),
    *("nonfinite", "policy", "rollout", "suspect", "time", "update", "value"),
)


def check_methods(methods: Mapping[Any, Any]) -> None:
    for name, method in methods.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in _TAKEN:
            raise ValueError(
                f"methods has the name {name!r}; use a word of your own, and none of "
                f"{', '.join(_TAKEN)}."
            )
        if not isinstance(method, Method):
            raise ValueError(
                f"methods[{name!r}] is {shown(method)}, but must be an instance of a class "
                "that derives from jaxppo.Method."
            )
        unused = [x for x in _OVERRIDABLE if getattr(type(method), x) is getattr(Method, x)]
        for attribute in dir(method):
            near = difflib.get_close_matches(attribute, unused, 1, 0.85)
            if near and not hasattr(Method, attribute):
                raise ValueError(
                    f"{type(method).__name__} has {attribute!r}, which nothing calls. Did you "
                    f"mean {near[0]!r}?"
                )
        _check_nothing_is_derived(method)
        for part in ("heads", "terms"):
            if not callable(getattr(method, part)):
                raise ValueError(
                    f"{type(method).__name__}.{part} must be a method: def {part}(self)."
                )


def heads_of(methods: Mapping[str, Method], own: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the methods' heads to a config's own."""
    heads = dict(own)
    for name, method in methods.items():
        for head, wanted in bind(name, method, {}).heads().items():
            if head in heads:
                raise ValueError(
                    f"methods[{name!r}] has the head {head!r}, and so has another method or the "
                    "config. Rename one, as with self.name."
                )
            heads[head] = wanted
    return heads


def start_methods(
    methods: Mapping[str, Method],
    context: StepContext,
    policy: Mapping[str, Tree],
    example: Trajectory | None,
    key: Array | None,
) -> tuple[dict[str, Tree], dict[str, Tree]]:
    """Returns the weights of the methods that have any, and every method's state."""
    if not methods:
        return {}, {}
    if example is None or key is None:
        raise ValueError("A learner with methods needs init(..., example=, key=).")
    zeros, policy = jax.tree.map(jnp.zeros_like, example), _of_the_policy(policy, methods)
    params, states, batch = {}, {}, objective.as_batch(zeros, zeros.reward, zeros.reward)
    for index, (name, method) in enumerate(methods.items()):
        params_key, state_key = jax.random.split(jax.random.fold_in(key, index))
        bound = functools.partial(bind, name, method, context.coefficients, policy_params=policy)
        own = _as_arrays(bound().init_params(params_key, batch))
        for dtype in {x.dtype for x in jax.tree.leaves(own)} - {jnp.dtype(jnp.float32)}:
            raise ValueError(
                f"{type(method).__name__}.init_params gave {dtype}, but weights must be float32. "
                "Cast them where they are used, or keep what has no gradient in init_state."
            )
        if jax.tree.leaves(own):
            params[name] = own
        states[name] = _as_arrays(bound(params=own).init_state(state_key, batch))
    return params, states


def with_their_terms(
    terms: Mapping[str, Term],
    methods: Mapping[str, Method],
    coefficients: Mapping[str, Array],
    states: Mapping[str, Tree],
    params: Mapping[str, Tree],
) -> dict[str, Term]:
    merged, owners = dict(terms), dict[str, str]()
    for name, method in methods.items():
        parts = {"params": params.get(name), "policy_params": _of_the_policy(params, methods)}
        bound = bind(name, method, coefficients, state=states.get(name), **parts)
        for label, term in bound.terms().items():
            source = f"{type(method).__name__}.terms"
            if owners.setdefault(label, name) != name:
                raise ValueError(
                    f"The methods {owners[label]!r} and {name!r} both have the term {label!r}. "
                    "Rename one, as with self.name."
                )
            if term is None and label in merged:
                del merged[label]
            elif isinstance(term, Term) and label != "total":
                merged[label] = term
            else:
                raise ValueError(
                    f"{source} gave {label!r} as {shown(term)}, but must give "
                    "losses.Term(function, "
                    f"weight) by any name but 'total', or None for one of {list(merged)}."
                )
    return merged


def coefficients_of(methods: Mapping[str, Method]) -> dict[str, Any]:
    """Returns the methods' coefficients, by their path in a config."""
    return {
        f"methods.{name}.{field}": getattr(method, field)
        for name, method in methods.items()
        for field in _coefficient_fields(method)
    }


def bind(name: str, method: Method, coefficients: Mapping[str, Array], **parts: Tree) -> Method:
    """Returns a copy that reads its name, the given parts and its coefficients' values."""
    bound = copy.copy(method)
    object.__setattr__(bound, "_bound", {"name": name, **parts})
    for field in _coefficient_fields(method) if coefficients else ():
        object.__setattr__(bound, field, coefficients[f"methods.{name}.{field}"])
    return bound


def run_hook(
    hook: str, learner: Any, state: Any, batch: Any, key: Array, frozen: Tree
) -> tuple[Any, Any, Metrics]:
    """Calls one hook of each method in turn, and returns the learner's state and the batch."""
    metrics: Metrics = {}
    for index, (name, method) in enumerate(learner.methods.items()):
        if getattr(type(method), hook) is getattr(Method, hook):
            continue
        own, source = state.methods.get(name), f"{type(method).__name__}.{hook}"
        values = learner.variables(state).coefficients
        policy = _of_the_policy(state.params, learner.methods)
        bound = bind(
            name, method, values, params=state.params.get(name), policy_params=policy, state=own
        )
        own_key = jax.random.fold_in(jax.random.fold_in(key, _HOOKS.index(hook)), index)
        before = Iteration(
            batch=batch,
            state=own,
            key=own_key,
            metrics={},
            learner=learner,
            learner_state=state,
            frozen=frozen,
        )
        after = _call(bound, hook, before)
        new = like(f"The state from {source}", after.state, own)
        spoiled = sum(jnp.isnan(x).sum() for x in _floats(new)) > sum(
            jnp.isnan(x).sum() for x in _floats(own)
        )
        params = like(f"The params from {source}", after.params, state.params)
        kept = jax.tree.map(lambda old, x, no=spoiled: jnp.where(no, old, x), own, new)
        state = after.learner_state.replace(params=params, methods=state.methods | {name: kept})
        metrics |= {f"{name}/{metric}": x for metric, x in after.metrics.items()}
        metrics[f"nonfinite/state/{name}.{hook}"] = jnp.where(spoiled, 1.0, jnp.nan)
        batch = after.batch
    return state, batch, metrics


def _call(method: Method, hook: str, before: Iteration) -> Iteration:
    """Names the mistakes that would otherwise pass in silence, or without a hint."""
    source, attributes = f"{type(method).__name__}.{hook}", dict(vars(method))
    try:
        after = getattr(method, hook)(before)
    except AttributeError as error:
        if error.obj is before.batch and error.name in _TARGETS:
            error.add_note("Advantages and value targets exist only from before_update on.")
        raise
    if not isinstance(after, Iteration):
        raise TypeError(
            f"{source} returned {type(after).__name__}, but must return the iteration, as in "
            "`return iteration.replace(...)`."
        )
    for name in (x for x, value in vars(method).items() if value is not attributes.get(x)):
        raise ValueError(
            f"{source} sets self.{name}, but runs only once, while it is traced. Keep what changes "
            "in the state: return iteration.replace(state=...)."
        )
    changed = {
        x for x, value in vars(after.batch).items() if value is not vars(before.batch).get(x)
    }
    if hook != "after_rollout" and "reward" in changed and not changed & _TARGETS:
        warnings.warn(
            f"{source} changes the rewards, but the advantages have been made of the old ones, so "
            "PPO does not learn from that. Change rewards in after_rollout.",
            TrainingWarning,
            stacklevel=1,
        )
    return after


def _as_arrays(tree: Tree) -> Tree:
    """Python numbers become arrays of a fixed type, which a loop's carry needs."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)


def _of_the_policy(params: Mapping[str, Tree], methods: Mapping[str, Method]) -> dict[str, Tree]:
    return {group: part for group, part in params.items() if group not in methods}


def _floats(tree: Tree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def _coefficient_fields(method: Method) -> list[str]:
    """Those declared as `float`, alone or among others, that hold a number or a schedule."""

    def counts(field: dataclasses.Field) -> bool:
        if isinstance(field.type, str):  # As `from __future__ import annotations` leaves them.
            outer = re.sub(r"\[.*\]", "", re.sub(r"\b(Optional|Union)\[", "", field.type))
            declared = bool(re.search(r"\b(float|Scalar|Coefficient)\b", outer))
        else:
            declared = float in alternatives(field.type)
        value = getattr(method, field.name)
        is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        return declared and not isinstance(value, bool) and (is_number or callable(value))

    own: Any = dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()
    return [field.name for field in own if field.init and counts(field)]


def _check_nothing_is_derived(method: Method) -> None:
    """What `__post_init__` makes of a coefficient would not follow a sweep or a callback."""
    read = [name for name in _coefficient_fields(method) if name in vars(method).get(READS, ())]
    if not read:
        return
    given = {field.name for field in dataclasses.fields(method) if field.init}  # type: ignore[arg-type]
    for name in sorted(vars(method).keys() - given - {READS}):
        raise ValueError(
            f"{type(method).__name__}.__post_init__ sets {name} and reads the coefficient "
            f"{read[0]}, which may change during a run. Make {name} a @property, or declare "
            f"{read[0]} as Any to fix it."
        )
