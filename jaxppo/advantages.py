"""Advantages and returns. Time is the last axis, and any axes before it are a batch."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxppo._backends import backend
from jaxppo.types import AdvantageFunction, Array, Scalar, Trajectory

__all__ = ["discounted_returns", "gae", "gae_targets", "running_returns"]


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Scalar = 0.99,
    gae_lambda: Scalar = 0.95,
    *,
    mask: ArrayLike | None = None,
) -> Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438).

        delta[t] = reward[t] + gamma * (0 if terminated[t] else next_value[t]) - value[t]
        A[t] = delta[t] + gamma * lambda * (0 if the episode ended at t else A[t + 1])

    Both kinds of end stop the sum, but only termination says that the future is worth nothing.

    Args:
        rewards: `[..., time]`.
        values: `[..., time]`, of the observation on which each action was taken.
        next_values: `[..., time]`, of the true next observation, never of the one after a reset.
        terminated: `[..., time]`, where the task ended.
        truncated: `[..., time]`, where the episode was cut short, as by a time limit.
        gamma: the discount.
        gae_lambda: 0 gives one-step errors, and 1 gives returns less values.
        mask: `[..., time]`, false on slots that are no steps, such as a tool's tokens. The sum
            passes over those with no discount.

    Returns:
        The advantages, `[..., time]`. Adding `values` gives the value targets.
    """
    rewards, values, next_values = map(jnp.asarray, (rewards, values, next_values))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    errors = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    discount = gamma * gae_lambda
    if mask is not None:
        errors, discount = jnp.where(mask, errors, 0), jnp.where(mask, discount, 1)
    return _discounted_sums(errors, terminated | truncated, discount, reverse=True)


def discounted_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: Scalar = 0.99,
) -> Array:
    """Returns `G[t] = reward[t] + gamma * G[t + 1]`, `[..., time]` like each argument.

    `G[t + 1]` is 0 after a termination, and `next_values[t]` after a truncation or the last step.
    """
    next_values = jnp.asarray(next_values)
    zeros = jnp.zeros_like(next_values)
    cut = jnp.asarray(truncated, bool).at[..., -1].set(True)
    return gae(rewards, zeros, jnp.where(cut, next_values, 0), terminated, cut, gamma, 1.0)


def running_returns(
    rewards: Array, ended: Array, start: Array, gamma: Scalar = 1.0
) -> tuple[Array, Array]:
    """Sums each episode's rewards so far: `R[t] = gamma * R[t - 1] + reward[t]`.

    Args:
        rewards: `[..., time]`.
        ended: `[..., time]`, true on an episode's last step.
        start: `[...]`, the sums carried over from the rollout before.
        gamma: the discount.

    Returns:
        The sums, `[..., time]`, and the next rollout's `start`.
    """
    chex.assert_equal_shape([rewards, ended])
    chex.assert_shape(start, rewards.shape[:-1])
    fresh = jnp.roll(ended, 1, axis=-1)
    sums = _discounted_sums(
        rewards.at[..., 0].add(gamma * start), fresh.at[..., 0].set(True), gamma, reverse=False
    )
    return sums, jnp.where(ended[..., -1], 0.0, sums[..., -1])


def gae_targets(gamma: Scalar, gae_lambda: Scalar) -> AdvantageFunction:
    """Returns PPO's advantage function: `gae`, with `advantage + value` as the value target."""

    def targets(rows: Trajectory) -> tuple[Array, Array]:
        steps = rows.reward, rows.value, rows.next_value, rows.terminated, rows.truncated
        # Where each step has its own observation, a gap comes only after an episode's end.
        mask = rows.mask if rows.observation is None else None
        advantage = gae(*steps, gamma, gae_lambda, mask=mask)
        return advantage, advantage + rows.value

    return targets


def _discounted_sums(x: Array, restart: Array, discount: Scalar, *, reverse: bool) -> Array:
    """Returns `sum[t] = x[t] + discount * (0 if restart[t] else sum[t - 1])`, or with `t + 1`."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    add_up = _step_by_step if backend.on_cpu() else _by_doubling
    if jnp.shape(discount) == x.shape:  # One for each step.
        discount = jnp.moveaxis(jnp.asarray(discount, x.dtype), -1, 0)
    sums = add_up(jnp.moveaxis(x, -1, 0), jnp.moveaxis(restart, -1, 0), discount, reverse)
    return jnp.moveaxis(sums, 0, -1)


def _step_by_step(x: Array, restart: Array, discount: Scalar, reverse: bool) -> Array:
    def step(total: Array, inputs: tuple[Array, Array, Scalar | None]) -> tuple[Array, Array]:
        value, starts_again, own = inputs
        total = value + (discount if own is None else own) * jnp.where(starts_again, 0, total)
        return total, total

    each = discount if jnp.shape(discount) == x.shape else None
    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, restart, each), reverse=reverse)[1]


def _by_doubling(x: Array, restart: Array, discount: Scalar, reverse: bool) -> Array:
    """Each pass doubles the steps that a sum covers, so an accelerator makes log2(time) of them."""
    restart = restart.astype(bool).at[-1 if reverse else 0].set(True)
    for power in range((len(x) - 1).bit_length()):
        shift = -(1 << power) if reverse else 1 << power
        x += discount * jnp.where(restart, 0, jnp.roll(x, shift, axis=0))
        further = jnp.roll(discount, shift, axis=0) if jnp.shape(discount) == x.shape else discount
        restart, discount = restart | jnp.roll(restart, shift, axis=0), discount * further
    return x
