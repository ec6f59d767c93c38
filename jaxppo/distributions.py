"""Action distributions. Each is a pytree whose leading axes are a batch.

`sample(key)` is `transform(noise(key))`. The halves are separate so that a rollout can draw all
of its noise before the first step, which on a CPU is much faster than a draw for each step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends.transposition import transposed_by
from jaxppo.types import Array, Tree, pytree

__all__ = [
    "MAX_LOG_STD",
    "MIN_LOG_STD",
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Gaussian",
    "Joint",
    "MultiCategorical",
    "SquashedGaussian",
    "bound_log_std",
]

MIN_LOG_STD = -5.0
MAX_LOG_STD = 2.0

# Its exp is exactly 0, but unlike -inf it gives no NaN when multiplied by that.
_IMPOSSIBLE = -1e30
# Over so few choices a CPU is faster with a sum written out, which XLA fuses with its neighbours.
_FEW_CHOICES = 4
_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Distribution:
    """The interface of a distribution. An action is `[..., *event]`, and a score is `[...]`."""

    def noise(self, key: Array) -> Array:
        """Draws the randomness of one sample. It depends on the parameters' shape alone."""
        raise NotImplementedError

    def transform(self, noise: Array) -> Array:
        """Turns `noise` into an action."""
        raise NotImplementedError

    def sample(self, key: Array) -> Array:
        """Draws an action."""
        return self.transform(self.noise(key))

    def mode(self) -> Array:
        """Returns the likeliest action."""
        raise NotImplementedError

    def log_prob(self, action: Array) -> Array:
        """Returns the log of the action's probability or density."""
        raise NotImplementedError

    def entropy(self) -> Array:
        """Returns `-E[log_prob]`, in nats."""
        raise NotImplementedError

    def kl(self, other: Self) -> Array:
        """Returns `KL(self || other) = E[log_prob - other.log_prob]` exactly, in nats.

        `other` is of the same kind, and the batches broadcast. Where it forbids an action that
        this one allows, the result is huge, in place of infinite.
        """
        raise NotImplementedError


@pytree
class Categorical(Distribution):
    """One of `n` choices, `p = softmax(logits)`. Logits are `[..., n]`, and actions `[...]`.

    A choice is impossible where the optional `mask`, `[..., n]`, is false.
    """

    logits: Array
    mask: Array | None = None

    def _allowed_logits(self) -> Array:
        logits = jnp.where(self.logits < _IMPOSSIBLE, _IMPOSSIBLE, self.logits)
        if self.mask is None:
            return logits
        chex.assert_equal_shape_suffix([logits, self.mask], 1)
        return jnp.where(self.mask, logits, _IMPOSSIBLE)

    def noise(self, key: Array) -> Array:
        return _draw(jax.random.gumbel, key, self.logits)

    def transform(self, noise: Array) -> Array:
        return jnp.argmax(self._allowed_logits() + noise, axis=-1)

    def mode(self) -> Array:
        return jnp.argmax(self._allowed_logits(), axis=-1)

    def log_prob(self, action: Array) -> Array:
        action = jnp.asarray(action)
        chex.assert_shape(action, self.logits.shape[:-1])
        # A select, because the gradient of a gather is a slow scatter.
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return _sum(jnp.where(chosen, _log_softmax(self._allowed_logits()), 0))

    def entropy(self) -> Array:
        log_p = _log_softmax(self._allowed_logits())
        p = jnp.exp(log_p)
        return -_sum(p * jnp.where(p > 0, log_p, 0))

    def kl(self, other: Self) -> Array:
        _check_comparable(self, other, "logits")
        log_p, log_q = (_log_softmax(x._allowed_logits()) for x in (self, other))
        return _sum(_kl_term(log_p, log_q))


@pytree
class MultiCategorical(Categorical):
    """`k` independent choices. Logits are `[..., k, n]`, and actions `[..., k]`.

    Mask out the surplus of a choice that has fewer than `n` options.
    """

    def log_prob(self, action: Array) -> Array:
        return super().log_prob(action).sum(-1)

    def entropy(self) -> Array:
        return super().entropy().sum(-1)

    def kl(self, other: Self) -> Array:
        _check_comparable(self, other, "logits", event_axes=2)
        return super().kl(other).sum(-1)


@pytree
class Bernoulli(Distribution):
    """`n` independent bits, `p = sigmoid(logits)`. Logits and actions are `[..., n]`.

    A bit stays off where the optional `mask`, `[..., n]`, is false.
    """

    logits: Array
    mask: Array | None = None

    def _allowed_logits(self) -> Array:
        return self.logits if self.mask is None else jnp.where(self.mask, self.logits, _IMPOSSIBLE)

    def noise(self, key: Array) -> Array:
        return _draw(jax.random.logistic, key, self.logits)

    def transform(self, noise: Array) -> Array:
        return self._allowed_logits() + noise > 0

    def mode(self) -> Array:
        return self._allowed_logits() > 0

    def bit_log_probs(self, action: Array) -> Array:
        """Returns the log-probability of each bit, `[..., n]`."""
        chex.assert_equal_shape([action, self.logits])
        logits = self._allowed_logits()
        return jax.nn.log_sigmoid(jnp.where(action, logits, -logits))

    def log_prob(self, action: Array) -> Array:
        return self.bit_log_probs(action).sum(-1)

    def entropy(self) -> Array:
        # Written in |logit|, so that no large numbers cancel; past 100 the entropy is 0 anyway.
        size = jnp.minimum(jnp.abs(self._allowed_logits()), 100.0)
        return jnp.sum(jax.nn.softplus(-size) + size * jax.nn.sigmoid(-size), axis=-1)

    def kl(self, other: Self) -> Array:
        _check_comparable(self, other, "logits")
        p, q = (jnp.clip(x._allowed_logits(), _IMPOSSIBLE, -_IMPOSSIBLE) for x in (self, other))
        on = _kl_term(jax.nn.log_sigmoid(p), jax.nn.log_sigmoid(q))
        off = _kl_term(jax.nn.log_sigmoid(-p), jax.nn.log_sigmoid(-q))
        return jnp.sum(on + off, axis=-1)


@jax.custom_jvp
def bound_log_std(raw: Array) -> Array:
    """Clips to [`MIN_LOG_STD`, `MAX_LOG_STD`], and lets a minimiser come back from outside.

    A plain clip has no gradient beyond its bounds, so a parameter that crosses one is stuck.
    Here the gradient passes whenever descending it leads back in. Forward mode cannot know
    the way of descent, and gives the clip's own derivative.
    """
    return jnp.clip(raw, MIN_LOG_STD, MAX_LOG_STD)


@bound_log_std.defjvp
def _bounded_derivative(raws: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    bounded = bound_log_std(*raws)
    tangent = jnp.where(bounded == raws[0], tangents[0], 0)
    return bounded, transposed_by(_inward_gradient, tangent, raws, tangents)


def _inward_gradient(gradient: Array, raw: Array) -> tuple[Array]:
    outward = jnp.where(gradient < 0, raw >= MAX_LOG_STD, raw <= MIN_LOG_STD)
    return (jnp.where(outward, 0, gradient),)


@pytree
class Gaussian(Distribution):
    """`n` independent normals. The mean and actions are `[..., n]`; `log_std` broadcasts to that.

    s = bound_log_std(log_std)
    log_prob = -sum(((action - mean) / exp(s))^2 / 2 + s + log(2 pi) / 2)
    entropy = sum(s + log(2 pi e) / 2)
    kl = sum(s' - s + (exp(2 s) + (mean - mean')^2) / (2 exp(2 s')) - 1 / 2)
    """

    mean: Array
    log_std: Array

    def bounded_log_std(self) -> Array:
        """Returns the log-std in use, `[..., n]`."""
        # Bounded step by step, so that the gradient does not depend on how a batch is split.
        return bound_log_std(jnp.broadcast_to(self.log_std, self.mean.shape))

    def noise(self, key: Array) -> Array:
        return _draw(jax.random.normal, key, self.mean)

    def transform(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.bounded_log_std()) * noise

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        chex.assert_equal_shape([action, self.mean])
        log_std = self.bounded_log_std()
        distance = (action - self.mean) * jnp.exp(-log_std)
        return -jnp.sum(distance**2 / 2 + log_std + _HALF_LOG_TWO_PI, axis=-1)

    def entropy(self) -> Array:
        return jnp.sum(self.bounded_log_std() + _HALF_LOG_TWO_PI + 0.5, axis=-1)

    def kl(self, other: Self) -> Array:
        _check_comparable(self, other, "mean")
        log_std = other.bounded_log_std()
        log_ratio = self.bounded_log_std() - log_std
        distance = (self.mean - other.mean) * jnp.exp(-log_std)
        return jnp.sum((jnp.expm1(2 * log_ratio) + distance**2) / 2 - log_ratio, axis=-1)


@pytree
class SquashedGaussian(Gaussian):
    """The distribution of `tanh(u)` for a Gaussian `u`.

    Actions are held as `u`, because `tanh` rounds to +-1 and cannot be undone; apply it on the
    way to the env. `log_prob` and `entropy` are those of `tanh(u)`, the latter by quadrature.
    `kl` is the same for `u` and `tanh(u)`.
    """

    def log_prob(self, action: Array) -> Array:
        return super().log_prob(action) - _log_tanh_slope(action).sum(-1)

    def entropy(self) -> Array:
        nodes, weights = np.polynomial.hermite_e.hermegauss(16)
        points = self.mean[..., None] + jnp.exp(self.bounded_log_std())[..., None] * nodes
        slope = jnp.sum(_log_tanh_slope(points) * (weights / weights.sum()), axis=(-2, -1))
        return super().entropy() + slope


@pytree
class Joint(Distribution):
    """Independent distributions in any nesting of dicts and tuples. Actions are nested alike."""

    parts: Tree

    def map(self, function: Callable[..., Any], *others: Tree) -> Tree:
        """Returns `function(part, *the same part of each other)`, nested like `parts`."""
        return jax.tree.map(function, self.parts, *others, is_leaf=_is_distribution)

    def noise(self, key: Array) -> Tree:
        count = len(jax.tree.leaves(self.parts, is_leaf=_is_distribution))
        keys = iter(jax.random.split(key, count))
        return self.map(lambda part: part.noise(next(keys)))

    def transform(self, noise: Tree) -> Tree:
        return self.map(lambda part, own: part.transform(own), noise)

    def mode(self) -> Tree:
        return self.map(lambda part: part.mode())

    def log_prob(self, action: Tree) -> Array:
        return _total(self.map(lambda part, own: part.log_prob(own), action))

    def entropy(self) -> Array:
        return _total(self.map(lambda part: part.entropy()))

    def kl(self, other: Self) -> Array:
        _check_same_kind(self, other)
        own, others = (jax.tree.structure(x.parts, _is_distribution) for x in (self, other))
        if own != others:  # type: ignore[operator]
            raise ValueError(f"kl needs the same parts in both, but has {own} and {others}.")
        return _total(self.map(lambda p, q: p.kl(q), other.parts))


def _is_distribution(node: Any) -> bool:
    return isinstance(node, Distribution)


def _total(scores: Tree) -> Array:
    return functools.reduce(jnp.add, jax.tree.leaves(scores))


def _check_same_kind(p: Distribution, q: Distribution) -> None:
    if type(p) is not type(q):
        raise TypeError(f"kl of a {type(p).__name__} needs another, not a {type(q).__name__}.")


def _check_comparable(p: Distribution, q: Distribution, field: str, event_axes: int = 1) -> None:
    _check_same_kind(p, q)
    own, other = (jnp.shape(getattr(x, field)) for x in (p, q))
    if own[-event_axes:] != other[-event_axes:]:
        raise ValueError(f"kl needs the same actions in both, but {field} has {own} and {other}.")


def _kl_term(log_p: Array, log_q: Array) -> Array:
    """Returns `p log(p / q)`, which is 0 where `p` is."""
    p = jnp.exp(log_p)
    return p * jnp.where(p > 0, log_p - log_q, 0)


def _draw(sampler: Callable[..., Array], key: Array, like: Array) -> Array:
    # Flat, because a CPU vectorises along the last axis, which here is short.
    return sampler(key, (like.size,)).reshape(like.shape)


def _sum(x: Array) -> Array:
    few = x.shape[-1] <= _FEW_CHOICES
    return functools.reduce(jnp.add, jnp.unstack(x, axis=-1)) if few else x.sum(-1)


def _log_softmax(x: Array) -> Array:
    if x.shape[-1] > _FEW_CHOICES:
        return jax.nn.log_softmax(x)
    peak = functools.reduce(jnp.maximum, jnp.unstack(jax.lax.stop_gradient(x), axis=-1))
    shifted = x - peak[..., None]
    return shifted - jnp.log(_sum(jnp.exp(shifted)))[..., None]


def _log_tanh_slope(u: Array) -> Array:
    return 2 * (math.log(2) - jnp.logaddexp(u, -u))
