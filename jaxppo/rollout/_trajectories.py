"""Turns an env's steps into a trajectory and metrics, alike for JAX and Python envs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxppo import distributions, losses, masked
from jaxppo._backends import backend, control_flow
from jaxppo.networks import MASK_KEY, ActorCritic, Decision, blank
from jaxppo.rollout import observation_checks
from jaxppo.rollout._scan import Steps
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

# A parameter that is pressed against a bound hovers just inside it.
_NEAR_BOUND = 0.1


class Choice(NamedTuple):
    """What the policy decided at one step."""

    action: Tree
    distribution: distributions.Distribution
    """It scores the action after the rollout, which is cheaper than at each step."""
    memory: Tree
    """After the step, and before any clearing."""


def choose(
    policy: ActorCritic,
    variables: Variables,
    observation: Tree,
    memory: Tree,
    noise: Tree,
    action_mask: Any = None,
) -> tuple[Tree, Choice]:
    """Samples a batch of actions, and returns them as the env takes them and as they are kept."""
    decision = policy.decide(variables, observation, memory, action_mask)
    action = decision.distribution.transform(noise)
    # A NaN observation must not come back to the env as an action, or its cause would be hidden.
    for_env = policy.to_env(jax.tree.map(jnp.nan_to_num, action))
    return for_env, Choice(action, decision.distribution, decision.memory)


def draw_noise(policy: ActorCritic, variables: Variables, key: Array, time: int, rows: int) -> Tree:
    """Draws a whole rollout's action noise, `[time, rows, ...]`."""
    return _blank_decision(policy, variables, time, rows).distribution.noise(key)


def make_trajectory(
    policy: ActorCritic,
    variables: Variables,
    steps: Steps,
    mask: Array,
    first_memory: Tree,
    action_mask: Any = None,
    *,
    rescore: bool = False,
    lags: bool = False,
) -> tuple[Trajectory, Metrics]:
    """Makes a trajectory and its metrics. Values cost less in one batch than at each step.

    With `rescore`, acting has rounded otherwise than the learner will, so the log-probs are
    computed here. If the rollout `lags`, older weights than `variables` have acted. It then keeps
    their log-probs, and those that are computed here are the proximal policy's.
    """
    unknown = jnp.zeros(mask.shape, jnp.float32)
    trajectory = Trajectory(
        observation=steps.observation,
        action=steps.extras.action,
        log_prob=steps.extras.distribution.log_prob(steps.extras.action),
        value=unknown,
        reward=steps.reward,
        next_value=unknown,
        terminated=steps.terminated & mask,
        truncated=steps.truncated & mask,
        mask=mask,
        context=first_memory,
        extras={} if action_mask is None else {MASK_KEY: action_mask},
        info=steps.info,
        next_observation=steps.next_observation,
    )
    evaluation = control_flow.map_in_parts(
        functools.partial(policy.evaluate, variables),
        trajectory,
        backend.parts_for_cache(*mask.shape) if policy.independent_steps else 1,
    )
    heads = {name: x for name, x in evaluation.extras.items() if name != "distribution"}
    now = evaluation.value, heads
    next_value, next_heads = _next_estimates(
        policy, variables, trajectory, steps.extras.memory, now
    )
    extras = trajectory.extras | _extras(steps.extras.distribution, heads, next_heads)
    trajectory = trajectory.replace(value=evaluation.value, next_value=next_value, extras=extras)
    metrics = _log_std_metrics(current := evaluation.extras["distribution"], mask)
    if lags or rescore:
        kl = masked.mean(losses.k3(trajectory.log_prob, evaluation.log_prob), mask)
        metrics["policy/lag_kl" if lags else "policy/rollout_kl"] = kl
    if lags:
        extras |= _lag_extras(trajectory.log_prob, evaluation.log_prob, current)
        trajectory = trajectory.replace(extras=extras)
    elif rescore:
        extras |= {"distribution": current}
        trajectory = trajectory.replace(log_prob=evaluation.log_prob, extras=extras)
    allowed = jax.vmap(policy.action_mask)(steps.observation, action_mask)
    if allowed is not None:
        stuck = policy.action_head.allows_no_action(allowed)
        metrics["rollout/empty_action_masks"] = (stuck & mask).sum()
    trajectory, nonfinite = _mask_nonfinite_rows(trajectory)
    space, mask = policy.observation_space, trajectory.mask
    # As the learner will see them, so that XLA measures how far out they lie only once.
    seen = masked.zero_out(steps.observation, mask)
    metrics |= observation_checks.outliers(space, variables.stats, seen, mask)
    return trajectory, metrics | nonfinite | _reward_metrics(trajectory)


def trajectory_shapes(
    policy: ActorCritic, variables: Variables, rows: int, time: int, *, lags: bool = False
) -> Any:
    """Returns the shapes of what `make_trajectory` gives, without the env's `info` and masks."""

    def blank_trajectory(variables: Variables) -> Trajectory:
        decision = _blank_decision(policy, variables, rows, time)
        observation = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (rows, time, *x.shape)), blank(policy.observation_space)
        )
        numbers, flags = decision.value, jnp.zeros((rows, time), bool)
        extras = _extras(decision.distribution, decision.extras, decision.extras)
        if lags:
            extras |= _lag_extras(numbers, numbers, decision.distribution)
        return Trajectory(
            observation,
            decision.distribution.mode(),
            *(numbers, numbers, numbers, numbers),
            *(flags, flags, flags),
            context=policy.blank_memory(rows),
            extras=extras,
            next_observation=observation,
        )

    return jax.eval_shape(blank_trajectory, variables)


def _blank_decision(policy: ActorCritic, variables: Variables, *batch: int) -> Decision:
    """Returns zeros in the shapes of a batch of decisions."""
    inputs = blank(policy.observation_space, 1), policy.blank_memory(1)
    one = jax.eval_shape(policy.decide, variables, *inputs).replace(memory=None)
    return jax.tree.map(lambda x: jnp.zeros(batch + x.shape[1:], x.dtype), one)


def _extras(
    acted: distributions.Distribution, heads: dict[str, Tree], next_heads: dict[str, Tree]
) -> dict[str, Tree]:
    return {"distribution": acted} | heads | {f"next_{name}": x for name, x in next_heads.items()}


def _lag_extras(
    behavior: Array, proximal: Array, distribution: distributions.Distribution
) -> dict[str, Tree]:
    return {
        "behavior_log_prob": behavior,
        "proximal_log_prob": proximal,
        "proximal_distribution": distribution,
    }


def _next_estimates(
    policy: ActorCritic, variables: Variables, rows: Trajectory, memory: Tree, now: Tree
) -> Tree:
    """Returns `now`, the value and the extra heads, for each step's true next observation.

    It takes the next step's, and asks the policy only where that step does not follow on.
    """
    times = jnp.arange(rows.mask.shape[1])
    pending = rows.mask & ~rows.terminated & (rows.truncated | (times == times[-1]))
    shifted = jax.tree.map(lambda x: _where(rows.terminated, 0, jnp.roll(x, -1, axis=1)), now)
    successors = rows.next_observation, memory

    def estimate(observation: Tree, memory: Tree) -> Tree:
        decision = policy.decide(variables, observation, memory)
        return decision.value, decision.extras

    if backend.straight_line(variables):
        flat = estimate(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), successors))
        return jax.tree.map(
            lambda x, old: _where(pending, x.reshape(old.shape), old), flat, shifted
        )

    def fill_one_per_row(carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        known, pending = carry
        time = jnp.argmax(pending, axis=1)
        inputs = jax.tree.map(lambda x: jax.vmap(lambda row, t: row[t])(x, time), successors)
        filled = pending & (times == time[:, None])
        known = jax.tree.map(
            lambda x, old: _where(filled, x[:, None], old), estimate(*inputs), known
        )
        return known, pending & ~filled

    return jax.lax.while_loop(lambda c: c[1].any(), fill_one_per_row, (shifted, pending))[0]


def _where(steps: Array, new: Any, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(steps, range(2, old.ndim)), jnp.asarray(new, old.dtype), old)


def _reward_metrics(rows: Trajectory) -> Metrics:
    # Measured from one of them, equal rewards have a spread of exactly 0. Of an env's first two
    # steps, one at most is spent on a reset.
    first = jnp.where(rows.mask[0, :2], rows.reward[0, :2], 0.0)[rows.mask[0, :2].argmax()]
    offset = jnp.where(rows.mask, rows.reward - first, 0.0)
    # A CPU is far quicker at a product than at a long sum.
    weight = rows.mask.astype(jnp.float32)
    total = functools.partial(jnp.vdot, precision="highest")
    count = total(weight, weight)
    mean, square = total(offset, weight) / count, total(offset, offset) / count
    return {
        "rollout/reward_mean": first + mean,
        "rollout/reward_std": jnp.sqrt(jnp.maximum(square - mean**2, 0.0)),
    }


def _log_std_metrics(distribution: distributions.Distribution, mask: Array) -> Metrics:
    def is_gaussian(node: Any) -> bool:
        return isinstance(node, distributions.Gaussian)

    gaussians = list(filter(is_gaussian, jax.tree.leaves(distribution, is_gaussian)))
    if not gaussians:
        return {}
    log_std = jnp.concatenate([x.bounded_log_std() for x in gaussians], axis=-1)
    per_step = {
        "policy/log_std": log_std,
        "clamp/log_std_upper": log_std > distributions.MAX_LOG_STD - _NEAR_BOUND,
        "clamp/log_std_lower": log_std < distributions.MIN_LOG_STD + _NEAR_BOUND,
    }
    return {name: masked.mean(x.mean(-1), mask) for name, x in per_step.items()}


def _mask_nonfinite_rows(trajectory: Trajectory) -> tuple[Trajectory, Metrics]:
    """Masks out each row that holds NaN or infinity, whole: advantages and memory run along it.

    The metrics count such steps by source, and locate the first. They are NaN if there is none.
    """
    mask = trajectory.mask
    nonfinite = {"reward": _not_finite(trajectory.reward)}
    for (path, before), after in zip(
        jax.tree.leaves_with_path(trajectory.observation),
        jax.tree.leaves(trajectory.next_observation),
        strict=True,
    ):
        if jnp.issubdtype(before.dtype, jnp.floating):
            name = f"observation{jax.tree_util.keystr(path)}"
            nonfinite[name] = _not_finite(before) | _not_finite(after)
    nonfinite["policy"] = _not_finite(trajectory.log_prob)
    table = jnp.stack(list(nonfinite.values())) & mask
    faulty = table.any(0)
    first = jnp.argmax(faulty.T)
    counts = table.sum((1, 2))
    numbers = jnp.where(counts > 0, counts, jnp.nan)
    place = jnp.where(faulty.any(), jnp.stack(jnp.divmod(first, len(mask))), jnp.nan)
    metrics = {f"nonfinite/{name}": n for name, n in zip(nonfinite, numbers, strict=True)}
    metrics |= {"nonfinite/first_time": place[0], "nonfinite/first_env": place[1]}
    clean = ~faulty.any(1)
    context = masked.zero_out(trajectory.context, clean)
    return trajectory.replace(mask=mask & clean[:, None], context=context), metrics


def _not_finite(x: Array) -> Array:
    return ~jnp.isfinite(x).all(range(2, x.ndim))
