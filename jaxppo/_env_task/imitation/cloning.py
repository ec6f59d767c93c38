"""Behaviour cloning: a supervised loss on the descent."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxppo import distributions, masked
from jaxppo._update import objective
from jaxppo.descent import Descent, GradientStep, Move
from jaxppo.learner import LearnerState
from jaxppo.networks import ActorCritic
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

_MAX_GRAD_NORM = 1.0
# Only a masked-out action is this unlikely.
_FORBIDDEN_LOG_PROB = -1e20


def cloning_loss(
    policy: distributions.Distribution,
    action: Tree,
    on_weight: float,
    log_std: Tree,
    off_target: float = 0.0,
) -> Any:
    """Returns a loss for each step."""
    if isinstance(policy, distributions.Joint):
        parts = policy.map(
            lambda part, x, std: cloning_loss(part, x, on_weight, std, off_target), action, log_std
        )
        return sum(jax.tree.leaves(parts))
    if isinstance(policy, distributions.Bernoulli):
        losses = -jnp.where(action, on_weight, 1.0) * policy.bit_log_probs(action)
        if off_target:  # The cross-entropy is linear in its target, with this slope.
            could_be_on = jnp.logical_not(action) & (True if policy.mask is None else policy.mask)
            losses -= jnp.where(could_be_on, off_target * policy.logits, 0)
        return losses.sum(-1)
    if isinstance(policy, distributions.Gaussian):
        # The likelihood of a steady expert would shrink the std until PPO could not explore.
        return jnp.sum((policy.mean - action) ** 2 + (policy.log_std - log_std) ** 2, axis=-1)
    return -policy.log_prob(action)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BehaviorCloningLearner:
    """A `LearnerProtocol` whose update is one pass over the demonstrations."""

    policy: ActorCritic
    optimizer: optax.GradientTransformation
    minibatches: int
    on_weight: float
    off_target: float

    def init(self, variables: Variables, rows: int) -> LearnerState:
        """The demonstrations, which are `frozen`, set the normaliser."""
        stats = self.policy.update_stats(
            variables.stats, objective.without_padding(variables.frozen)
        )
        return LearnerState.first(variables.replace(stats=stats), self.optimizer, rows)

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        return state.variables(frozen)

    def update(
        self, state: LearnerState, rows: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        def loss(params: Tree, rows: Trajectory, _: GradientStep) -> tuple[Array, Metrics]:
            now = masked.zero_out(
                self.policy.evaluate(Variables(params, state.stats), rows), rows.mask
            )
            log_std = self.policy.action_head.initial_log_std
            each = cloning_loss(
                now.extras["distribution"], rows.action, self.on_weight, log_std, self.off_target
            )
            forbidden = masked.mean(1.0 * (now.log_prob < _FORBIDDEN_LOG_PROB), rows.mask)
            mean = masked.mean(each, rows.mask)
            return mean, {"loss/imitation": mean, "imitation/forbidden": forbidden}

        descent = Descent(
            optimizer=self.optimizer, minibatches=self.minibatches, max_grad_norm=_MAX_GRAD_NORM
        )
        outcome = descent.run(
            loss,
            state.params,
            state.optimizer,
            objective.without_padding(rows),
            key,
            steer=lambda step, _: Move(skip=~step.minibatch.mask.any()),
        )
        after = state.replace(
            params=outcome.params, optimizer=outcome.optimizer_state, iteration=state.iteration + 1
        )
        return after, outcome.metrics
