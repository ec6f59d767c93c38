"""The one PPO update, for any policy whose decisions come as masked rows."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from jaxppo import _backend, _outliers, losses, masked
from jaxppo._control_flow import branch, loop, select
from jaxppo._shuffle import permutations
from jaxppo.advantages import running_returns
from jaxppo.types import (
    AdvantageFunction,
    Array,
    Batch,
    Metrics,
    Policy,
    Scalar,
    Trajectory,
    Tree,
    Variables,
    _pytree,
    _Replaceable,
)

__all__ = ["Learner", "LearnerState"]

# After the KL brake bites, the policy's steps are halved. They grow again only in calm iterations,
# whose KL is a small share of the limit; otherwise the run would settle just below the brake.
_CALM = 0.1
_BACK_OFF, _RECOVERY, _LEAST_THROTTLE = 0.5, 1.05, 1 / 64
_COUNTS = ("update/gradient_steps", "update/skipped", "update/braked")


@_pytree
class LearnerState(_Replaceable):
    """What one update hands to the next."""

    params: dict[str, Tree]
    stats: Tree
    optimizer: optax.OptState
    return_moments: masked.Moments
    """Of the discounted returns. Rewards, and so values, are in units of their magnitude."""
    running_return: Array
    """Each row's discounted return so far, `[rows]`."""
    throttle: Array
    """A factor on all steps but the critic's: 1, until the KL brake bites."""
    iteration: Array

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
    advantage: AdvantageFunction
    optimizer: optax.GradientTransformation
    step_size: Callable[[Array, str], Scalar] = lambda step, group: 1.0
    """A factor on the optimiser's update, by planned gradient step and top-level key of `params`.

    optax's own schedules count the steps taken, and so fall behind when the KL brake bites.
    """
    max_grad_norm: Scalar | None = None
    epochs: int = 4
    minibatches: int = 4
    micro_batches: int = 1
    target_kl: Scalar | None = None
    normalize_advantages: bool = True
    reward_discount: Scalar | None = None
    """The discount of the returns that rewards are normalised by; `None` leaves rewards alone."""
    clip: Scalar = 0.2
    """Only for the metric `policy/clip_fraction`."""
    shards: int = 1
    """How many devices share the rows. Each shuffles its own, so no rows travel."""
    frozen_stats_iterations: int = 0
    """How many iterations pass before the policy's statistics start to move."""
    unit_rate: bool = False
    """Whether the optimiser's own rate is 1. `step_size` is then the learning rate, and logged."""

    def init(self, variables: Variables, rows: int) -> LearnerState:
        """Returns the state before the first update, for rollouts of `rows` rows."""
        return LearnerState(
            params=variables.params,
            stats=variables.stats,
            optimizer=self.optimizer.init(variables.params),
            return_moments=masked.Moments.empty(),
            running_return=jnp.zeros(rows, jnp.float32),
            throttle=jnp.ones((), jnp.float32),
            iteration=jnp.zeros((), jnp.int32),
        )

    def update(
        self, state: LearnerState, trajectory: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        """Does one iteration's learning."""
        trajectory = _without_padding(trajectory)
        before = self._rates(state)
        if self.reward_discount is not None:
            reward, cut = _outliers.clip_rewards(trajectory.reward, state.return_moments)
            trajectory, before["clamp/reward"] = trajectory.replace(reward=reward), cut
            state, trajectory = _normalize_rewards(state, trajectory, self.reward_discount)
            state = state.replace(return_moments=_outliers.widened(state.return_moments, cut))
        batch = self.prepare(trajectory)
        state, metrics = self._descend(state, batch, key, frozen)
        metrics |= before
        metrics["value/explained_variance"] = masked.explained_variance(
            batch.value, batch.value_target, batch.mask
        )
        metrics["update/throttle"] = state.throttle
        if self.target_kl is not None:
            state = state.replace(throttle=_next_throttle(metrics, self.target_kl))
        faults = jnp.sum(batch.mask & ~jnp.isfinite(batch.advantage + batch.value_target))
        metrics["nonfinite/advantage"] = _or_nan(faults)
        # Only now may the statistics move: the ratio must start each update at 1.
        stats = self.policy.update_stats(state.stats, trajectory)
        stats = select(state.iteration >= self.frozen_stats_iterations, stats, state.stats)
        return state.replace(stats=stats, iteration=state.iteration + 1), metrics

    def prepare(self, trajectory: Trajectory) -> Batch:
        """Adds the advantages, normalised over the whole rollout, and the value targets."""
        advantage, value_target = self.advantage(_without_padding(trajectory))
        for result in (advantage, value_target):
            _check_per_step("The advantage function", result, trajectory.mask)
        if self.normalize_advantages:
            advantage = masked.normalize(advantage, trajectory.mask)
        fields = {f.name: getattr(trajectory, f.name) for f in dataclasses.fields(Trajectory)}
        return Batch(**fields, advantage=advantage, value_target=value_target)

    def loss(
        self, variables: Variables, batch: Batch, count: Array | None = None
    ) -> tuple[Array, Metrics]:
        """Returns the weighted sum of the terms' means, and metrics.

        If `batch` is part of a minibatch, `count` is the number of steps in the whole, so that
        the parts' results add up to the whole's.
        """
        batch = _without_padding(batch)
        now = masked.zero_out(self.policy.evaluate(variables, batch), batch.mask)
        per_step: dict[str, Tree] = {}
        for name, term in self.terms.items():
            per_step[f"loss/{name}"] = term.function(now, batch)
            _check_per_step(f"The loss term {name!r}", per_step[f"loss/{name}"], batch.mask)
            if isinstance(term.weight, float | int) and not term.weight:  # Only logged.
                per_step[f"loss/{name}"] = jax.lax.stop_gradient(per_step[f"loss/{name}"])
        per_step["loss/total"] = sum(
            term.weight * per_step[f"loss/{name}"] for name, term in self.terms.items()
        )
        log_ratio = losses.log_ratio(now.log_prob, batch.log_prob)
        per_step |= {
            "policy/entropy": now.entropy,
            "policy/kl": losses.k3(batch.log_prob, now.log_prob),
            "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > self.clip,
            "clamp/log_ratio": jnp.abs(log_ratio) >= losses.MAX_LOG_RATIO,
        }
        count = jnp.maximum(batch.mask.sum() if count is None else count, 1)
        # One sum for all metrics, in the order of the loop's table, is faster than one for each.
        names = sorted(per_step)
        table = jnp.where(
            batch.mask, jnp.stack([per_step[n] for n in names], dtype=jnp.float32), 0.0
        )
        means = dict(zip(names, table.sum((1, 2)) / count, strict=True))
        return jnp.where(batch.mask, per_step["loss/total"], 0.0).sum() / count, means

    def gradient(self, variables: Variables, batch: Batch) -> tuple[Tree, Metrics]:
        """Returns the gradient of `loss` in the parameters, a micro-batch at a time."""
        count = batch.mask.sum()

        def of_part(part: Batch) -> tuple[Tree, Metrics]:
            def loss(params: Tree) -> tuple[Array, Metrics]:
                return self.loss(variables.replace(params=params), part, count)

            return jax.grad(loss, has_aux=True)(variables.params)

        if self.micro_batches == 1:
            return of_part(batch)

        def add(total: Tree, part: Batch) -> tuple[Tree, Metrics]:
            gradient, metrics = of_part(part)
            return optax.tree.add(total, gradient), metrics

        # A part takes every n-th row, so that each device has its share of each part.
        parts = jax.tree.map(
            lambda x: x.reshape(-1, self.micro_batches, *x.shape[1:]).swapaxes(0, 1), batch
        )
        gradient, metrics = jax.lax.scan(add, optax.tree.zeros_like(variables.params), parts)
        return gradient, jax.tree.map(jnp.sum, metrics)

    def _rates(self, state: LearnerState) -> Metrics:
        """Those of the iteration's first gradient step, before the throttle."""
        step = state.iteration * self.epochs * self.minibatches
        names = {"actor": "update/learning_rate", "critic": "update/critic_learning_rate"}
        return {
            name: jnp.float32(self.step_size(step, group)).reshape(())
            for group, name in names.items()
            if self.unit_rate and jax.tree.leaves(state.params.get(group))
        }

    def _descend(
        self, state: LearnerState, batch: Batch, key: Array, frozen: Tree
    ) -> tuple[LearnerState, Metrics]:
        """Takes the gradient steps of all epochs, or stops when the KL brake bites."""
        planned = self.epochs * self.minibatches
        if self.policy.independent_steps:
            batch = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), batch)
        by_shard = jax.tree.map(lambda x: x.reshape(self.shards, -1, *x.shape[1:]), batch)
        order = permutations(key, self.shards * self.epochs, by_shard.mask.shape[1])
        order = order.reshape(self.shards, planned, -1)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def step(state: LearnerState, index: Array) -> tuple[LearnerState, Metrics]:
            take = jax.vmap(lambda x, rows: x.at[rows].get(mode="promise_in_bounds"))
            minibatch = jax.tree.map(
                lambda x: jax.lax.collapse(take(x, order[:, index]), 0, 2), by_shard
            )
            return self._step(state, minibatch, state.iteration * planned + index, frozen)

        def record(index: Array, carry: Tree) -> tuple[Tree, Array]:
            state, metrics = step(carry[0], index)
            row = jnp.stack([metrics[name] for name in names]).astype(jnp.float32)
            return (state, carry[1].at[index].set(row)), metrics["update/braked"]

        names = list(step.eval_shape(state, jnp.zeros((), jnp.int32))[1])
        table = jnp.zeros((planned, len(names)), jnp.float32)
        straight = _backend.straight_line(state.variables(frozen))
        state, table = loop(record, (state, table), planned, straight=straight)
        return state, _summarize(names, table) | {
            "update/weight_norm": optax.tree.norm(state.params)
        }

    def _step(
        self, state: LearnerState, minibatch: Batch, step: Array, frozen: Tree
    ) -> tuple[LearnerState, Metrics]:
        variables = state.variables(frozen)
        gradient, metrics = self.gradient(variables, minibatch)
        norm = optax.tree.norm(gradient)

        def descend(old: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
            (params, optimizer), clipped = old, gradient
            if self.max_grad_norm is not None:
                clipped = optax.tree.scale(jnp.minimum(self.max_grad_norm / norm, 1), gradient)
            updates: Tree
            updates, optimizer = optax.with_extra_args_support(self.optimizer).update(
                clipped,
                optimizer,
                params,
                # Line searches and plateau schedules ask for these three.
                value=metrics["loss/total"],
                grad=clipped,
                value_fn=lambda params: self.loss(variables.replace(params=params), minibatch)[0],
            )
            for group in updates:
                size = self.step_size(step, group) * (1 if group == "critic" else state.throttle)
                updates = updates | {group: optax.tree.scale(size, updates[group])}
            return optax.apply_updates(params, updates), optimizer

        finite = jnp.isfinite(norm)
        braked = finite & (self.target_kl is not None and metrics["policy/kl"] > self.target_kl)
        applied = finite & ~braked & (minibatch.mask.sum() > 0)
        old, straight = (state.params, state.optimizer), _backend.straight_line(variables)
        params, optimizer = branch(applied, descend, old, straight=straight)
        return state.replace(params=params, optimizer=optimizer), metrics | {
            "update/gradient_norm": norm,
            "update/gradient_steps": applied,
            "update/skipped": ~applied & ~braked,
            "update/braked": braked,
        }


def _summarize(names: list[str], table: Array) -> Metrics:
    """Adds up the counts, and averages the rest over the steps whose gradient was finite."""

    def named(columns: Array) -> Metrics:
        return dict(zip(names, columns, strict=True))

    steps, sums = named(table.T), named(table.sum(0))
    finite = steps["update/gradient_steps"] + steps["update/braked"] > 0
    summary = named(table.mean(0, where=finite[:, None]))
    summary |= {name: sums[name] for name in names if name in _COUNTS}
    faults = named(_or_nan(jnp.sum(~jnp.isfinite(table), 0)))
    terms = [name for name in names if name.startswith("loss/") and name != "loss/total"]
    summary |= {f"nonfinite/{name}": faults[name] for name in terms}
    summary["nonfinite/gradient"] = faults["update/gradient_norm"]
    return summary | {"policy/initial_kl": steps["policy/kl"][0]}


def _next_throttle(metrics: Metrics, target_kl: Scalar) -> Array:
    recovery = jnp.where(metrics["policy/kl"] < _CALM * target_kl, _RECOVERY, 1.0)
    change = jnp.where(metrics["update/braked"], _BACK_OFF, recovery)
    return jnp.clip(metrics["update/throttle"] * change, _LEAST_THROTTLE, 1)


def _or_nan(count: Array) -> Array:
    """A count of faults, which the logs then show only where there are any."""
    return jnp.where(count > 0, count, jnp.nan)


def _normalize_rewards(
    state: LearnerState, rows: Trajectory, discount: Scalar
) -> tuple[LearnerState, Trajectory]:
    ended = rows.terminated | rows.truncated
    returns, running = running_returns(rows.reward, ended, state.running_return, discount)
    moments = state.return_moments.update(returns, rows.mask)
    running = jnp.where(jnp.isfinite(running), running, 0)
    state = state.replace(return_moments=moments, running_return=running)
    return state, rows.replace(reward=rows.reward / moments.magnitude())


def _without_padding(rows: Tree) -> Tree:
    return masked.zero_out(rows.replace(context=None), rows.mask).replace(context=rows.context)


def _check_per_step(source: str, result: Array, mask: Array) -> None:
    shape = getattr(result, "shape", type(result).__name__)
    if shape != mask.shape:
        raise ValueError(
            f"{source} returned {shape}, but must return one number for each step, "
            f"[rows, time] = {mask.shape}. The learner does the masking and averaging."
        )
