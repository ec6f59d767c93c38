"""PPO-Lagrangian (Ray et al. 2019): the highest return whose mean cost stays under a limit."""

import dataclasses
from itertools import product

import jax.numpy as jnp
from common import LOG_COST, PENDULUM, late, options, train_with_a_break

import jaxppo
from jaxppo import losses, masked, networks


@dataclasses.dataclass
class Lagrangian(jaxppo.Method):
    limit: float
    rate: float = 0.01
    margin: float = 0.1  # The cost settles around its target, so aim below the limit.

    def heads(self):
        return {"cost": networks.Head()}

    def init_state(self, key, batch):
        return 0.0  # The multiplier.

    def terms(self):
        def critic(now, batch):
            return losses.value_loss(now.extras["cost"], batch.extras["cost_target"])

        return {"cost_value": losses.Term(critic, 0.5)}

    def before_update(self, iteration):
        batch, gamma = iteration.batch, iteration.coefficients["gamma"]
        cost, value = batch.info["cost"], batch.extras["cost"]
        mean = masked.mean(cost, batch.mask)
        multiplier = jnp.maximum(self.state + self.rate * (mean / self.limit - 1 + self.margin), 0)
        ends = batch.terminated, batch.truncated
        cost_gae = jaxppo.gae((1 - gamma) * cost, value, batch.extras["next_cost"], *ends, gamma)
        advantage = batch.advantage - multiplier * masked.normalize(cost_gae, batch.mask)
        extras = batch.extras | {"cost_target": cost_gae + value}
        batch = batch.replace(advantage=advantage / (1 + multiplier), extras=extras)
        return iteration.replace(batch=batch, state=multiplier).log(multiplier=multiplier)


if __name__ == "__main__":
    steps, seeds = options(409_600, seeds=3)
    both = {"PPO": {}, "Lagrangian": {"safe": Lagrangian(limit=0.2)}}
    for (kind, env), (label, methods), seed in product(PENDULUM.items(), both.items(), seeds):
        config = jaxppo.presets.pendulum.replace(env=env, total_steps=steps, loss_terms=LOG_COST)
        result = train_with_a_break(config.replace(seed=seed, methods=methods))
        cost, score = late(result, "loss/cost"), late(result, "episode/return")
        print(f"{kind}, {label}, seed {seed}: cost {cost:.3f} (limit 0.2), return {score:.0f}")
