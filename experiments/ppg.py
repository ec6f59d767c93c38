"""Phasic policy gradient (Cobbe et al. 2020): every few iterations the actor learns the values."""

import dataclasses

import jax
import jax.numpy as jnp
from common import CARTPOLE, late, options, train_with_a_break

import jaxppo
from jaxppo import losses, networks


def bare(batch):
    return batch.replace(extras={}, info={}, next_observation=None)


@dataclasses.dataclass
class PPG(jaxppo.Method):
    period: int = 8
    epochs: int = 6
    cloning: float = 1.0

    def heads(self):
        return {"auxiliary": networks.Head(on="actor")}

    def init_state(self, key, batch):
        return jax.tree.map(lambda x: jnp.stack([x] * self.period), bare(batch))

    def after_update(self, iteration):
        slot = iteration.number % self.period
        kept = jax.tree.map(lambda x, new: x.at[slot].set(new), self.state, bare(iteration.batch))
        return iteration.replace(state=kept).when(slot == self.period - 1, self.auxiliary_phase)

    def auxiliary_phase(self, iteration):
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), iteration.state)
        rows = rows.replace(extras={"before": iteration.evaluate(rows).extras["distribution"]})
        functions = {
            "auxiliary": lambda now, rows: losses.value_loss(
                now.extras["auxiliary"], rows.value_target
            ),
            "value": lambda now, rows: losses.value_loss(now.value, rows.value_target),
        }
        terms = {name: losses.Term(function, 0.5) for name, function in functions.items()}
        terms["cloning"] = losses.Term(
            lambda now, rows: rows.extras["before"].kl(now.extras["distribution"]), self.cloning
        )
        return iteration.descend(rows, terms, epochs=self.epochs, minibatches=4 * self.period)


steps, _ = options(204_800)
for kind, env in CARTPOLE.items():
    config = jaxppo.presets.cartpole.replace(env=env, total_steps=steps, methods={"ppg": PPG()})
    result = train_with_a_break(config.replace(epochs=1, minibatches=8))
    error, drift = late(result, "ppg/loss/auxiliary"), late(result, "ppg/loss/cloning")
    score = late(result, "episode/return")
    print(f"{kind}: return {score:.0f}, auxiliary error {error:.4f}, KL in that phase {drift:.5f}")
