"""The one PPO update, for any policy whose decisions come as masked rows."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxppo import losses, masked
from jaxppo._backends import control_flow
from jaxppo._devices import sharding
from jaxppo._update import named_coefficients, objective, outliers
from jaxppo.advantages import gae_targets, running_returns
from jaxppo.descent import Descent, GradientStep, Loss, Move, with_fastest_parts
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


class _Moment(NamedTuple):
    """Where in a run a learner stands, for its schedules, coefficients and methods."""

    iteration: Any
    step: Any
    coefficients: Mapping[str, Array]
    methods: Mapping[str, Tree]
    rows: Array | None = None
    """Of the whole minibatch, while a part of it is scored."""
    other_terms: Mapping[str, losses.Term] | None = None
    """Those of an extra phase."""
    evaluation: Evaluation | None = None
    """Of a part that the policy has chosen."""
    only_step: bool = False
    """Whether this is the iteration's one gradient step."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """Minimises a sum of terms over a rollout. A field with no docstring is as in `Config`.

    The methods are pure, and written on whole arrays: shard the rows, and `jit` spreads the work.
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
    anneal_over: int | None = None
    """So many iterations take the rates down to 0, where they stay."""
    critic_warmup: int = 0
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
    is_clipped: Callable[[Evaluation, Batch], Array] | None = None
    """Gives that metric for each step, if the policy's term has another ratio or range."""
    shards: int = 1
    """How many devices share the rows. Each shuffles its own, so no rows travel."""
    axis_name: str | None = None
    """A `pmap` axis whose devices have rollouts of their own, and take the same steps."""
    frozen_stats_iterations: int = 0
    """How many iterations pass before the policy's statistics start to move."""
    unit_rate: bool = False
    """Whether the optimiser's own rate is 1. The factors are then the learning rate, and logged."""

    _now = _Moment(np.int32(0), np.int32(0), {}, {})

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed.

        A field that names a coefficient goes on doing so, and that gets the new first value. A new
        optimiser brings its own rate.
        """
        if "optimizer" in changes and not changes.keys() & {"learning_rate", "unit_rate"}:
            own = {"learning_rate": 1.0, "critic_learning_rate": None, "desired_kl": None}
            changes = own | {"unit_rate": False} | changes
        coefficients = dict(changes.pop("coefficients", self.coefficients))
        for field, value in list(changes.items()):
            if isinstance(name := getattr(self, field, None), str) and name in coefficients:
                if value is None or isinstance(value, str):
                    del coefficients[name]
                else:
                    coefficients[name] = changes.pop(field)
        return dataclasses.replace(self, coefficients=coefficients, **changes)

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
            params, states = start_methods(
                self.methods, variables.replace(coefficients=values), batch, key
            )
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
        batch = self._at(state).prepare(rollout)
        metrics["value/explained_variance"] = masked.explained_variance(
            batch.value, batch.value_target, batch.mask
        )
        state, batch, logged = hook("before_update", state=state, batch=batch)
        faults = jnp.sum(batch.mask & ~jnp.isfinite(batch.advantage + batch.value_target))
        metrics |= logged | {"nonfinite/advantage": jnp.where(faults > 0, faults, jnp.nan)}
        metrics |= self._at(state)._coefficient_metrics(state) | {"update/throttle": state.throttle}

        state, descended = self.descend(state, batch, key, frozen)
        metrics |= descended
        if self.target_kl is not None:
            throttle = _next_throttle(metrics, self._at(state)._value(self.target_kl))
            state = state.replace(throttle=throttle)
        state, _, logged = hook("after_update", state=state, batch=batch)
        if self.methods:
            logged["update/weight_norm"] = optax.tree.norm(state.params)

        # Only now may the statistics move: the ratio must start each update at 1.
        stats = self.policy.update_stats(state.stats, self._from_all_devices(rollout))
        moving = state.iteration >= self.frozen_stats_iterations
        stats = control_flow.select(moving, stats, state.stats)
        return state.replace(stats=stats, iteration=state.iteration + 1), metrics | logged

    def prepare(self, trajectory: Trajectory) -> Batch:
        """Adds the advantages, normalised over the whole rollout, and the value targets."""
        gae = gae_targets(self._value(self.gamma), self._value(self.gae_lambda))
        advantage, value_target = (self.advantage or gae)(objective.without_padding(trajectory))
        for result in (advantage, value_target):
            if (shape := getattr(result, "shape", type(result).__name__)) != trajectory.mask.shape:
                raise ValueError(
                    f"The advantage function returned {shape}, but must return one number for "
                    f"each step, [rows, time] = {trajectory.mask.shape}."
                )
        if self.normalize_advantages:
            normalized = masked.normalize(*self._from_all_devices((advantage, trajectory.mask)))
            advantage = sharding.of_this_device(normalized, self.axis_name)
        return _as_batch(trajectory, advantage, value_target)

    def loss(
        self, variables: Variables, batch: Batch, count: Array | None = None
    ) -> tuple[Array, Metrics]:
        """Returns the weighted sum of the terms' means, and metrics.

        If `batch` is part of a minibatch, `count` is the number of steps in the whole, so that
        the parts' results add up to the whole's.
        """
        batch, moment = objective.without_padding(batch), self._now
        held = {**moment.coefficients, **variables.coefficients}
        values = named_coefficients.at_step(self._declared, held, jnp.asarray(moment.step))
        variables = variables.replace(coefficients=values)
        now = moment.evaluation or self.policy.evaluate(variables, batch)
        now = masked.zero_out(now, batch.mask)
        measures = {}
        if moment.only_step and "sampled_in" in batch.extras:
            # If these very weights made the rollout, the ratio is 1 however its collector rounds.
            measures["policy/rollout_kl"] = losses.k3(batch.log_prob, now.log_prob)
            fresh, own = batch.extras["sampled_in"] == moment.iteration, now.log_prob
            batch = batch.replace(
                log_prob=jnp.where(fresh, jax.lax.stop_gradient(own), batch.log_prob)
            )
        now = now.replace(scope=Scope(self.policy, variables, jnp.asarray(moment.step)))
        log_ratio = losses.log_ratio(now.log_prob, batch.log_prob)
        measures |= {
            "policy/entropy": now.entropy,
            "policy/kl": losses.k3(batch.log_prob, now.log_prob),
            "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > now.value_of(self.clip),
            "clamp/log_ratio": jnp.abs(log_ratio) >= losses.MAX_LOG_RATIO,
        }
        if self.is_clipped:
            measures["policy/clip_fraction"] = self.is_clipped(now, batch)
        if self.desired_kl is not None:
            measures["policy/exact_kl"] = _exact_kl(now, batch, otherwise=measures["policy/kl"])
        size = objective.Size.of_whole(batch.mask, count, moment.rows)
        return objective.total_loss(
            functools.partial(self._terms, values), now, batch, size, measures
        )

    def gradient(self, variables: Variables, batch: Batch) -> tuple[Tree, Metrics]:
        """Returns the gradient of `loss` in the parameters, a micro-batch at a time."""
        step, loss = GradientStep(jnp.asarray(self._now.step), batch), self._loss_of(variables)
        # Only then is the gradient known to be the same however the minibatch is split.
        ours = type(self).loss is Learner.loss and not (self.methods or self.axis_name)
        divisible = ours and objective.are_stepwise(self._terms({}, variables.params))
        if not isinstance(self.policy, objective.SplitsBatches):
            descent = self._descent()
            if divisible and batch.mask.shape[1] == 1:
                descent = with_fastest_parts(descent, len(batch.mask))
            return descent.gradient(loss, variables.params, step)

        def of_part(now: Evaluation, mask: Array) -> tuple[Array, Metrics]:
            loss = self._with(self._now._replace(evaluation=now))._loss_of(variables)
            return loss(variables.params, batch.replace(mask=mask), step)

        if divisible:
            gradient, metrics = self.policy.gradient_in_parts(variables, batch, of_part)
        else:
            gradient, metrics = self._descent().gradient(loss, variables.params, step)
        return gradient, metrics | self.policy.cost_metrics(variables, batch)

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
        objective.check_shapes(batch)
        if self.policy.independent_steps:
            batch = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), batch)
        if terms is not None:
            settings = {"target_kl": None, "desired_kl": None} | settings
        learner = dataclasses.replace(self, **settings) if settings else self
        first, variables = self._at(state)._now.step, state.variables(frozen)

        def at(number: Array, steered: Mapping[str, Array]) -> Learner:
            now = state.replace(coefficients={**state.coefficients, **steered})
            if terms is not None:
                return learner._at(now, step=first, other_terms=terms)
            single = learner.epochs * learner.minibatches == 1
            return learner._at(now, step=number, only_step=single)

        def loss(params: Tree, rows: Batch, step: GradientStep) -> tuple[Array, Metrics]:
            return at(step.number, step.carry)._loss_of(variables)(params, rows, step)

        def gradient(params: Tree, step: GradientStep) -> tuple[Tree, Metrics]:
            now = variables.replace(params=params)
            return at(step.number, step.carry).gradient(now, step.minibatch)

        def steer(step: GradientStep, metrics: Metrics) -> Move:
            return at(step.number, step.carry)._move(state, step, step.number > first, metrics)

        steered = [str(learner.learning_rate)] if learner.desired_kl is not None else []
        if not set(steered) <= state.coefficients.keys():
            raise ValueError("desired_kl needs learning_rate to be the name of a coefficient.")
        descent = learner._descent(lambda number: at(number, {})._value(learner.max_grad_norm))
        outcome = descent.run(
            loss,
            state.params,
            state.optimizer,
            batch,
            key,
            first_step=first,
            gradient=gradient,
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

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        """Returns what a collector reads, with the coefficients of the next gradient step."""
        step = self._at(state)._now.step
        values = named_coefficients.at_step(self._declared, state.coefficients, step)
        return Variables(state.params, state.stats, frozen, values)

    def _move(
        self, state: LearnerState, step: GradientStep, moved: Array, metrics: Metrics
    ) -> Move:
        """Decides how far a gradient step goes, and whether the KL brake bites."""
        empty = objective.Size.of(step.minibatch.mask, self.axis_name).steps == 0
        rate, steered = self._value(self.learning_rate), {}
        if self.desired_kl is not None:
            # Until the policy has moved the KL is 0, and says nothing about the rate.
            informed = ~empty & moved & (state.iteration >= self.critic_warmup)
            adapted = _adapted_rate(rate, metrics["policy/exact_kl"], self._value(self.desired_kl))
            steered[self.learning_rate] = rate = jnp.where(informed, adapted, rate)
        sizes = {
            group: self._rate(rate, group) * (state.throttle if self._is_policy(group) else 1)
            for group in state.params
        }
        stop = self.target_kl is not None and metrics["policy/kl"] > self._value(self.target_kl)
        return Move(sizes, skip=empty, stop=stop, carry=steered)

    def _rate(self, rate: Scalar, group: str) -> Scalar:
        now = self._now
        if group == "critic" and self.critic_learning_rate is not None:
            rate = self._value(self.critic_learning_rate)
        rate = rate * self.step_size(now.step, group)
        rate = named_coefficients.annealed(rate, now.iteration, self.anneal_over)
        if self.critic_warmup and self._is_policy(group):
            rate = jnp.where(now.iteration < self.critic_warmup, 0.0, rate)
        return rate

    def _scale_rewards(
        self, state: LearnerState, rows: Trajectory
    ) -> tuple[LearnerState, Trajectory, Array]:
        """Divides by the discounted returns' magnitude. Also returns any outlier that was cut."""
        reward, cut = outliers.clip_rewards(
            self._from_all_devices(rows.reward), state.return_moments
        )
        reward = sharding.of_this_device(reward, self.axis_name)
        discount, ended = (
            self._at(state)._value(self.reward_discount),
            rows.terminated | rows.truncated,
        )
        returns, running = running_returns(reward, ended, state.running_return, discount)
        moments = state.return_moments.update(*self._from_all_devices((returns, rows.mask)))
        state = state.replace(
            return_moments=outliers.widened(moments, cut),
            running_return=jnp.where(jnp.isfinite(running), running, 0),
        )
        return state, rows.replace(reward=reward / moments.magnitude()), cut

    def _coefficient_metrics(self, state: LearnerState) -> Metrics:
        """At the iteration's first gradient step. The rates are before the throttle."""
        values: Metrics = dict(self.variables(state).coefficients)
        for name, term in self._terms(dict(values), state.params).items():
            if not isinstance(term.weight, str) and term.weight is not losses.Term.weight:
                values[f"loss_terms.{name}.weight"] = self._value(term.weight)
        metrics: Metrics = {f"coefficient/{n}": x for n, x in values.items() if jnp.size(x) == 1}
        rates = {"actor": "update/learning_rate", "critic": "update/critic_learning_rate"}
        for group, name in rates.items():
            if self.unit_rate and jax.tree.leaves(state.params.get(group)):
                metrics[name] = self._rate(self._value(self.learning_rate), group)
        return {name: jnp.float32(x).reshape(()) for name, x in metrics.items()}

    def _descent(self, max_grad_norm: Schedule | None = None) -> Descent:
        return Descent(
            optimizer=self.optimizer,
            epochs=self.epochs,
            minibatches=self.minibatches,
            micro_batches=self.micro_batches,
            max_grad_norm=None if self.max_grad_norm is None else max_grad_norm,
            shards=self.shards,
            axis_name=self.axis_name,
        )

    def _loss_of(self, variables: Variables) -> Loss:
        def loss(params: Tree, part: Batch, step: GradientStep) -> tuple[Array, Metrics]:
            size = objective.Size.of(step.minibatch.mask, self.axis_name)
            learner = self._with(self._now._replace(rows=size.rows))
            return learner.loss(variables.replace(params=params), part, size.steps)

        return loss

    def _terms(self, values: Mapping[str, Array], params: Tree) -> Mapping[str, losses.Term]:
        if (others := self._now.other_terms) is not None:
            return others
        return with_their_terms(self.terms, self.methods, values, self._now.methods, params)

    def _at(self, state: LearnerState, **more: Any) -> Self:
        """Returns a copy that stands at the state's next gradient step."""
        step = state.iteration * (self.epochs * self.minibatches)
        return self._with(
            _Moment(state.iteration, step, state.coefficients, state.methods)._replace(**more)
        )

    def _with(self, moment: _Moment) -> Self:
        learner = copy.copy(self)
        object.__setattr__(learner, "_now", moment)
        return learner

    def _value(self, coefficient: Any) -> Scalar:
        now = self._now
        return named_coefficients.value_of(coefficient, self._declared, now.coefficients, now.step)

    @property
    def _declared(self) -> named_coefficients.Declared:
        return declared_by(self)

    def _is_policy(self, group: str) -> bool:
        return group != "critic" and group not in self.methods

    def _from_all_devices(self, rows: Tree) -> Tree:
        return sharding.from_all_devices(rows, self.axis_name)


def _as_batch(rows: Trajectory, advantage: Array, value_target: Array) -> Batch:
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Trajectory)}
    return Batch(**fields, advantage=advantage, value_target=value_target)


def _exact_kl(now: Evaluation, batch: Batch, otherwise: Array) -> Array:
    if "distribution" not in now.extras.keys() & batch.extras.keys():
        return otherwise
    return batch.extras["distribution"].kl(now.extras["distribution"])


def _adapted_rate(rate: Scalar, kl: Array, desired: Scalar) -> Array:
    """A rate that starts beyond a bound does not move the wrong way to reach it."""
    lower = jnp.maximum(rate / _RATE_CHANGE, jnp.minimum(rate, _LEAST_RATE))
    higher = jnp.minimum(rate * _RATE_CHANGE, jnp.maximum(rate, _MOST_RATE))
    return jnp.where(
        kl > desired * _KL_BAND, lower, jnp.where(kl < desired / _KL_BAND, higher, rate)
    )


def _next_throttle(metrics: Metrics, target_kl: Scalar) -> Array:
    recovery = jnp.where(metrics["policy/kl"] < _CALM * target_kl, _RECOVERY, 1.0)
    change = jnp.where(metrics["update/braked"], _BACK_OFF, recovery)
    return jnp.clip(metrics["update/throttle"] * change, _LEAST_THROTTLE, 1)
