"""Turns an env's steps into a trajectory and metrics, alike for compiled and host envs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxppo import _backend, distributions, masked
from jaxppo.networks._observations import blank
from jaxppo.networks._policy import MASK_KEY, ActorCritic
from jaxppo.rollout import _suspects
from jaxppo.rollout._quarantine import quarantine
from jaxppo.rollout._scan import Steps
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

# A parameter that is pressed against a bound hovers just inside it.
_NEAR_BOUND = 0.1


class Choice(NamedTuple):
    """The policy's side of a step."""

    action: Array
    distribution: distributions.Distribution
    """It scores the action after the rollout, which is cheaper than at each step."""
    memory: Tree
    """After the step, and before any clearing."""


def choose(
    policy: ActorCritic,
    variables: Variables,
    observation: Tree,
    memory: Tree,
    noise: Array,
    action_mask: Any = None,
) -> tuple[Array, Choice]:
    """Samples a batch of actions, and returns them as the env takes them and as they are kept."""
    distribution, _, memory = policy.decide(variables, observation, memory, action_mask)
    action = distribution.transform(noise)
    # A NaN observation must not come back to the env as an action, or its cause would be hidden.
    return policy.head.to_env(jnp.nan_to_num(action)), Choice(action, distribution, memory)


def draw_noise(
    policy: ActorCritic, variables: Variables, key: Array, time: int, rows: int
) -> Array:
    """Draws a whole rollout's action noise, `[time, rows, ...]`."""
    outputs = jnp.zeros((time, rows, policy.head.outputs), jnp.float32)
    return policy.head.distribution(variables.params["actor"]["head"], outputs, None).noise(key)


def assemble(
    policy: ActorCritic,
    variables: Variables,
    steps: Steps,
    mask: Array,
    first_memory: Tree,
    action_mask: Any = None,
) -> tuple[Trajectory, Metrics]:
    """Adds the values, which cost less in one batch than a step at a time."""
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
    )
    evaluation = policy.evaluate(variables, trajectory)
    trajectory = trajectory.replace(value=evaluation.value)
    trajectory = trajectory.replace(next_value=_next_values(policy, variables, trajectory, steps))
    metrics = _log_std_metrics(evaluation.extras["distribution"], mask)
    allowed = jax.vmap(policy.action_mask)(steps.observation, action_mask)
    if allowed is not None:
        metrics["rollout/empty_action_masks"] = (policy.head.leaves_no_choice(allowed) & mask).sum()
    trajectory, faults = quarantine(trajectory, steps.next_observation)
    space, mask = policy.observation_space, trajectory.mask
    metrics |= _suspects.outliers(space, variables.stats, steps.observation, mask)
    return trajectory, metrics | faults | _reward_metrics(trajectory)


def trajectory_shapes(policy: ActorCritic, variables: Variables, rows: int, time: int) -> Any:
    def blank_trajectory(variables: Variables) -> Trajectory:
        observation = blank(policy.observation_space, 1)
        action = policy.decide(variables, observation, policy.blank_memory(1)).distribution.mode()
        numbers, flags = [jnp.zeros(1)] * 4, [jnp.zeros(1, bool)] * 3
        step = Trajectory(observation, action, *numbers, *flags)  # type: ignore[arg-type]
        whole = jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, time, *x.shape[1:])), step)
        return whole.replace(context=policy.blank_memory(rows))

    return jax.eval_shape(blank_trajectory, variables)


def _next_values(
    policy: ActorCritic, variables: Variables, trajectory: Trajectory, steps: Steps
) -> Array:
    """Takes the next step's value, or asks the critic where that step does not follow on."""
    times = jnp.arange(trajectory.mask.shape[1])
    pending = (
        trajectory.mask & ~trajectory.terminated & (trajectory.truncated | (times == times[-1]))
    )
    shifted = jnp.where(trajectory.terminated, 0, jnp.roll(trajectory.value, -1, axis=1))
    successors = steps.next_observation, steps.extras.memory
    if _backend.straight_line(variables):
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), successors)
        values = policy.decide(variables, *flat).value.reshape(pending.shape)
        return jnp.where(pending, values, shifted)

    def fill_one_per_row(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, pending = carry
        time = jnp.argmax(pending, axis=1)
        observation, memory = jax.tree.map(
            lambda x: jax.vmap(lambda row, t: row[t])(x, time), successors
        )
        filled = pending & (times == time[:, None])
        value = policy.decide(variables, observation, memory).value
        return jnp.where(filled, value[:, None], values), pending & ~filled

    return jax.lax.while_loop(lambda c: c[1].any(), fill_one_per_row, (shifted, pending))[0]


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
    if not isinstance(distribution, distributions.Gaussian):
        return {}
    log_std = distribution.bounded_log_std()
    per_step = {
        "policy/log_std": log_std,
        "clamp/log_std_upper": log_std > distributions.MAX_LOG_STD - _NEAR_BOUND,
        "clamp/log_std_lower": log_std < distributions.MIN_LOG_STD + _NEAR_BOUND,
    }
    return {name: masked.mean(x.mean(-1), mask) for name, x in per_step.items()}
