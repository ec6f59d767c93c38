"""Learning from a rollout that an older policy has played."""

import jax.numpy as jnp

from jaxppo import losses
from jaxppo.types import Batch

# One action that has become far likelier must not outweigh the rest of its minibatch.
_MOST_WEIGHT = 2.0


def decoupled(batch: Batch) -> Batch:
    """Gives PPO the decoupled objective (Hilton et al. 2021, arXiv:2110.00641), if the batch lags.

    The proximal policy, which is the one at the update's start, takes the place of the one that
    acted. The ratio then starts at 1, and clipping and every KL measure this update alone. Each
    advantage gets the importance weight `proximal / acting`, and so does its clipped loss.
    """
    if "proximal_log_prob" not in batch.extras:
        return batch
    log_prob = batch.extras["proximal_log_prob"]
    extras = dict(batch.extras, distribution=batch.extras["proximal_distribution"])
    weight = jnp.minimum(jnp.exp(losses.log_ratio(log_prob, batch.log_prob)), _MOST_WEIGHT)
    advantage = jnp.where(batch.mask, batch.advantage * weight, 0.0)
    return batch.replace(log_prob=log_prob, advantage=advantage, extras=extras)
