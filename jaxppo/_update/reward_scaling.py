"""Reward normalisation, by the running magnitude of the discounted returns."""

import jax.numpy as jnp

from jaxppo._devices import sharding
from jaxppo._update import outliers
from jaxppo._update.state import LearnerState
from jaxppo.advantages import running_returns
from jaxppo.types import Array, Scalar, Trajectory


def scale_rewards(
    state: LearnerState, rows: Trajectory, discount: Scalar, axis_name: str | None
) -> tuple[LearnerState, Trajectory, Array]:
    """Returns the state with new moments, the scaled rollout, and any clipped outlier or NaN."""
    everywhere = sharding.from_all_devices(rows.reward, axis_name)
    reward, outlier = outliers.clip_rewards(everywhere, state.return_moments)
    reward, ended = sharding.of_this_device(reward, axis_name), rows.terminated | rows.truncated
    returns, running = running_returns(reward, ended, state.running_return, discount)
    moments = state.return_moments.update(
        *sharding.from_all_devices((returns, rows.mask), axis_name)
    )
    state = state.replace(
        return_moments=outliers.widened(moments, outlier),
        running_return=jnp.where(jnp.isfinite(running), running, 0),
    )
    return state, rows.replace(reward=reward / moments.magnitude()), outlier
