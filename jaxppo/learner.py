"""The one PPO update, for any policy whose decisions come as masked rows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxppo import losses, masked
from jaxppo._backends import backend, control_flow
from jaxppo._devices import sharding
from jaxppo._update import diagnostics, kl_control, lag, named_coefficients, objective
from jaxppo._update.reward_scaling import scale_rewards
from jaxppo._update.state import LearnerState, StepContext, context_in, copy_with, requiring_context
from jaxppo.advantages import gae_targets
from jaxppo.descent import Descent, GradientStep, Move, accumulated_gradient
from jaxppo.method import Method, coefficients_of, run_hook, start_methods, with_their_terms
from jaxppo.types import (
    AdvantageFunction,
    Array,
    Batch,
    Coefficient,
    Evaluation,
    Metrics,
    Policy,
    Scalar,
    Schedule,
    Scope,
    Trajectory,
    Tree,
    Variables,
)

__all__ = ["Learner", "LearnerState"]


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

    optax's own schedules count the steps taken, and so fall behind after KL early stopping.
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

    per_step: ClassVar[bool] = True
    """As a term's, of `loss` itself. A subclass that overrides `loss` has to declare it again."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.loss is not Learner.loss and "per_step" not in vars(cls):
            cls.per_step = False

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
        context = self._context()
        held = named_coefficients.first(context.declared, variables.coefficients)
        params, states = start_methods(
            self.methods, context.replace(held=held), variables.params, example, key
        )
        variables = variables.replace(params=params | variables.params)
        state = LearnerState.first(variables, self.optimizer, rows)
        return state.replace(coefficients=held, methods=states)

    def update(
        self, state: LearnerState, trajectory: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        """Does one iteration's learning: scales rewards, estimates advantages, and descends."""
        hook = functools.partial(run_hook, learner=self, key=key, frozen=frozen)
        rollout = objective.without_padding(trajectory)
        state, rollout, metrics = hook("after_rollout", state=state, batch=rollout)
        if self.reward_discount is not None:
            discount = self._context(state).value_of(self.reward_discount)
            state, rollout, outlier = scale_rewards(state, rollout, discount, self.axis_name)
            metrics["clamp/reward"] = outlier
        gamma, gae_lambda = map(self._context(state).value_of, (self.gamma, self.gae_lambda))
        batch = copy_with(self, gamma=gamma, gae_lambda=gae_lambda).prepare(rollout)
        metrics |= diagnostics.of_values(batch)
        state, batch, logged = hook("before_update", state=state, batch=batch)
        metrics |= logged | diagnostics.of_targets(batch) | self._logged_settings(state)

        batch = lag.decoupled(batch)  # Only now, so that a method's advantages are weighted too.
        state, descended = self.descend(state, batch, key, frozen)
        if self.target_kl is not None:
            stopped, kl = descended["update/braked"], descended["policy/kl"]
            target = self._context(state).value_of(self.target_kl)
            lr_scale = kl_control.next_lr_scale(state.throttle, stopped, kl, target)
            state = state.replace(throttle=lr_scale)
        state, _, logged = hook("after_update", state=state, batch=batch)
        metrics |= descended | logged
        if self.methods:
            metrics["update/weight_norm"] = optax.tree.norm(state.params)

        # Only now may the statistics move: the ratio must start each update at 1.
        everywhere = sharding.from_all_devices(rollout, self.axis_name)
        stats = self.policy.update_stats(state.stats, everywhere)
        moving = state.iteration >= self.frozen_stats_iterations
        stats = control_flow.select(moving, stats, state.stats)
        return state.replace(stats=stats, iteration=state.iteration + 1), metrics

    def prepare(self, trajectory: Trajectory) -> Batch:
        """Adds the advantages, normalised over the whole rollout, and the value targets."""
        gae = gae_targets(*map(self._context().value_of, (self.gamma, self.gae_lambda)))
        targets = (self.advantage or gae)(objective.without_padding(trajectory))
        batch = objective.as_batch(trajectory, *targets)
        if not self.normalize_advantages:
            return batch
        everywhere = sharding.from_all_devices((batch.advantage, batch.mask), self.axis_name)
        normalized = sharding.of_this_device(masked.normalize(*everywhere), self.axis_name)
        return batch.replace(advantage=normalized)

    def descend(
        self,
        state: LearnerState,
        batch: Batch,
        key: Array,
        frozen: Tree = None,
        terms: Mapping[str, losses.Term] | None = None,
        **settings: Any,
    ) -> tuple[LearnerState, Metrics]:
        """Takes the gradient steps of all epochs, unless KL early stopping ends them.

        With other `terms` it is an extra phase: no KL steers it, schedules stand at the
        iteration's first step, and `settings` changes fields such as `epochs`.
        """
        first = self._context(state).replace(terms=terms)
        if terms is not None:
            settings = {"target_kl": None, "desired_kl": None} | settings
        phase = copy_with(self, **settings)
        steered = [str(phase.learning_rate)] if phase.desired_kl is not None else []
        if not set(steered) <= state.coefficients.keys():
            raise ValueError("desired_kl needs learning_rate to be the name of a coefficient.")

        def at(number: Array, carry: Mapping[str, Array]) -> StepContext:
            context, single = first.replace(held={**first.held, **carry}), phase._steps == 1
            return context.replace(step=number, only_step=single) if terms is None else context

        def gradient(params: Tree, step: GradientStep) -> tuple[Tree, Metrics]:
            variables = Variables(params, state.stats, frozen, context=at(step.number, step.carry))
            return phase.gradient(variables, step.minibatch)

        def loss(params: Tree, rows: Batch, step: GradientStep) -> tuple[Array, Metrics]:
            size = objective.Size.of(rows.mask, phase.axis_name)
            context = at(step.number, step.carry).replace(size=size)
            variables = Variables(params, state.stats, frozen, context=context)
            return phase.loss(variables, rows, size.steps)

        def steer(step: GradientStep, metrics: Metrics) -> Move:
            moved = step.number > first.step
            return phase._move(at(step.number, step.carry), state, step.minibatch, moved, metrics)

        def max_grad_norm(number: Array) -> Scalar:
            return at(number, {}).value_of(phase.max_grad_norm)

        descent = Descent(
            optimizer=phase.optimizer,
            epochs=phase.epochs,
            minibatches=phase.minibatches,
            micro_batches=phase.micro_batches,
            max_grad_norm=None if phase.max_grad_norm is None else max_grad_norm,
            shards=phase.shards,
            axis_name=phase.axis_name,
        )
        outcome = descent.run(
            loss,  # Only an optimiser that searches along a line calls it.
            state.params,
            state.optimizer,
            objective.rows_to_shuffle(batch, self.policy.independent_steps),
            key,
            first_step=first.step,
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

    def gradient(self, variables: Variables, batch: Batch) -> tuple[Tree, Metrics]:
        """Returns the gradient of `loss` in the parameters, a micro-batch at a time."""
        size = objective.Size.of(batch.mask, self.axis_name)
        context = (variables.context or self._context()).replace(size=size)
        variables = variables.replace(context=None)
        terms, count = self._terms(context, variables.params), self.micro_batches
        # Only then is the gradient known to be the same however the minibatch is split.
        per_step = self.per_step and all(term.per_step for term in terms.values())

        def loss(params: Tree, rows: Batch, at: StepContext = context) -> tuple[Array, Metrics]:
            with requiring_context(self):
                return self.loss(variables.replace(params=params, context=at), rows, size.steps)

        def of_evaluated(now: Evaluation, mask: Array) -> tuple[Array, Metrics]:
            evaluated = context.replace(terms=terms, evaluation=now)
            return loss(objective.NO_PARAMS, batch.replace(mask=mask), evaluated)

        accumulate = functools.partial(accumulated_gradient, loss, variables.params, batch)
        if not isinstance(self.policy, objective.MicroBatching):
            if per_step and batch.mask.shape[1] == 1:
                count *= backend.parts_for_cache(len(batch.mask) // (count * self.shards))
            return accumulate(count, self.axis_name)
        # The policy's loop differentiates only its evaluation; a method's term may hold weights.
        own = all(term is self.terms.get(name) for name, term in terms.items())
        if per_step and own and not self.axis_name:
            gradient, metrics = self.policy.micro_batched_gradient(variables, batch, of_evaluated)
        else:
            gradient, metrics = accumulate(count, self.axis_name)
        return gradient, metrics | self.policy.cost_metrics(variables, batch)

    def loss(
        self, variables: Variables, batch: Batch, count: Array | None = None
    ) -> tuple[Array, Metrics]:
        """Returns the weighted sum of the terms' means, and metrics.

        If `batch` is a micro-batch, `count` is the number of steps in the whole minibatch, so that
        the micro-batches' results add up to the whole's.
        """
        batch = objective.without_padding(batch)
        context = context_in(variables, self) or self._context()
        context = context.replace(held={**context.held, **variables.coefficients})
        variables = variables.replace(coefficients=context.coefficients, context=None)
        now = context.evaluation or self.policy.evaluate(variables, batch)
        now, measures = masked.zero_out(now, batch.mask), {}
        if context.only_step and "sampled_in" in batch.extras:
            # If these very weights made the rollout, the ratio is 1 however its collector rounds.
            measures["policy/rollout_kl"] = losses.k3(batch.log_prob, now.log_prob)
            fresh = batch.extras["sampled_in"] == context.iteration
            own = jax.lax.stop_gradient(now.log_prob)
            batch = batch.replace(log_prob=jnp.where(fresh, own, batch.log_prob))
        now = now.replace(scope=Scope(self.policy, variables, jnp.asarray(context.step)))
        clip = now.value_of(self.clip)
        measures |= diagnostics.of_policy(now, batch, clip, self.desired_kl is not None)
        if self.is_clipped:
            measures["policy/clip_fraction"] = self.is_clipped(now, batch)
        size = context.size or objective.Size.in_proportion(batch.mask, count)
        terms_at = functools.partial(self._terms, context)
        return objective.total_loss(terms_at, now, batch, size, measures)

    def _move(
        self,
        context: StepContext,
        state: LearnerState,
        batch: Batch,
        moved: Array,
        metrics: Metrics,
    ) -> Move:
        """Decides how far a gradient step goes, and whether the KL stops the iteration early."""
        empty = objective.Size.of(batch.mask, self.axis_name).steps == 0
        rate, steered = context.value_of(self.learning_rate), {}
        if self.desired_kl is not None:
            # Until the policy has moved the KL is 0, and says nothing about the rate.
            informed = ~empty & moved & (state.iteration >= self.critic_warmup)
            desired = context.value_of(self.desired_kl)
            adapted = kl_control.adaptive_rate(rate, metrics["policy/exact_kl"], desired)
            steered[self.learning_rate] = rate = jnp.where(informed, adapted, rate)
        sizes = {x: self._rate(context, rate, x, state.throttle) for x in state.params}
        target_kl = context.value_of(self.target_kl)
        stop = target_kl is not None and metrics["policy/kl"] > target_kl
        return Move(sizes, skip=empty, stop=stop, carry=steered)

    def _rate(self, context: StepContext, rate: Scalar, group: str, lr_scale: Scalar = 1) -> Scalar:
        """Returns the factor on the optimiser's update of one top-level key of `params`."""
        if group == "critic" and self.critic_learning_rate is not None:
            rate = context.value_of(self.critic_learning_rate)
        rate = rate * self.step_size(context.step, group)
        rate = named_coefficients.annealed(rate, context.iteration, self.anneal_over)
        if group == "critic" or group in self.methods:
            return rate
        if self.critic_warmup:
            rate = jnp.where(context.iteration < self.critic_warmup, 0.0, rate)
        return rate * lr_scale

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        """Returns what a collector reads, with the coefficients of the next gradient step."""
        return Variables(state.params, state.stats, frozen, self._context(state).coefficients)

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

    @property
    def _steps(self) -> int:
        return self.epochs * self.minibatches

    def _context(self, state: LearnerState | None = None) -> StepContext:
        """Returns that of the state's next gradient step, or else of a run's first."""
        declared = {**self.coefficients, **coefficients_of(self.methods)}
        if state is None:
            return StepContext(np.int32(0), np.int32(0), declared, {}, {})
        step = state.iteration * self._steps
        return StepContext(state.iteration, step, declared, state.coefficients, state.methods)

    def _terms(self, context: StepContext, params: Tree) -> Mapping[str, losses.Term]:
        if context.terms is not None:
            return context.terms
        values = context.coefficients if self.methods else {}
        return with_their_terms(self.terms, self.methods, values, context.methods, params)

    def _logged_settings(self, state: LearnerState) -> Metrics:
        """Returns the coefficients and the unscaled rates at the iteration's first step."""
        context = self._context(state)
        rate = context.value_of(self.learning_rate)
        groups = [x for x, part in state.params.items() if self.unit_rate and jax.tree.leaves(part)]
        rates = {group: self._rate(context, rate, group) for group in groups}
        logged = diagnostics.of_coefficients(context, self._terms(context, state.params), rates)
        return logged | {"update/throttle": state.throttle}
