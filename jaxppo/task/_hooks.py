"""What a task brings besides its iterations, so that the runner needs to know no task."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxppo._store import declarations
from jaxppo._utils.messages import counted
from jaxppo.masked import Moments
from jaxppo.types import Array, Collector, Metrics, Trajectory, Tree, Variables

AgentType = TypeVar("AgentType")

Check = Callable[[int, Metrics], None]
"""Reads an iteration's number and metrics. It may warn, raise, or take out metrics meant for it."""
Columns = dict[str, np.ndarray]
"""Arrays whose first axis is a sweep's members, such as one iteration's metrics."""
Warn = Callable[[str, str], None]
"""Takes a kind of warning and its message, and gives each kind once."""


@dataclasses.dataclass(frozen=True)
class Screened:
    """A check with a quick test for a sweep's members. One without it reads each of their rows."""

    check: Check
    screen: Callable[[int, Columns], Any]
    """Is true at least where `check` would object, and takes out the same metrics."""

    def __call__(self, iteration: int, metrics: Metrics) -> None:
        self.check(iteration, metrics)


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
    """How many resets a compiled rollout makes ahead, fixed before the data show the need."""

    size: int
    metric: str
    """The collector reports the need under this name. It is not logged."""
    larger: Callable[[int, int], "ResetPoolSize | None"]
    """Meets a need, for one of so many runs on a device. None: the collector must do without."""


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
    """Advice for when the trained weights are the largest share."""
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
    contents: Callable[[Any], tuple[Mapping[str, Any], Weights]] | None = None
    """Gives the record and the weights of an `init_from` that is an agent, and no folder."""


class Reporting(NamedTuple):
    """What a run prints, and what it warns of."""

    overview: Mapping[str, str]
    """The first lines, by label."""
    plan: Callable[[Any], str]
    """Takes the task, and says how much work it comes to."""
    progress: Mapping[str, str]
    """The metrics on the progress line, by label."""
    checks: Callable[[Any, Any, Warn], Sequence[Check]]
    """Takes the task and a run's config, and gives that run's health checks."""


class Storage(NamedTuple):
    """What `run.json` holds of a task, and how a task takes up a stored run."""

    record: Callable[[], Mapping[str, Any]]
    """Gives the JSON from which `load` rebuilds the agent. A dry run does not ask for it."""
    transfer: Transfer
    pinned: tuple[str, ...] = ()
    """Entries of `record` that this task has chosen anew, where a resumed run must keep its own."""
    declared: Mapping[str, declarations.Entry] = {}
    """What tells this task from another, and shows only once it is open."""
    migrate_state: Callable[[Any, Any], Any] = lambda task, state: state
    """Brings a restored state up to date, if an older release may have stored it."""


class Evaluator(NamedTuple):
    """How a run is scored, which chooses its best checkpoint."""

    evaluate: Callable[[Weights, Tree], Metrics] | None
    """Takes the frozen weights too, and returns metrics that include `metric`. None: never."""
    metric: str = "eval/return"
    lower_is_better: bool = False
    shown: tuple[str, ...] = ("eval/return", "eval/length")
    """What is printed of the last evaluation."""


class Compilation(NamedTuple):
    """What the program that learns is compiled with."""

    options: Callable[[Any, Tree, int], Mapping[str, Any]]
    """Gives XLA's options, for the task, its weights and the number of runs under one `vmap`."""
    reset_pool: ResetPoolSize | None = None


class Pretraining(NamedTuple):
    """A task that trains the weights first, as a run of its own inside the main run's folder."""

    name: str
    task: Callable[[Array], Any]
    """Makes it, for a run's key."""
    summary: Callable[[Any, Mapping[str, Any]], tuple[Metrics, Mapping[str, str]]]
    """Takes that task and its history. Gives metrics for the main run's log, and lines to print."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskHooks(Generic[AgentType]):
    """The first five are each read by one part of the runner, and the rest by `Task` itself."""

    reporting: Reporting
    storage: Storage
    evaluator: Evaluator
    compilation: Compilation
    footprint: Footprint

    make_agent: Callable[[Weights], AgentType]
    read_variables: Callable[[Any, Array], Variables] | None = None
    """Takes the policy and a key, for first weights that come from outside. None: `policy.init`."""
    pretraining: Pretraining | None = None
    envs: Envs | None = None
    restart: Callable[[], None] = lambda: None
    """Is called before each run, to forget any earlier one on the same open task."""
    collect_ahead: Callable[[Callable[[], Future[Any]]], Future[Any]] | None = None
    """Starts the update with the function that it gets, plays the next rollout, and returns that
    update. The collector keeps the rollout for its next call.

    Its state then holds the variables of its last call, so its `init` gets them all.
    """
    any_seed: bool = True
    """Whether the task serves other seeds than its config's."""
    with_optimizer: Callable[[Any], Any] = lambda optimizer: optimizer
    """Fits a user's optimiser to the way in which the weights are held."""
    with_policy: Callable[[Any], tuple[Collector, "TaskHooks[AgentType]"]] | None = None
    """Gives the collector and the hooks for another policy."""
    replaced: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The parts that `Task.replace` has swapped in, by field."""
    built: tuple[Any, ...] = ()
    """The config's own parts, which those may wrap."""


def plan_of(task: Any, epochs: int | None, minibatches: int) -> str:
    """Counts a task's work, for a learner that takes so many of each in an iteration."""
    work = {"step": task.steps_per_iteration, "iteration": 1}
    if epochs:
        work |= {"epoch": epochs, "gradient step": epochs * minibatches}
    return ", ".join(counted(task.iterations * each, unit) for unit, each in work.items())
