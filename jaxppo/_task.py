"""What a config hands to the runner, and the state that the runner carries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxppo._details import Detail
from jaxppo.learner import Learner, LearnerState
from jaxppo.masked import Moments
from jaxppo.types import Array, Collector, Metrics, Trajectory, Tree, Variables

Pretrain = Callable[[Variables, Array, Callable[[str], None]], tuple[Variables, Metrics]]
"""Improves a new run's variables, given a key and a function that prints a line."""


class Weights(NamedTuple):
    """The part of a run that an agent needs."""

    params: dict[str, Tree]
    stats: Tree
    return_moments: Moments


class TrainState(NamedTuple):
    """Everything that changes in a run. Frozen weights stay outside, so they are never saved."""

    learner: LearnerState
    collector: Tree
    key: Array

    @property
    def weights(self) -> Weights:
        return Weights(self.learner.params, self.learner.stats, self.learner.return_moments)


class Shapes(NamedTuple):
    """What a run will hold, as `jax.ShapeDtypeStruct`s."""

    variables: Variables
    trajectory: Trajectory
    """The largest that a rollout can be."""
    others: Mapping[str, int]
    """Bytes on each device, all the time, that only the collector knows of."""
    cache: int = 0
    """Bytes of keys and values on each device, while it generates."""


class Guess(NamedTuple):
    """A size that a traceable collector has to fix before the data show what is needed."""

    size: int
    metric: str
    """The collector reports the need under this name. It is not logged."""
    larger: Callable[[int, int], tuple[Collector, "Guess | None"]]
    """Gives a collector that meets a need, with the same state and the same results."""


class Need(NamedTuple):
    """The bytes that one phase of an iteration takes on a device, beside the run's state."""

    held: int
    """Whatever a compiler does."""
    scratch: int
    """On top of that, at most, on a GPU."""
    advice: str
    """Names the fields that would lower it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    learner: Learner
    collector: Collector
    guess: Guess | None = None
    mesh: Mesh
    rows: int
    iterations: int
    steps_per_iteration: int
    exact_steps: bool = True
    """If False, `steps_per_iteration` is a bound, and the collector reports `rollout/steps`."""
    overview: Mapping[str, str]
    """The first lines that the run prints."""
    stored: Callable[[], Mapping[str, Any]]
    """Gives the JSON from which `load` rebuilds the agent. A dry run does not ask for it."""
    details: Mapping[str, Detail] = dataclasses.field(default_factory=dict)
    """What tells this task from another, and shows only once it is open."""
    initial_variables: Callable[[Array], Variables]
    shapes: Callable[[], Shapes]
    needs: Callable[[Shapes], Mapping[str, Need]] | None = None
    """By phase. None: tracing the policy and its gradient tells."""
    pretrain: Pretrain | None = None
    inspect: Callable[[Metrics], None] = lambda metrics: None
    """The task's own checks of an iteration. It takes out the metrics that are only for it."""
    make_agent: Callable[[Weights], Any]
    evaluate: Callable[[Weights, Tree], Metrics] | None
    """Takes the frozen weights too, and returns metrics that include `eval/return`."""

    def outgrown(self, rows: list[Metrics], runs: int = 1) -> "Task | None":
        """Takes the needs out of some iterations' metrics, and holds the guess to them.

        If it was too small, the iterations are void, and must run again with the returned task.
        `runs` of them share each device's memory.
        """
        if self.guess is None:
            return None
        needed = max((int(row.pop(self.guess.metric)) for row in rows), default=0)
        if needed <= self.guess.size:
            return None
        collector, guess = self.guess.larger(needed, runs)
        return dataclasses.replace(self, collector=collector, guess=guess)
