"""What a method overrides, and what its hooks get."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp

from jaxppo._backends import control_flow
from jaxppo._update import named_coefficients
from jaxppo.losses import Term
from jaxppo.types import Array, Batch, Evaluation, Metrics, Tree

READS = "_read_in_post_init"
"""The attribute in which a method keeps the names that its `__post_init__` has read."""


class Method:
    """An addition to PPO, with terms, weights, state and hooks of its own.

    Derive from it, and override what you need. All of it is traced, and so must be pure.

    If the class is a dataclass, each `float` field is a coefficient: it may be given a schedule,
    is logged, can be swept and set by a callback, and reads here as its current value.
    """

    _bound: dict[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for taken in inspect.get_annotations(cls).keys() & {
            "name",
            "params",
            "state",
            "policy_params",
        }:
            raise TypeError(f"{cls.__name__} has a field {taken!r}, as Method does. Rename it.")
        if hasattr(cls, "__post_init__") and not hasattr(cls.__post_init__, "notes_reads"):
            cls.__post_init__ = _noting_reads(cls.__post_init__)

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            if isinstance(reads := object.__getattribute__(self, "__dict__").get(READS), list):
                reads.append(name)
            return object.__getattribute__(self, name)

    @property
    def name(self) -> str:
        """Its key in `methods`."""
        return self._read("name")

    @property
    def params(self) -> Tree:
        """Its own weights. In a term, they are being differentiated."""
        return self._read("params")

    @property
    def policy_params(self) -> dict[str, Tree]:
        """The policy's weights, under `"actor"` and `"critic"`: the first, in `init_state`."""
        return self._read("policy_params")

    @property
    def state(self) -> Tree:
        """Its own state. A hook changes it by returning `iteration.replace(state=...)`."""
        return self._read("state")

    def heads(self) -> Mapping[str, Any]:
        """Returns extra outputs for the network, as `{name: networks.Head(...)}`."""
        return {}

    def init_params(self, key: Array, batch: Batch) -> Tree:
        """Returns weights that descend with the policy's. `batch` is a rollout of zeros."""
        return None

    def init_state(self, key: Array, batch: Batch) -> Tree:
        """Returns arrays to carry between iterations. `batch` is a rollout of zeros."""
        return None

    def terms(self) -> Mapping[str, Term | None]:
        """Returns terms to add, or to replace by name. None removes one."""
        return {}

    def after_rollout(self, iteration: "Iteration") -> "Iteration":
        """Sees the env's own rewards, before they are scaled and advantages are made of them."""
        return iteration

    def before_update(self, iteration: "Iteration") -> "Iteration":
        """Sees the batch with its advantages and value targets."""
        return iteration

    def after_update(self, iteration: "Iteration") -> "Iteration":
        """Sees the weights after the last gradient step."""
        return iteration

    def _read(self, part: str) -> Any:
        if part not in vars(self).get("_bound", ()):
            raise AttributeError(f"{type(self).__name__} has no {part} yet, only in its hooks.")
        return self._bound[part]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Iteration:
    """What a method's hook gets, and returns with its changes."""

    batch: Any
    """The rollout, `[rows, time, ...]`: a `Trajectory` in `after_rollout`, and then a `Batch`."""
    state: Tree
    """The method's own."""
    key: Array
    """A new one for each hook, method and iteration."""
    metrics: Metrics
    """What `log` has been given."""
    learner: Any
    """For jaxppo's own use. It may change."""
    learner_state: Any
    """For jaxppo's own use. It may change."""
    frozen: Tree
    """For jaxppo's own use. It may change."""

    @property
    def number(self) -> Array:
        """How many iterations came before this one."""
        return self.learner_state.iteration

    @property
    def params(self) -> dict[str, Tree]:
        """All weights: under `"actor"`, `"critic"` and each method's name."""
        return self.learner_state.params

    @property
    def coefficients(self) -> Mapping[str, Array]:
        """Each coefficient's value at the iteration's first gradient step."""
        return self.learner.variables(self.learner_state).coefficients

    def replace(
        self,
        *,
        batch: Any = ...,
        state: Tree = ...,
        params: Tree = ...,
        coefficients: Mapping[str, Any] | None = None,
    ) -> Self:
        """Returns a copy with some of these changed. Name only the coefficients that change."""
        learner_state = self.learner_state
        if params is not ...:
            learner_state = learner_state.replace(params=params)
        for name in (coefficients or {}).keys() - learner_state.coefficients.keys():
            raise named_coefficients.unknown(name, learner_state.coefficients)
        held = named_coefficients.changed(learner_state.coefficients, coefficients or {})
        for name in coefficients or ():  # One that is handed back unchanged keeps its schedule.
            same = held[name] == self.coefficients[name]
            held[name] = jnp.where(same, learner_state.coefficients[name], held[name])
        return dataclasses.replace(
            self,
            batch=self.batch if batch is ... else batch,
            state=self.state if state is ... else state,
            learner_state=learner_state.replace(coefficients=held),
        )

    def log(self, **metrics: Any) -> Self:
        """Returns a copy that logs each number, unless it is NaN, as `<method>/<name>`."""
        for name, value in metrics.items():
            if jnp.size(value) != 1:
                raise ValueError(
                    f"log got {name} of the shape {jnp.shape(value)}; give one number."
                )
        numbers = {name: jnp.float32(value).reshape(()) for name, value in metrics.items()}
        return dataclasses.replace(self, metrics=self.metrics | numbers)

    def evaluate(self, batch: Any) -> Evaluation:
        """Runs the policy, with the current weights, on any rows."""
        variables = self.learner.variables(self.learner_state, self.frozen)
        return self.learner.policy.evaluate(variables, batch)

    def descend(self, batch: Batch, terms: Mapping[str, Term], **settings: Any) -> Self:
        """Takes more gradient steps on other terms, and logs those as `loss/<term>`.

        It shares PPO's optimiser and rate, but not its KL early stopping. `settings` changes fields
        of the learner for these steps, such as `epochs` and `minibatches`.
        """
        key, shuffle_key = jax.random.split(self.key)
        state, metrics = self.learner.descend(
            self.learner_state, batch, shuffle_key, self.frozen, terms, **settings
        )
        logged = {name: metrics[name] for name in metrics if name.startswith("loss/")}
        logged |= {name: metrics[f"update/{name}"] for name in ("gradient_steps", "skipped")}
        return dataclasses.replace(self, key=key, learner_state=state).log(**logged)

    def when(self, condition: Array, change: Callable[[Self], Self]) -> Self:
        """Returns `change(self)` where a traced condition holds, as `if` cannot."""

        @jax.jit  # Traced once, for its metrics' names and for the branch.
        def changed(parts: Tree) -> Tree:
            after = change(dataclasses.replace(self, **parts))
            if not isinstance(after, Iteration):
                raise TypeError("The function given to `when` must return the iteration.")
            kept = {name: like(name, getattr(after, name), parts[name]) for name in parts}
            return kept, after.metrics

        parts = {name: getattr(self, name) for name in ("batch", "state", "key", "learner_state")}
        absent = dict.fromkeys(changed.eval_shape(parts)[1], jnp.float32(jnp.nan))
        before = parts, absent | self.metrics
        parts, metrics = control_flow.branch(
            jnp.asarray(condition), lambda x: changed(x[0]), before, straight=False
        )
        return dataclasses.replace(self, **parts, metrics=metrics)


def _noting_reads(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def noting(self: Method, *arguments: Any) -> None:
        outermost = not isinstance(vars(self).get(READS), list)
        if outermost:
            vars(self)[READS] = []
        post_init(self, *arguments)
        if outermost:
            vars(self)[READS] = frozenset(vars(self)[READS])

    vars(noting)["notes_reads"] = True
    return noting


def like(what: str, new: Tree, old: Tree) -> Tree:
    """Gives `new` the types of `old`, as a loop's carry needs, or says how they differ."""
    forms = [jax.tree.structure(x) for x in (new, old)]
    if forms[0] != forms[1]:  # type: ignore[operator]
        raise ValueError(f"{what} has the form {forms[0]}, but must keep its first, {forms[1]}.")

    def convert(path: Any, x: Any, first: Array) -> Array:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        is_float = [jnp.issubdtype(y.dtype, jnp.floating) for y in (x, first)]
        if x.shape != first.shape or is_float[0] > is_float[1]:
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"{what} has {x.dtype}{list(x.shape)}{where}, but must keep its first shape and "
                f"type, {first.dtype}{list(first.shape)}. Start a float as 0.0, not 0."
            )
        return x if x.dtype == first.dtype and not x.weak_type else x.astype(first.dtype)

    return jax.tree.map_with_path(convert, new, old)
