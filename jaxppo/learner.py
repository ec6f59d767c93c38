"""The one PPO update, for any policy whose decisions come as masked rows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxppo import losses, masked
from jaxppo._devices import control_flow, sharding
from jaxppo._learning import named_coefficients, objective, outliers
from jaxppo.advantages import gae_targets, running_returns
from jaxppo.descent import Descent, GradientStep, Move
from jaxppo.method import Method, declared_by, run_hook, start_methods, with_their_terms
from jaxppo.types import (
    AdvantageFunction,
    Array,
    Batch,
    Coefficient,
    Evaluation,
    Metrics,
    Policy,
    Replaceable,
    Scalar,
    Schedule,
    Scope,
    Trajectory,
    Tree,
    Variables,
    pytree,
)

__all__ = ["Learner", "LearnerState"]

# After the KL brake bites, the policy's steps are halved. They grow again only in calm iterations,
# whose KL is a small share of the limit; otherwise the run would settle just below the brake.
_CALM = 0.1
_BACK_OFF, _RECOVERY, _LEAST_THROTTLE = 0.5, 1.05, 1 / 64
# rsl_rl's rule for a rate that follows a KL target.
_KL_BAND, _RATE_CHANGE, _LEAST_RATE, _MOST_RATE = 2.0, 1.5, 1e-5, 1e-2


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
    """A factor on the policy's steps: 1, until the KL brake bites."""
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """Minimises a sum of terms over a rollout. The methods are pure; `Config` explains the fields.

    They are written on whole arrays: shard the rows, and `jit` spreads the work.
    """

    policy: Policy
    terms: Mapping[str, losses.Term]
    optimizer: optax.GradientTransformation
    advantage: AdvantageFunction | None = None
    """None: GAE, with `gamma` and `gae_lambda`."""
    methods: Mapping[str, Method] = dataclasses.field(default_factory=dict)
    coefficients: Mapping[str, Scalar | Schedule] = dataclasses.field(default_factory=dict)
    """Those that the state holds. Any `Coefficient` here or in a term may be one's name."""
    gamma: Coefficient = 0.99
    gae_lambda: Coefficient = 0.95
    learning_rate: Coefficient = 1.0
    """A factor on the optimiser's update, as `step_size` is."""
    critic_learning_rate: Coefficient | None = None
    step_size: Callable[[Array, str], Scalar] = lambda step, group: 1.0
    """A factor on the optimiser's update, by planned gradient step and top-level key of `params`.

    optax's own schedules count the steps taken, and so fall behind when the KL brake bites.
    """
    max_grad_norm: Coefficient | None = None
    epochs: int = 4
    minibatches: int = 4
    micro_batches: int = 1
    target_kl: Coefficient | None = None
    desired_kl: Coefficient | None = None
    """It steers the coefficient that `learning_rate` names."""
    normalize_advantages: bool = True
    reward_discount: Coefficient | None = None
    """The discount of the returns that rewards are normalised by; `None` leaves rewards alone."""
    clip: Coefficient = 0.2
    """Only for the metric `policy/clip_fraction`."""
    shards: int = 1
    """How many devices share the rows. Each shuffles its own, so no rows travel."""
    axis_name: str | None = None
    """A `pmap` axis whose devices have rollouts of their own, and take the same steps."""
    frozen_stats_iterations: int = 0
    """How many iterations pass before the policy's statistics start to move."""
    unit_rate: bool = False
    """Whether the optimiser's own rate is 1. The factors are then the learning rate, and logged."""

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed. A new optimiser brings its own rate."""
        if "optimizer" in changes and not changes.keys() & {"learning_rate", "unit_rate"}:
            rates = ("learning_rate", "critic_learning_rate", "desired_kl")
            others = {name: x for name, x in self.coefficients.items() if name not in rates}
            own = {"learning_rate": 1.0, "unit_rate": False, "coefficients": others}
            changes = dict.fromkeys(rates) | own | changes
        return dataclasses.replace(self, **changes)

    def init(
        self,
        variables: Variables,
        rows: int,
        *,
        example: Trajectory | None = None,
        key: Array | None = None,
    ) -> LearnerState:
        """Returns the state before the first update, for rollouts of `rows` rows.

        `variables.coefficients` overrides first values. Methods need an `example` of a rollout,
        for its shapes, and a `key`.
        """
        held = jax.tree.map(jnp.asarray, named_coefficients.initial(self._declared))
        held = named_coefficients.changed(held, variables.coefficients)
        params, states = dict[str, Tree](), dict[str, Tree]()
        if self.methods:
            if example is None or key is None:
                raise ValueError("A learner with methods needs init(..., example=, key=).")
            zeros = jax.tree.map(jnp.zeros_like, example)
            batch = _as_batch(zeros, zeros.reward, zeros.reward)
            values = named_coefficients.at_step(self._declared, held, jnp.zeros((), jnp.int32))
            params, states = start_methods(self.methods, values, batch, key)
        variables = variables.replace(params=params | variables.params)
        state = LearnerState.first(variables, self.optimizer, rows)
        return state.replace(coefficients=held, methods=states)

    def update(
        self, state: LearnerState, trajectory: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        """Does one iteration's learning."""
        hook = functools.partial(run_hook, learner=self, key=key, frozen=frozen)
        rollout = objective.without_padding(trajectory)
        state, rollout, metrics = hook("after_rollout", state=state, batch=rollout)
        if self.reward_discount is not None:
            state, rollout, metrics["clamp/reward"] = self._scale_rewards(state, rollout)
        batch = self.prepare(rollout, state)
        metrics["value/explained_variance"] = masked.explained_variance(
            batch.value, batch.value_target, batch.mask
        )
        state, batch, logged = hook("before_update", state=state, batch=batch)
        faults = jnp.sum(batch.mask & ~jnp.isfinite(batch.advantage + batch.value_target))
        metrics |= logged | {"nonfinite/advantage": jnp.where(faults > 0, faults, jnp.nan)}
        metrics |= self._coefficient_metrics(state) | {"update/throttle": state.throttle}

        state, descended = self.descend(state, batch, key, frozen)
        metrics |= descended
        if self.target_kl is not None:
            throttle = _next_throttle(metrics, self._value(self.target_kl, state))
            state = state.replace(throttle=throttle)
        state, _, logged = hook("after_update", state=state, batch=batch)
        if self.methods:
            logged["update/weight_norm"] = optax.tree.norm(state.params)

        # Only now may the statistics move: the ratio must start each update at 1.
        stats = self.policy.update_stats(
            state.stats, sharding.from_all_devices(rollout, self.axis_name)
        )
        stats = control_flow.select(
            state.iteration >= self.frozen_stats_iterations, stats, state.stats
        )
        return state.replace(stats=stats, iteration=state.iteration + 1), metrics | logged

    def prepare(self, trajectory: Trajectory, state: LearnerState | None = None) -> Batch:
        """Adds the advantages, normalised over the whole rollout, and the value targets."""
        estimate = self.advantage or gae_targets(
            self._value(self.gamma, state), self._value(self.gae_lambda, state)
        )
        advantage, value_target = estimate(objective.without_padding(trajectory))
        for result in (advantage, value_target):
            if (shape := getattr(result, "shape", type(result).__name__)) != trajectory.mask.shape:
                raise ValueError(
                    f"The advantage function returned {shape}, but must return one number for "
                    f"each step, [rows, time] = {trajectory.mask.shape}."
                )
        if self.normalize_advantages:
            normalized = masked.normalize(
                *sharding.from_all_devices((advantage, trajectory.mask), self.axis_name)
            )
            advantage = sharding.of_this_device(normalized, self.axis_name)
        return _as_batch(trajectory, advantage, value_target)

    def descend(
        self,
        state: LearnerState,
        batch: Batch,
        key: Array,
        frozen: Tree = None,
        terms: Mapping[str, losses.Term] | None = None,
        **settings: Any,
    ) -> tuple[LearnerState, Metrics]:
        """Takes the gradient steps of all epochs, or stops when the KL brake bites.

        With other `terms` it is an extra phase: no KL steers it, schedules stand at the
        iteration's first step, and `settings` changes fields such as `epochs`.
        """
        first = self._first_step(state)
        learner = self.replace(**settings)
        if terms is not None:
            learner = learner.replace(target_kl=None, desired_kl=None)
        objective.check_shapes(batch)
        if self.policy.independent_steps:
            batch = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), batch)

        def at(step: GradientStep) -> tuple[LearnerState, Array]:
            held = state.coefficients | step.carry
            return state.replace(coefficients=held), step.number if terms is None else first

        def loss(params: Tree, part: Batch, step: GradientStep) -> tuple[Array, Metrics]:
            now, number = at(step)
            variables = self._variables_at(now, number, frozen).replace(params=params)
            size = objective.Size.of(step.minibatch.mask, self.axis_name)
            return learner._loss(variables, part, size, number, now.methods, terms)

        def steer(step: GradientStep, metrics: Metrics) -> Move:
            empty = objective.Size.of(step.minibatch.mask, self.axis_name).steps == 0
            return learner._move(*at(step), metrics, empty)

        steered = [str(self.learning_rate)] if learner.desired_kl is not None else []
        if not set(steered) <= state.coefficients.keys():
            raise ValueError("desired_kl needs learning_rate to be the name of a coefficient.")
        outcome = learner._descent(state, None if terms is None else first).run(
            loss,
            state.params,
            state.optimizer,
            batch,
            key,
            first_step=first,
            steer=steer,
            carry={name: state.coefficients[name] for name in steered},
            frozen=(state.stats, frozen),
        )
        state = state.replace(
            params=outcome.params,
            optimizer=outcome.optimizer_state,
            coefficients=state.coefficients | outcome.carry,
        )
        return state, outcome.metrics | {"policy/initial_kl": outcome.first_metrics["policy/kl"]}

    def loss(
        self, variables: Variables, batch: Batch, count: Array | None = None
    ) -> tuple[Array, Metrics]:
        """Returns the weighted sum of the terms' means, as at the first step, and metrics.

        If `batch` is part of a minibatch, `count` is the number of steps in the whole, so that
        the parts' results add up to the whole's.
        """
        size = objective.Size.of(batch.mask)
        if count is not None:
            size = objective.Size(count, size.rows * count / jnp.maximum(size.steps, 1))
        return self._first_loss(variables, batch, size)

    def gradient(self, variables: Variables, batch: Batch) -> tuple[Tree, Metrics]:
        """Returns the gradient of `loss` in the parameters, a micro-batch at a time."""
        size = objective.Size.of(batch.mask, self.axis_name)

        def loss(params: Tree, part: Batch, _: GradientStep) -> tuple[Array, Metrics]:
            return self._first_loss(variables.replace(params=params), part, size)

        step = GradientStep(jnp.zeros((), jnp.int32), batch)
        return self._descent().gradient(loss, variables.params, step)

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        """Returns what a collector reads, with the coefficients of the next gradient step."""
        return self._variables_at(state, self._first_step(state), frozen)

    def _loss(
        self,
        variables: Variables,
        batch: Batch,
        size: objective.Size,
        step: Array,
        states: Mapping[str, Tree],
        terms: Mapping[str, losses.Term] | None = None,
    ) -> tuple[Array, Metrics]:
        batch = objective.without_padding(batch)
        now = masked.zero_out(self.policy.evaluate(variables, batch), batch.mask)
        now = now.replace(scope=Scope(self.policy, variables, step))
        log_ratio = losses.log_ratio(now.log_prob, batch.log_prob)
        measures = {
            "policy/entropy": now.entropy,
            "policy/kl": losses.k3(batch.log_prob, now.log_prob),
            "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > now.value_of(self.clip),
            "clamp/log_ratio": jnp.abs(log_ratio) >= losses.MAX_LOG_RATIO,
        }
        if self.desired_kl is not None:
            measures["policy/exact_kl"] = _exact_kl(now, batch, otherwise=measures["policy/kl"])
        terms_at = functools.partial(
            with_their_terms,
            self.terms if terms is None else terms,
            self.methods if terms is None else {},
            variables.coefficients,
            states,
        )
        return objective.total_loss(terms_at, now, batch, size, measures)

    def _move(self, state: LearnerState, step: Array, metrics: Metrics, empty: Array) -> Move:
        """Decides how far a gradient step goes, and whether the KL brake bites."""
        steered = {}
        if self.desired_kl is not None:
            rate = self._value(self.learning_rate, state, step)
            desired = self._value(self.desired_kl, state, step)
            # Before the first step the KL is 0, and says nothing about the rate.
            informed = ~empty & (step > self._first_step(state))
            adapted = _adapted_rate(rate, metrics["policy/exact_kl"], desired)
            steered = {self.learning_rate: jnp.where(informed, adapted, rate)}
            state = state.replace(coefficients=state.coefficients | steered)
        sizes = {
            group: self._rate(state, step, group)
            * (1 if group == "critic" or group in self.methods else state.throttle)
            for group in state.params
        }
        limit = jnp.inf if self.target_kl is None else self._value(self.target_kl, state, step)
        return Move(sizes, skip=empty, stop=metrics["policy/kl"] > limit, carry=steered)

    def _scale_rewards(
        self, state: LearnerState, rows: Trajectory
    ) -> tuple[LearnerState, Trajectory, Array]:
        """Divides by the discounted returns' magnitude. Also returns any outlier that was cut."""
        everyones = sharding.from_all_devices(rows.reward, self.axis_name)
        reward, cut = outliers.clip_rewards(everyones, state.return_moments)
        reward, ended = (
            sharding.of_this_device(reward, self.axis_name),
            rows.terminated | rows.truncated,
        )
        discount = self._value(self.reward_discount, state)
        returns, running = running_returns(reward, ended, state.running_return, discount)
        moments = state.return_moments.update(
            *sharding.from_all_devices((returns, rows.mask), self.axis_name)
        )
        state = state.replace(
            return_moments=outliers.widened(moments, cut),
            running_return=jnp.where(jnp.isfinite(running), running, 0),
        )
        return state, rows.replace(reward=reward / moments.magnitude()), cut

    def _descent(self, state: LearnerState | None = None, step: Array | None = None) -> Descent:
        def max_grad_norm(number: Array) -> Scalar:
            return self._value(self.max_grad_norm, state, number if step is None else step)

        return Descent(
            optimizer=self.optimizer,
            epochs=self.epochs,
            minibatches=self.minibatches,
            micro_batches=self.micro_batches,
            max_grad_norm=None if self.max_grad_norm is None else max_grad_norm,
            shards=self.shards,
            axis_name=self.axis_name,
        )

    def _first_loss(self, variables: Variables, batch: Batch, size: objective.Size) -> Any:
        step = jnp.zeros((), jnp.int32)
        values = named_coefficients.at_step(self._declared, variables.coefficients, step)
        return self._loss(variables.replace(coefficients=values), batch, size, step, {})

    def _coefficient_metrics(self, state: LearnerState) -> Metrics:
        """At the iteration's first gradient step. The rates are before the throttle."""
        step = self._first_step(state)
        values: Metrics = dict(self.variables(state).coefficients)
        terms = with_their_terms(self.terms, self.methods, values, state.methods, state.params)
        for name, term in terms.items():
            if not isinstance(term.weight, str) and term.weight is not losses.Term.weight:
                values[f"loss_terms.{name}.weight"] = self._value(term.weight, state)
        metrics: Metrics = {
            f"coefficient/{name}": x for name, x in values.items() if jnp.size(x) == 1
        }
        rates = {"actor": "update/learning_rate", "critic": "update/critic_learning_rate"}
        for group, name in rates.items():
            if self.unit_rate and jax.tree.leaves(state.params.get(group)):
                metrics[name] = self._rate(state, step, group)
        return {name: jnp.float32(x).reshape(()) for name, x in metrics.items()}

    def _rate(self, state: LearnerState, step: Array, group: str) -> Scalar:
        rate = self.learning_rate
        if group == "critic" and self.critic_learning_rate is not None:
            rate = self.critic_learning_rate
        return self._value(rate, state, step) * self.step_size(step, group)

    @functools.cached_property
    def _declared(self) -> named_coefficients.Declared:
        return declared_by(self)

    def _first_step(self, state: LearnerState | None) -> Array:
        iteration = jnp.zeros((), jnp.int32) if state is None else state.iteration
        return iteration * (self.epochs * self.minibatches)

    def _variables_at(self, state: LearnerState, step: Array, frozen: Tree) -> Variables:
        values = named_coefficients.at_step(self._declared, state.coefficients, step)
        return Variables(state.params, state.stats, frozen, values)

    def _value(self, coefficient: Any, state: LearnerState | None, step: Any = None) -> Scalar:
        step = self._first_step(state) if step is None else step
        held = state.coefficients if state else {}
        return named_coefficients.value_of(coefficient, self._declared, held, step)


def _as_batch(rows: Trajectory, advantage: Array, value_target: Array) -> Batch:
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Trajectory)}
    return Batch(**fields, advantage=advantage, value_target=value_target)


def _exact_kl(now: Evaluation, batch: Batch, otherwise: Array) -> Array:
    if "distribution" not in now.extras.keys() & batch.extras.keys():
        return otherwise
    return batch.extras["distribution"].kl(now.extras["distribution"])


def _adapted_rate(rate: Scalar, kl: Array, desired: Scalar) -> Array:
    lower = jnp.maximum(rate / _RATE_CHANGE, _LEAST_RATE)
    higher = jnp.minimum(rate * _RATE_CHANGE, _MOST_RATE)
    return jnp.where(
        kl > desired * _KL_BAND, lower, jnp.where(kl < desired / _KL_BAND, higher, rate)
    )


def _next_throttle(metrics: Metrics, target_kl: Scalar) -> Array:
    recovery = jnp.where(metrics["policy/kl"] < _CALM * target_kl, _RECOVERY, 1.0)
    change = jnp.where(metrics["update/braked"], _BACK_OFF, recovery)
    return jnp.clip(metrics["update/throttle"] * change, _LEAST_THROTTLE, 1)
