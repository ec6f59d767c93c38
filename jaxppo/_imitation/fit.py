"""Behaviour cloning: PPO's own learner, with one supervised term."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxppo import distributions, losses
from jaxppo._imitation.demonstrations import Demonstrations, as_rows
from jaxppo._imitation.settings import Imitation
from jaxppo.learner import Learner, LearnerState
from jaxppo.networks._policy import ActorCritic
from jaxppo.types import Array, Batch, Evaluation, Metrics, Trajectory, Variables

_MAX_GRAD_NORM = 1.0
# Only a masked-out action is this unlikely.
_FORBIDDEN_LOG_PROB = -1e20


def cloning_terms(on_weight: float, log_std: float) -> dict[str, losses.Term]:
    def error(policy: distributions.Distribution, action: Any) -> Any:
        if isinstance(policy, distributions.Joint):
            return sum(jax.tree.leaves(policy.map(error, action)))
        if isinstance(policy, distributions.Bernoulli):
            weights = jnp.where(action, on_weight, 1.0)
            return -jnp.sum(weights * policy.bit_log_probs(action), axis=-1)
        if isinstance(policy, distributions.Gaussian):
            # The likelihood of a steady expert would shrink the std until PPO could not explore.
            return jnp.sum((policy.mean - action) ** 2 + (policy.log_std - log_std) ** 2, axis=-1)
        return -policy.log_prob(action)

    def imitation(now: Evaluation, batch: Batch) -> Array:
        return error(now.extras["distribution"], batch.action)

    return {
        "imitation": losses.Term(imitation),
        "forbidden": losses.Term(lambda now, _: 1.0 * (now.log_prob < _FORBIDDEN_LOG_PROB), 0.0),
    }


def compile_fit(
    settings: Imitation, policy: ActorCritic, minibatches: int
) -> tuple[Callable[..., LearnerState], Callable[..., tuple[LearnerState, Metrics]]]:
    """Returns the functions that start the learner, and that run one epoch."""
    rate = optax.linear_schedule(settings.learning_rate, 0, settings.epochs * minibatches)
    learner = Learner(
        policy=policy,
        terms=cloning_terms(settings.on_weight, policy.settings["initial_log_std"]),
        advantage=lambda rows: (rows.reward, rows.reward),
        normalize_advantages=False,
        optimizer=optax.adam(rate),
        max_grad_norm=_MAX_GRAD_NORM,
        epochs=1,
        minibatches=minibatches,
        frozen_stats_iterations=settings.epochs,
    )

    @jax.jit
    def start(variables: Variables, rows: Trajectory) -> LearnerState:
        stats = policy.update_stats(variables.stats, rows)
        return learner.init(variables.replace(stats=stats), len(rows.mask))

    @jax.jit
    def epoch(state: LearnerState, rows: Trajectory, key: Array) -> tuple[LearnerState, Metrics]:
        return learner.update(state, rows, jax.random.fold_in(key, state.iteration))

    return start, epoch


def fit(
    settings: Imitation,
    policy: ActorCritic,
    programs: Callable[[int], Any],
    shown: Demonstrations,
    variables: Variables,
    key: Array,
    say: Callable[[str], None],
) -> tuple[Variables, Metrics]:
    """Returns the variables after all epochs, with the normaliser set by the demonstrations.

    `programs` is `compile_fit` by the number of minibatches, which a sweep's members share.
    """
    rows, minibatches = as_rows(shown, policy, settings.batch_size)
    start, epoch = programs(minibatches)
    rows = jax.device_put(rows)
    state, history = start(variables, rows), []
    for _ in range(settings.epochs):
        state, metrics = epoch(state, rows, key)
        if metrics["loss/forbidden"] > 0:
            raise ValueError(
                f"About {metrics['loss/forbidden']:.2%} of the demonstrated actions are ones that "
                "their action mask forbids."
            )
        if metrics["update/skipped"]:
            raise ValueError("Imitation's gradient was not finite. Look at the observations.")
        history.append(float(metrics["loss/imitation"]))
    say(
        f"{np.size(shown.ended):,} steps, {settings.epochs} epochs, "
        f"loss {history[0]:.3g} in the first and {history[-1]:.3g} in the last"
    )
    return state.variables(), {"imitation/loss": history[-1]}
