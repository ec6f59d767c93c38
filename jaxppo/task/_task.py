"""A task: the parts that a config puts together, and the pure functions that they make."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxppo._devices import layout, programs, sharding
from jaxppo._update import named_coefficients
from jaxppo._utils.messages import TrainingWarning, suggest
from jaxppo.learner import Learner, LearnerState
from jaxppo.task._hooks import AgentType, TaskHooks, Weights
from jaxppo.task._learners import has_field, optionals
from jaxppo.types import (
    Array,
    Collector,
    Metrics,
    Policy,
    Replaceable,
    Trajectory,
    Tree,
    Variables,
    pytree,
)

if TYPE_CHECKING:
    from jaxppo._config.run_settings import RunSettings

_PARTS = ("policy", "collector", "learner")
_RUN_FIELDS = (
    "seed",
    "run_dir",
    "accept_changes",
    "callbacks",
    "checkpoint_every",
    "quiet",
    "wandb_project",
)
_METHODS_STREAM = 2**32 - 1  # `split` gives the same keys as `fold_in` with small numbers.


@pytree
class TrainState(Replaceable):
    """All the arrays of a run."""

    learner: LearnerState
    collector: Tree
    key: Array
    frozen: Tree = None
    """Weights or data that never change, and that no checkpoint holds."""

    @property
    def params(self) -> dict[str, Tree]:
        """The trained weights: under `"actor"`, `"critic"` and each method's name."""
        return self.learner.params

    @property
    def methods(self) -> dict[str, Tree]:
        """Each method's own state."""
        return self.learner.methods

    @property
    def coefficients(self) -> dict[str, Array]:
        """Each coefficient's value, or NaN while it follows its schedule."""
        return self.learner.coefficients

    def with_coefficients(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Returns a copy with some coefficients set. `"env.NAME"` sets a JAX env's attribute."""
        held = named_coefficients.changed(self.coefficients, {**(changes or {}), **more})
        return self.replace(learner=self.learner.replace(coefficients=held))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Task(Generic[AgentType]):
    """What `config.build()` gives, and `train` runs."""

    config: "RunSettings"
    learner: Learner
    """PPO's, or anything else that follows `LearnerProtocol`."""
    collector: Collector
    mesh: Mesh
    """The devices over which `train` spreads the rows."""
    rows: int
    """In a rollout: one for each env, agent or completion."""
    iterations: int
    """How many the budget comes to."""
    steps_per_iteration: int
    """For a language model, the most that there can be."""
    hooks: TaskHooks[AgentType]
    """For the runner. What it holds is not public."""

    @property
    def policy(self) -> Policy:
        """The learner's."""
        return self.learner.policy

    def init(self, key: Array, variables: Variables | None = None) -> TrainState:
        """Returns the state before the first iteration: `train`'s, for `jax.random.key(seed)`.

        It starts from `variables`, such as an agent's, or else from new weights, after any
        imitation. With a JAX env and no imitation it is pure. Envs that Python steps start anew,
        and serve one state at a time.
        """
        key = _typed(key)
        if axis := optionals(self.learner).axis_name:  # All devices need the same weights.
            first = jax.lax.all_gather(jax.random.key_data(key), axis)[0]
            key = jax.random.wrap_key_data(first, impl=jax.random.key_impl(key))
        if not layout.current().mesh:  # The runner has done so itself.
            self.hooks.restart()
        if variables is None:
            variables = self._trained_first(key)
        if variables.frozen is None and self.hooks.read_variables:
            variables = variables.replace(frozen=self.new_variables(key).frozen)
        with self._on_its_devices():
            return jax.jit(self._start)(key, variables).replace(frozen=variables.frozen)

    def iterate(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collects a rollout and learns from it. With a JAX env it is pure.

        It has none of the checks, warnings and files that `train` adds.
        """
        if not self.collector.traceable:
            return self._iterate(state)
        after, metrics = self._compiled_iterate(state)
        return after.replace(frozen=state.frozen), metrics

    def collect(self, state: TrainState) -> tuple[TrainState, Trajectory, Metrics]:
        """Plays one rollout. Returns the state with its envs moved on, the rollout, and metrics."""
        if not self.collector.traceable and isinstance(state.key, jax.core.Tracer):
            raise TypeError(
                "Python collects this task's rollouts, so it cannot run under jit, vmap or scan. "
                "Call task.iterate in a plain loop, or use a JAX env."
            )
        key, coefficients = self._collectors_inputs(state.key, _without_weights(state.learner))
        variables = state.learner.variables(state.frozen).replace(coefficients=coefficients)
        collector, trajectory, metrics = self.collector.collect(variables, state.collector, key)
        return state.replace(collector=collector), trajectory, metrics

    def learn(self, state: TrainState, trajectory: Trajectory) -> tuple[TrainState, Metrics]:
        """Does one iteration's learning on a rollout. It is always pure."""
        key = _keys(state.key, state.learner.iteration)[1]
        learner, metrics = self.learner.update(state.learner, trajectory, key, state.frozen)
        return state.replace(learner=learner), metrics

    def agent(self, state: TrainState) -> AgentType:
        """Returns a snapshot of one state's policy."""
        if state.learner.iteration.ndim:
            raise ValueError(
                f"This state holds {len(state.learner.iteration)} runs. Take one out first, as "
                "jax.tree.map(lambda x: x[0], state) does."
            )
        return self.hooks.make_agent(weights_of(state))

    def new_variables(self, key: Array) -> Variables:
        """Returns the untrained weights of `init(key)`."""
        key = jax.random.split(_typed(key), 3)[0]
        if self.hooks.read_variables:
            return self.hooks.read_variables(self.policy, key)
        return jax.jit(self.policy.init)(key)

    def replace(self, **changes: Any) -> Self:
        """Returns a task with another `policy`, `collector` or `learner`.

        The fields of its config that only the runner reads, such as `run_dir`, may change too.
        """
        for name in changes.keys() - {*_PARTS, *_RUN_FIELDS}:
            raise TypeError(
                f"A task cannot replace {name!r}. {suggest(name, (*_PARTS, *_RUN_FIELDS))} For the "
                "learner's fields use task.learner.replace; for others, build another config."
            )
        if changes.get("seed", self.config.seed) != self.config.seed and not self.hooks.any_seed:
            raise ValueError(
                f"seed is {changes['seed']}, but this task's data were drawn for "
                f"{self.config.seed}. Build a config with the new seed."
            )
        fields = {name: changes[name] for name in _RUN_FIELDS if name in changes}
        learner = changes.get("learner", self.learner)
        policy: Any = changes.get("policy", getattr(learner, "policy", None))
        _check_parts(
            learner=learner, policy=policy, collector=changes.get("collector", self.collector)
        )
        collector, hooks = self.collector, self.hooks
        if policy is not self.policy:
            collector, hooks = self._with_policy(policy, "collector" in changes)
            if learner.policy is not policy:
                if not has_field(learner, "policy"):
                    raise ValueError(
                        "Your learner would go on training the old policy. Replace the policy "
                        "first, and then make the learner for that task's policy."
                    )
                learner = dataclasses.replace(learner, policy=policy)
            changes["policy"] = policy
        if learner.optimizer is not self.learner.optimizer and has_field(learner, "optimizer"):
            fitted = hooks.with_optimizer(learner.optimizer)
            if fitted is not learner.optimizer:
                learner = dataclasses.replace(learner, optimizer=fitted)
        replaced = {name: changes[name] for name in _PARTS if name in changes}
        built = [getattr(self, name) for name in _PARTS if name not in self.hooks.replaced]
        hooks = dataclasses.replace(hooks, built=(*self.hooks.built, *built))
        return dataclasses.replace(
            self,
            config=self.config.replace(**fields) if fields else self.config,
            learner=learner,
            collector=changes.get("collector", collector),
            hooks=dataclasses.replace(hooks, replaced={**self.hooks.replaced, **replaced}),
        )

    def _with_policy(self, policy: Policy, with_collector: bool) -> tuple[Collector, TaskHooks]:
        if not self.hooks.with_policy:
            raise ValueError("policy can be replaced only in a task on an env. Change the config.")
        if "collector" in self.hooks.replaced and not with_collector:
            raise ValueError(
                "Your collector would go on acting with the old policy. Replace the policy first, "
                "and then wrap that task's collector."
            )
        return self.hooks.with_policy(policy)

    def _trained_first(self, key: Array) -> Variables:
        if self.config.init_from:
            warnings.warn(
                "Only train reads init_from. To start task.init from that run, pass "
                "jaxppo.load(run_dir).variables as its second argument.",
                TrainingWarning,
                stacklevel=3,
            )
        if not self.hooks.pretraining:
            return self.new_variables(key)
        if isinstance(key, jax.core.Tracer):
            raise TypeError(
                f"This task starts with {self.hooks.pretraining.name}, which cannot be traced. "
                "Call task.init once outside, and pass task.agent(state).variables as the second "
                "argument here."
            )
        stage = self.hooks.pretraining.task(key)
        state = stage.init(key, stage.new_variables(key))
        for _ in range(stage.iterations):
            state, _ = stage.iterate(state)
        return sharding.to_host(state.learner.variables())

    def _start(self, key: Array, variables: Variables) -> TrainState:
        _, collector_key, iterations_key = jax.random.split(key, 3)
        if axis := optionals(self.learner).axis_name:
            own = functools.partial(jax.random.fold_in, data=jax.lax.axis_index(axis))
            collector_key, iterations_key = own(collector_key), own(iterations_key)
        for_methods: dict[str, Any] = {}
        if optionals(self.learner).methods:
            for_methods["example"] = self.hooks.footprint.shapes(self).trajectory
            for_methods["key"] = jax.random.fold_in(key, _METHODS_STREAM)
        learner = self.learner.init(variables, self.rows, **for_methods)
        if mesh := layout.current().mesh:
            learner = _spread(learner, mesh, self.rows)
        variables = variables.replace(coefficients={})
        if self.hooks.collect_ahead:
            variables = self.learner.variables(learner, variables.frozen)
        return TrainState(learner, self.collector.init(variables, collector_key), iterations_key)

    def _iterate(self, state: TrainState) -> tuple[TrainState, Metrics]:
        state, trajectory, metrics = self.collect(state)
        after, learned = self._compiled_learn(state, trajectory)
        shown = {name: x for name, x in metrics.items() if not name.startswith("suspect/")}
        return after.replace(frozen=state.frozen), shown | learned

    def _on_its_devices(self) -> contextlib.AbstractContextManager[None]:
        """Python's collectors put their rows on the mesh, so the state must be there too."""
        if self.collector.traceable or layout.current().mesh:
            return contextlib.nullcontext()
        return layout.tracing(self.mesh)

    @functools.cached_property
    def _compiled_iterate(self) -> Any:
        return jax.jit(lambda state: _without_frozen(*self._iterate(state)))

    @functools.cached_property
    def _compiled_learn(self) -> Any:
        return jax.jit(lambda state, trajectory: _without_frozen(*self.learn(state, trajectory)))

    @functools.cached_property
    def _collectors_inputs(self) -> Any:
        inputs = functools.partial(_collectors_inputs, self.learner)
        return inputs if self.collector.traceable else programs.Shared(inputs)


def weights_of(state: TrainState) -> Weights:
    return Weights(state.params, state.learner.stats, state.learner.return_moments)


def _typed(key: Array) -> Array:
    """Also takes the raw keys that `jax.random.PRNGKey` makes."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if not (
        hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim
    ):
        raise TypeError(f"key is {key!r:.100}, but must be one key, such as jax.random.key(0).")
    return key


def _keys(key: Array, iteration: Array) -> tuple[Array, ...]:
    """Returns an iteration's keys for collecting and for learning."""
    numbers = 2 * iteration.astype(jnp.uint32) + jnp.arange(2, dtype=jnp.uint32)
    return tuple(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))


def _collectors_inputs(
    learner: Learner, key: Array, state: LearnerState
) -> tuple[Array, Mapping[str, Array]]:
    return _keys(key, state.iteration)[0], learner.variables(state).coefficients


def _spread(state: LearnerState, mesh: Mesh, rows: int) -> LearnerState:
    def place(x: Array) -> Array:
        by_row = x.ndim and len(x) and len(x) % rows == 0
        return (sharding.split_rows if by_row else sharding.split_parameters)(x, mesh)

    return state.replace(
        params=sharding.split_parameters(state.params, mesh),
        optimizer=sharding.split_parameters(state.optimizer, mesh),
        running_return=place(state.running_return),
        methods=jax.tree.map(place, state.methods),
    )


def _without_weights(state: LearnerState) -> LearnerState:
    return state.replace(params={}, stats=None, optimizer=None, methods={})


def _without_frozen(state: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
    """A program would copy what it returns."""
    return state.replace(frozen=None), metrics


def _check_parts(**parts: Any) -> None:
    needs = {
        "learner": ("policy", "optimizer", "init", "variables", "update"),
        "policy": ("independent_steps", "init", "evaluate", "update_stats"),
        "collector": ("traceable", "init", "collect"),
    }
    for name, part in parts.items():
        if missing := [x for x in needs[name] if not hasattr(part, x)]:
            raise TypeError(f"{name} is a {type(part).__name__}, which lacks {', '.join(missing)}.")
