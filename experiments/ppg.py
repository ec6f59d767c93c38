"""Phasic policy gradient (Cobbe et al. 2020): every few iterations the actor learns the values."""

import dataclasses

import jax
import jax.numpy as jnp
from common import CARTPOLE, late, options, train_with_a_break

import jaxppo
from jaxppo import losses, networks


def bare(batch):
    return batch.replace(extras={}, info={}, next_observation=None)


def auxiliary_error(now, rows):
    return losses.value_loss(now.extras["auxiliary"], rows.value_target)


def cloning_kl(now, rows):
    return rows.extras["before"].kl(now.extras["distribution"])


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
        terms = {
            "auxiliary": losses.Term(auxiliary_error, 0.5),
            "value": losses.ppo_terms()["value"],
            "cloning": losses.Term(cloning_kl, self.cloning),
        }
        return iteration.descend(rows, terms, epochs=self.epochs, minibatches=4 * self.period)


steps, _ = options(204_800)
for kind, env in CARTPOLE.items():
    config = jaxppo.presets.cartpole.replace(env=env, total_steps=steps, methods={"ppg": PPG()})
    result = train_with_a_break(config.replace(epochs=1, minibatches=8))
    score, error = late(result, "episode/return"), late(result, "ppg/loss/auxiliary")
    print(f"{kind}: return {score:.0f}, error of the auxiliary head {error:.4f}")
