"""What the learner logs besides its losses."""

import functools
from collections.abc import Mapping

import jax.numpy as jnp

from jaxppo import losses, masked
from jaxppo._update.state import StepContext
from jaxppo.types import Array, Batch, Evaluation, Metrics, Scalar


def of_values(batch: Batch) -> Metrics:
    explained = masked.explained_variance(batch.value, batch.value_target, batch.mask)
    return {"value/explained_variance": explained}


def of_targets(batch: Batch) -> Metrics:
    faults = jnp.sum(batch.mask & ~jnp.isfinite(batch.advantage + batch.value_target))
    return {"nonfinite/advantage": jnp.where(faults > 0, faults, jnp.nan)}


def of_policy(now: Evaluation, batch: Batch, clip: Scalar, exact_kl: bool) -> dict[str, Array]:
    """Returns a number for each step. The exact KL is the estimate if no distribution is known."""
    log_ratio = losses.log_ratio(now.log_prob, batch.log_prob)
    measures = {
        "policy/entropy": now.entropy,
        "policy/kl": losses.k3(batch.log_prob, now.log_prob),
        "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > clip,
        "clamp/log_ratio": jnp.abs(log_ratio) >= losses.MAX_LOG_RATIO,
    }
    if exact_kl:
        old, new = batch.extras.get("distribution"), now.extras.get("distribution")
        known = old is not None and new is not None
        measures["policy/exact_kl"] = old.kl(new) if known else measures["policy/kl"]  # type: ignore[union-attr]
    return measures


def of_coefficients(
    context: StepContext, terms: Mapping[str, losses.Term], rates: Mapping[str, Scalar]
) -> Metrics:
    """Returns each coefficient, each weight that a term was given, and the groups' `rates`."""
    values = context.coefficients
    for name, term in terms.items():
        if not isinstance(term.weight, str) and term.weight is not losses.Term.weight:
            values[f"loss_terms.{name}.weight"] = context.value_of(term.weight)
    metrics: Metrics = {f"coefficient/{n}": x for n, x in values.items() if jnp.size(x) == 1}
    names = {"actor": "update/learning_rate", "critic": "update/critic_learning_rate"}
    metrics |= {name: rates[group] for group, name in names.items() if group in rates}
    return {name: jnp.float32(x).reshape(()) for name, x in metrics.items()}


def names_under(prefix: str, metrics: Metrics) -> tuple[str, ...]:
    """Finds a family of metrics, quickly: a small run logs hundreds of iterations a second."""
    return _starting_with(prefix, tuple(metrics))


@functools.lru_cache(64)
def _starting_with(prefix: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.startswith(prefix))
