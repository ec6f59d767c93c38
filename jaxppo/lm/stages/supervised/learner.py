"""The learner of fine-tuning, reward models and DPO. An update is one gradient step."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxppo._update import named_coefficients
from jaxppo.descent import Descent, GradientStep, Move
from jaxppo.learner import LearnerState
from jaxppo.lm.models import LanguagePolicy
from jaxppo.lm.stages.supervised.objectives import Objective, sums
from jaxppo.types import Array, Evaluation, Metrics, Replaceable, Trajectory, Tree, Variables


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SupervisedLearner(Replaceable):
    policy: LanguagePolicy
    objective: Objective
    optimizer: optax.GradientTransformation
    """Its update is multiplied by the coefficient `learning_rate`, if there is one."""
    coefficients: named_coefficients.Declared
    anneal_over: int | None
    shards: int

    def init(self, variables: Variables, rows: int) -> LearnerState:
        held = named_coefficients.first(self.coefficients, variables.coefficients)
        return LearnerState.first(variables, self.optimizer, rows).replace(coefficients=held)

    def variables(self, state: LearnerState, frozen: Tree = None) -> Variables:
        values = named_coefficients.at_step(self.coefficients, state.coefficients, state.iteration)
        return state.variables(frozen).replace(coefficients=values)

    def loss(self, variables: Variables, rows: Trajectory) -> tuple[Array, Metrics]:
        """The mean over the tokens or the pairs, and measures."""
        now = self.policy.evaluate(variables, rows)
        return self._share(rows, variables.coefficients, now, rows.mask)

    def gradient(self, variables: Variables, rows: Trajectory) -> tuple[Tree, Metrics]:
        """That of `loss`, with one forward pass less."""
        gradient, metrics = self.policy.micro_batched_gradient(
            variables, rows, lambda now, mask: self._share(rows, variables.coefficients, now, mask)
        )
        return gradient, metrics | self.policy.cost_metrics(variables, rows)

    def update(
        self, state: LearnerState, rows: Trajectory, key: Array, frozen: Tree = None
    ) -> tuple[LearnerState, Metrics]:
        variables, sides = self.variables(state, frozen), self.policy.together
        values = variables.coefficients
        rate = values.get("learning_rate", 1.0)
        rate = named_coefficients.annealed(rate, state.iteration, self.anneal_over)

        def inputs(params: Tree, examples: Trajectory) -> tuple[Variables, Trajectory]:
            flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), examples)
            return variables.replace(params=params), flat

        def gradient(params: Tree, step: GradientStep) -> tuple[Tree, Metrics]:
            return self.gradient(*inputs(params, step.minibatch))

        descent = Descent(
            optimizer=self.optimizer, max_grad_norm=values.get("max_grad_norm"), shards=self.shards
        )
        outcome = descent.run(
            lambda params, examples, _: self.loss(*inputs(params, examples)),
            state.params,
            state.optimizer,
            jax.tree.map(lambda x: x.reshape(-1, sides, *x.shape[1:]), rows),  # A pair stays whole.
            key,
            first_step=state.iteration,
            gradient=gradient,
            steer=lambda *_: Move(rate),
            frozen=frozen,
        )
        metrics = outcome.metrics | {f"coefficient/{name}": x for name, x in values.items()}
        if "learning_rate" in values:
            metrics["update/learning_rate"] = rate
        after = state.replace(
            params=outcome.params, optimizer=outcome.optimizer_state, iteration=state.iteration + 1
        )
        return after, metrics

    def _share(
        self, rows: Trajectory, coefficients: Mapping[str, Array], now: Evaluation, mask: Array
    ) -> tuple[Array, Metrics]:
        """What the micro-batch under `mask` adds to the means of all the rows."""
        count = jnp.maximum(self.objective.counted(rows.mask).sum(), 1)
        totals = sums(self.objective, now, rows, mask, coefficients)
        loss = totals.pop("loss") / count
        return loss, {"loss/total": loss} | {f"train/{n}": x / count for n, x in totals.items()}
