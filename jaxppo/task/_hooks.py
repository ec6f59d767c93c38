"""What a task brings besides its iterations, so that the runner needs to know no task."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jaxppo._store import declarations
from jaxppo.masked import Moments
from jaxppo.types import Array, Collector, Metrics, Trajectory, Tree, Variables

AgentType = TypeVar("AgentType")

Check = Callable[[int, Metrics], None]
"""Reads an iteration's number and metrics. It may warn, raise, or take out metrics meant for it."""
Warn = Callable[[str, str], None]
"""Takes a kind of warning and its message, and gives each kind once."""


class Weights(NamedTuple):
    """The part of a run that an agent needs."""

    params: dict[str, Tree]
    stats: Tree
    return_moments: Moments


class Shapes(NamedTuple):
    """What a run will hold, as `jax.ShapeDtypeStruct`s."""

    variables: Variables
    trajectory: Trajectory
    """The largest that a rollout can be."""
    others: Mapping[str, int]
    """Bytes on each device, all the time, that only the collector knows of."""
    cache: int = 0
    """Bytes of keys and values on each device, while it generates."""


class ResetPoolSize(NamedTuple):
    """A size that a traceable collector has to fix before the data show what is needed."""

    size: int
    metric: str
    """The collector reports the need under this name. It is not logged."""
    larger: Callable[[int, int], "ResetPoolSize | None"]
    """Meets a need, for one of so many runs on a device. None: the collector must not guess."""


class Need(NamedTuple):
    """The bytes that one phase of an iteration takes on a device, beside the run's state."""

    held: int
    """Whatever a compiler does."""
    scratch: int
    """On top of that, at most, on a GPU."""
    advice: str
    """Names the fields that would lower it."""


class Footprint(NamedTuple):
    """How to estimate a run's memory, and how to lower it. The functions take the task."""

    shapes: Callable[[Any], Shapes]
    needs: Callable[[Any, Shapes], Mapping[str, Need]]
    """By phase."""
    traced: bool
    """Whether `needs` traces the policy, which takes time, and bounds its scratch only loosely."""
    rollout_fields: str
    """Those that set a rollout's size."""
    model: str
    """What a user calls the thing that has the weights."""
    fewer_trained: str | None = None
    """Advice for when the trained weights are the largest part."""
    smaller_frozen: str | None = None
    """Advice that shrinks the frozen weights."""
    exact: bool = False
    """Whether every rollout has its `shapes`, so that the update can compile during the first."""


class Envs(Protocol):
    """A task's envs, as a callback reaches them."""

    def get(self, name: str, coefficients: Mapping[str, Any]) -> list[Any]: ...

    def set(self, name: str, value: Any) -> Mapping[str, Any]:
        """Returns the coefficients that stand for the change. With none, the envs hold it."""

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]: ...


class Transfer(NamedTuple):
    """How a task takes on another run's weights, for `init_from`."""

    meaning: tuple[str, ...]
    """The config's fields with which the same weights are another policy, if they fit at all."""
    adopt: (
        Callable[[Any, Mapping[str, Any], Callable[..., Weights], Weights], tuple[Weights, Any]]
        | None
    ) = None
    """Takes the task, that run's record, a reader of its weights and their shapes here.

    Returns the weights, and None or a function that finishes the first state.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskHooks(Generic[AgentType]):
    overview: Mapping[str, str]
    """The first lines that the run prints. One named `plan` takes the place of the runner's."""
    exact_steps: bool = True
    """If False, `steps_per_iteration` is a bound, and the collector reports `rollout/steps`."""
    rewarded: bool = True
    """Whether progress shows as a return, and not as a loss."""
    shown: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """More metrics for the progress line, by label."""
    stored: Callable[[], Mapping[str, Any]]
    """Gives the JSON from which `load` rebuilds the agent. A dry run does not ask for it."""
    pinned: tuple[str, ...] = ()
    """Entries of `stored` that this task has chosen anew, where a resumed run must keep its own."""
    declared: Mapping[str, declarations.Entry] = dataclasses.field(default_factory=dict)
    """What tells this task from another, and shows only once it is open."""
    replaced: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The parts that `Task.replace` has swapped in, by field."""
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """XLA's, for the program that learns, besides the usual ones."""
    footprint: Footprint
    transfer: Transfer
    checks: Callable[[Any, Any, Warn], Sequence[Check]]
    """Takes the task and a run's config, and gives that run's health checks."""
    read_variables: Callable[[Any, Array], Variables] | None = None
    """Takes the policy and a key, for first weights that come from outside. None: `policy.init`."""
    stage: Callable[..., Any] | None = None
    """Gives, for a run's key, the imitation task that trains the weights first."""
    mend: Callable[[Any, Any], Any] = lambda task, state: state
    """Brings a restored state up to date, if an older release may have stored it."""
    make_agent: Callable[[Weights], AgentType]
    evaluate: Callable[[Weights, Tree], Metrics] | None
    """Takes the frozen weights too, and returns metrics that include `evaluated_by`."""
    evaluated_by: str = "eval/return"
    """It chooses the best checkpoint: by the highest, or for `eval/loss` the lowest."""
    guess: ResetPoolSize | None = None
    envs: Envs | None = None
    restart: Callable[[], None] = lambda: None
    """Is called before each run, to forget any earlier one on the same open task."""
    any_seed: bool = True
    """Whether the task serves other seeds than its config's."""
    with_optimizer: Callable[[Any], Any] = lambda optimizer: optimizer
    """Fits a user's optimiser to the way in which the weights are held."""
    with_policy: Callable[[Any], tuple[Collector, "TaskHooks[AgentType]"]] | None = None
    """Gives the collector and the support for another policy."""
