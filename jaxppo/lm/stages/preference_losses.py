"""Losses on preferences. Arguments share one shape, which is also the result's."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxppo.types import Array, Scalar


class Likelihoods(NamedTuple):
    """An answer's log-probability under the policy and the reference, summed over its tokens."""

    log_prob: Array
    reference_log_prob: Array
    length: Array | int = 1
    """In tokens, the end token included."""

    @property
    def log_ratio(self) -> Array:
        """`log_prob - reference_log_prob`."""
        return self.log_prob - self.reference_log_prob


def bradley_terry_loss(chosen: Array, rejected: Array, margin: Scalar = 0.0) -> Array:
    """Returns `-log sigmoid(chosen - rejected - margin)`, for a reward model's scores.

    The margin is Llama 2's (Touvron et al. 2023, arXiv:2307.09288).
    """
    chosen, rejected = jnp.asarray(chosen), jnp.asarray(rejected)
    chex.assert_equal_shape([chosen, rejected])
    return -jax.nn.log_sigmoid(chosen - rejected - margin)


def dpo_loss(
    chosen: Likelihoods, rejected: Likelihoods, beta: Scalar = 0.1, margin: Scalar = 0.0
) -> Array:
    """Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290).

    It is `bradley_terry_loss` for the scores `beta * log_ratio`.
    """
    return bradley_terry_loss(beta * chosen.log_ratio, beta * rejected.log_ratio, margin)
