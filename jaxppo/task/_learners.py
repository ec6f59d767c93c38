"""What a task asks of any learner, be it PPO's, a supervised one or a user's."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import optax

from jaxppo._update.named_coefficients import Declared
from jaxppo.learner import LearnerState
from jaxppo.losses import Term
from jaxppo.method import Method, coefficients_of
from jaxppo.types import Array, Metrics, Policy, Trajectory, Tree, Variables

_NONE: Mapping[str, Any] = types.MappingProxyType({})


class LearnerProtocol(Protocol):
    """Updates a policy from one rollout. `learner.Learner` is PPO's.

    It may also have that one's `coefficients`, `terms`, `methods`, `axis_name` or `anneal_over`,
    which then mean the same. With `methods`, `init` also gets `example` and `key`.
    """

    @property
    def policy(self) -> Policy: ...

    @property
    def optimizer(self) -> optax.GradientTransformation: ...

    def init(self, variables: Variables, rows: int) -> LearnerState:
        """Returns the state before the first update, as `LearnerState.first` does."""

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        """Returns what the collector reads."""

    def update(
        self, state: LearnerState, trajectory: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        """Returns the state with `iteration` one higher, and any metrics."""


class Optionals(NamedTuple):
    """A learner's optional attributes, with what their absence means."""

    coefficients: Declared = _NONE
    terms: Mapping[str, Term] = _NONE
    methods: Mapping[str, Method] = _NONE
    axis_name: str | None = None
    anneal_over: int | None = None

    @property
    def all_coefficients(self) -> Declared:
        return {**self.coefficients, **coefficients_of(self.methods)}


def optionals(learner: LearnerProtocol) -> Optionals:
    return Optionals(**{x: getattr(learner, x) for x in Optionals._fields if hasattr(learner, x)})


def has_field(learner: LearnerProtocol, name: str) -> bool:
    """Whether a copy can have another value. A wrapper only passes its inner learner's on."""
    own: Any = learner
    return dataclasses.is_dataclass(own) and name in (x.name for x in dataclasses.fields(own))
