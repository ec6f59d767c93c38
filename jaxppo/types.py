"""The data that collectors, policies and the learner pass to each other."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeAlias, TypeVar, dataclass_transform

import jax

__all__ = [
    "AdvantageFunction",
    "Array",
    "Batch",
    "Coefficient",
    "Collector",
    "Evaluation",
    "Metrics",
    "Policy",
    "Scalar",
    "Schedule",
    "Scope",
    "Trajectory",
    "Tree",
    "Variables",
]

Array: TypeAlias = jax.Array
"""A JAX array."""
Scalar: TypeAlias = float | jax.Array
"""A number. It may be traced, so that one program serves many values."""
Schedule: TypeAlias = Callable[[Array], Scalar]
"""A function of the planned gradient step's number, as optax's schedules are."""
Coefficient: TypeAlias = Scalar | Schedule | str
"""A number, a schedule, or the name of one that the learner keeps in its state."""
Tree: TypeAlias = Any
"""Any pytree of arrays."""
Metrics: TypeAlias = dict[str, Any]
"""Scalars by name. NaN means that there was nothing to measure."""

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[_Class]) -> type[_Class]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


class Replaceable:
    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@pytree
class Trajectory(Replaceable):
    """Rows of decisions. Every array is `[rows, time, ...]`, except those in `context`."""

    observation: Tree
    """As the env gave it; the policy normalises it."""
    action: Tree
    """As the policy sampled it, before any clipping or scaling for the env."""
    log_prob: Array
    value: Array
    reward: Array
    next_value: Array
    """The value of the true next observation, which after an episode's end is not the reset's."""
    terminated: Array
    truncated: Array
    mask: Array
    """False where a slot holds no decision: padding, or a step spent on a reset."""
    context: Tree = None
    """What a row starts from, `[rows, ...]`: a recurrent policy's memory, or a prompt."""
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    """More arrays by name, such as the acting `"distribution"`, extra heads or a method's own."""
    info: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The numbers in the env's `info` after each step."""
    next_observation: Tree = None
    """The true one, which after an episode's end is not the reset's."""

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        for name in changes.keys() & {"advantage", "value_target"} - vars(self).keys():
            raise TypeError(
                f"A Trajectory has no {name}. A Batch does, which a method's hooks get only from "
                "before_update on."
            )
        return super().replace(**changes)


@pytree
class Batch(Trajectory):
    """A trajectory with its learning targets; what a loss term reads."""

    advantage: Array = dataclasses.field(kw_only=True)
    value_target: Array = dataclasses.field(kw_only=True)


@pytree
class Evaluation(Replaceable):
    """What the current policy makes of a batch. Every array is `[rows, time, ...]`."""

    log_prob: Array
    entropy: Array
    value: Array
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    """With an env, the action `"distribution"` and the extra heads' outputs."""
    scope: "Scope | None" = dataclasses.field(default=None, repr=False, metadata={"static": True})
    """The learner adds it before any term sees the evaluation."""

    @property
    def params(self) -> dict[str, Tree]:
        """The weights that are being differentiated."""
        return self._known_scope().variables.params

    @property
    def step(self) -> Array:
        """The planned gradient step's number, from 0."""
        return self._known_scope().step

    @property
    def coefficients(self) -> Mapping[str, Array]:
        """Each named coefficient's value at this step."""
        return self._known_scope().variables.coefficients

    def on(self, batch: Trajectory) -> "Evaluation":
        """Runs the same policy, with the same weights, on other observations or actions."""
        scope = self._known_scope()
        return scope.policy.evaluate(scope.variables, batch).replace(scope=scope)

    def value_of(self, coefficient: Coefficient) -> Scalar:
        """Returns a coefficient's value at this step."""
        if isinstance(coefficient, str):
            return self.coefficients[coefficient]
        return coefficient(self.step) if callable(coefficient) else coefficient

    def _known_scope(self) -> "Scope":
        if self.scope is None:
            raise AttributeError("This evaluation is not a learner's: give it a scope=Scope(...).")
        return self.scope


@pytree
class Variables(Replaceable):
    """All the arrays that a policy reads."""

    params: dict[str, Tree]
    """Trained by gradient. Those that only the value depends on stand under `"critic"`."""
    stats: Tree = None
    """Updated between iterations, and saved: the observation normaliser."""
    frozen: Tree = None
    """Never changed, donated or saved: a reference model, a LoRA base."""
    coefficients: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The value that each named coefficient has now."""
    context: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})
    """The gradient step, as a learner hands it to `gradient` and `loss`. None: a run's first."""


class Policy(Protocol):
    """What the learner needs from a policy. Acting is between the policy and its collector."""

    @property
    def independent_steps(self) -> bool:
        """Whether a step can be scored without its row, so that single steps can be shuffled."""

    def init(self, key: Array) -> Variables:
        """Returns new `params` and `stats`."""

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        """Scores the batch's actions again."""

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        """Folds a rollout into `Variables.stats`, once the learning on it is over."""


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """What an evaluation was made with."""

    policy: Policy
    variables: Variables
    step: Array


class Collector(Protocol):
    """Makes one rollout for each iteration."""

    @property
    def traceable(self) -> bool:
        """Whether `collect` can run under `jit`. If not, it is called from Python."""

    def init(self, variables: Variables, key: Array) -> Tree:
        """Returns the arrays that `collect` carries between iterations. It must be traceable."""

    def collect(
        self, variables: Variables, state: Tree, key: Array
    ) -> tuple[Tree, Trajectory, Metrics]:
        """Returns the next state, the rollout and its metrics."""


AdvantageFunction: TypeAlias = Callable[[Trajectory], tuple[Array, Array]]
"""Maps a trajectory to its advantages and value targets, both `[rows, time]`."""
