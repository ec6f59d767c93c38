"""What one update hands to the next, and what one gradient step knows of the run."""

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import jax.numpy as jnp
import optax

from jaxppo import masked
from jaxppo._update import named_coefficients
from jaxppo._update.objective import Size
from jaxppo.losses import Term
from jaxppo.types import Array, Evaluation, Replaceable, Scalar, Tree, Variables, pytree

_Learner = TypeVar("_Learner")
_in_a_step = contextvars.ContextVar[Any]("in_a_step", default=None)


@pytree
class LearnerState(Replaceable):
    """What one update hands to the next."""

    params: dict[str, Tree]
    stats: Tree
    optimizer: optax.OptState
    return_moments: masked.Moments
    """Of the discounted returns. Rewards, and so values, are in units of their magnitude."""
    running_return: Array
    """Each row's discounted return so far, `[rows]`."""
    throttle: Array
    """The scale of the policy's learning rate: 1, until KL early stopping lowers it."""
    iteration: Array
    coefficients: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Each named coefficient's value, or NaN while it follows its schedule."""
    methods: dict[str, Tree] = dataclasses.field(default_factory=dict)
    """Each method's own state."""

    @classmethod
    def first(
        cls, variables: Variables, optimizer: optax.GradientTransformation, rows: int
    ) -> Self:
        """Returns the state before any learning, for rollouts of `rows` rows."""
        return cls(
            params=variables.params,
            stats=variables.stats,
            optimizer=optimizer.init(variables.params),
            return_moments=masked.Moments.empty(),
            running_return=jnp.zeros(rows, jnp.float32),
            throttle=jnp.ones((), jnp.float32),
            iteration=jnp.zeros((), jnp.int32),
        )

    def variables(self, frozen: Tree = None) -> Variables:
        """Returns what the policy reads."""
        return Variables(self.params, self.stats, frozen)


@dataclasses.dataclass(frozen=True, eq=False)
class StepContext(Replaceable):
    """Where in a run a gradient step stands, for its schedules, coefficients and methods."""

    iteration: Any
    step: Any
    """The planned gradient step's number."""
    declared: named_coefficients.Declared
    """Each named coefficient's first value, or its schedule."""
    held: Mapping[str, Array]
    """As in `LearnerState.coefficients`."""
    methods: Mapping[str, Tree]
    """Each method's own state."""
    terms: Mapping[str, Term] | None = None
    """Take the place of the learner's, as in an extra phase."""
    only_step: bool = False
    """Whether this is the iteration's one gradient step."""
    size: Size | None = None
    """Of the whole minibatch, while a micro-batch is scored."""
    evaluation: Evaluation | None = None
    """Of a micro-batch that the policy has made and evaluated itself."""

    @property
    def coefficients(self) -> dict[str, Any]:
        """Each named coefficient's value."""
        return named_coefficients.at_step(self.declared, self.held, jnp.asarray(self.step))

    def value_of(self, coefficient: Any) -> Scalar:
        """Returns the value of a number, a schedule or a named coefficient."""
        return named_coefficients.value_of(coefficient, self.declared, self.held, self.step)


@contextlib.contextmanager
def requiring_context(learner: Any) -> Iterator[None]:
    """Makes it an error for a subclass's `loss` to lose the context, and score as at step 0."""
    token = _in_a_step.set(learner)
    try:
        yield
    finally:
        _in_a_step.reset(token)


def context_in(variables: Variables, learner: Any) -> StepContext | None:
    """Returns None only outside the learner's gradient steps."""
    if variables.context is None and _in_a_step.get() is learner:
        raise ValueError(
            f"{type(learner).__name__}.loss passed on new Variables, which lack the gradient "
            "step's coefficients and terms. Change those that it gets, with variables.replace."
        )
    return variables.context


def copy_with(learner: _Learner, **fields: Any) -> _Learner:
    """As `dataclasses.replace`, but it keeps what a subclass's own `__init__` has set."""
    copied = copy.copy(learner)
    for name, value in fields.items():
        if not hasattr(learner, name):
            raise TypeError(f"A {type(learner).__name__} has no field {name!r}.")
        object.__setattr__(copied, name, value)
    return copied
