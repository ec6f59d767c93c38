"""From one score for each completion to a reward for each token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo import losses, masked
from jaxppo.types import Array

_MAX_KL_ERROR = 0.2
# Below this share of their mean's square, the scores' variance is rounding error.
_NO_SPREAD = 1e-10


class ShapingState(NamedTuple):
    kl_coef: Array
    scores: masked.Moments


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardShaping:
    """Turns scores into token rewards. The methods are pure; `RLHFConfig` explains the fields."""

    kl_coef: float = 0.0
    kl_estimator: losses.KLEstimator = "k1"
    kl_in_reward: bool = True
    adaptive_kl_target: float | None = None
    adaptive_kl_horizon: int = 10_000
    unfinished_penalty: float = 0.0
    center_scores: bool = False
    scale_scores: bool = False
    score_clip: float | None = None
    drop_unfinished: bool = False

    def init(self) -> ShapingState:
        return ShapingState(jnp.float32(self.kl_coef), masked.Moments.empty())

    def scores(
        self, state: ShapingState, raw: Array, finished: Array
    ) -> tuple[ShapingState, Array]:
        """Penalises, centres, scales and clips the scores, `[rows]`, in that order."""
        scores = jnp.where(finished, raw, raw - self.unfinished_penalty)
        moments = state.scores.update(scores, jnp.ones_like(finished))
        if self.center_scores:
            scores -= moments.mean
        if self.scale_scores:
            varies = moments.variance > _NO_SPREAD * moments.mean**2
            scores /= jnp.sqrt(jnp.where(varies, moments.variance, 1.0))
        if self.score_clip is not None:
            scores = jnp.clip(scores, -self.score_clip, self.score_clip)
        return state._replace(scores=moments), scores

    def rewards(
        self,
        state: ShapingState,
        scores: Array,
        log_prob: Array,
        reference: Array,
        mask: Array,
        env_reward: Array | None = None,
    ) -> Array:
        """Returns `-kl_coef * KL[t]`, plus the score on the last token, as `[rows, time]`.

        The part of a score that is the `env_reward` stays on its turns, unless the score has been
        scaled or clipped as a whole.
        """
        if env_reward is None or self.scale_scores or self.score_clip is not None:
            env_reward = jnp.zeros_like(log_prob)
        is_last = last_token(mask)
        rewards = env_reward + jnp.where(is_last, (scores - env_reward.sum(axis=1))[:, None], 0.0)
        if self.kl_in_reward:
            rewards -= state.kl_coef * losses.kl_penalty(log_prob, reference, self.kl_estimator)
        return masked.zero_out(rewards, mask)

    def adapt(self, state: ShapingState, kl: Array) -> ShapingState:
        """Steers the coefficient by each row's KL (Ziegler et al. 2019, arXiv:1909.08593).

        `kl_coef *= 1 + clip(mean KL / target - 1, -0.2, 0.2) * rows / horizon`
        """
        if self.adaptive_kl_target is None:
            return state
        error = jnp.clip(kl.mean() / self.adaptive_kl_target - 1, -_MAX_KL_ERROR, _MAX_KL_ERROR)
        factor = 1 + error * len(kl) / self.adaptive_kl_horizon
        return state._replace(kl_coef=state.kl_coef * factor)


def last_token(mask: Array) -> Array:
    """Marks each completion's stop token, or its last before the length limit."""
    return mask & (_next_places(mask) == mask.shape[1])


def next_values(value: Array, mask: Array) -> Array:
    """Returns the value at the model's next token, past any it did not write; 0 after its last."""
    return jnp.take_along_axis(jnp.pad(value, [(0, 0), (0, 1)]), _next_places(mask), axis=1)


def _next_places(mask: Array) -> Array:
    time = mask.shape[1]
    places = jnp.where(mask, jnp.arange(time), time)[:, 1:]
    return jax.lax.cummin(jnp.pad(places, [(0, 0), (0, 1)], constant_values=time), 1, reverse=True)
