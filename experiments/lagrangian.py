"""PPO-Lagrangian (Ray et al. 2019): the highest return whose mean cost stays under a limit."""

import dataclasses

import jax.numpy as jnp
from common import PENDULUM, late, options, train_with_a_break

import jaxppo
from jaxppo import losses, masked, networks


@dataclasses.dataclass
class Lagrangian(jaxppo.Method):
    limit: float
    rate: float = 0.5
    margin: float = 0.1  # The cost settles around its aim, so aim below the limit.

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
        cost, value, ahead = batch.info["cost"], batch.extras["cost"], batch.extras["next_cost"]
        mean = masked.mean(cost, batch.mask)
        multiplier = jnp.maximum(self.state + self.rate * (mean / self.limit - 1 + self.margin), 0)
        harm = jaxppo.gae(
            (1 - gamma) * cost, value, ahead, batch.terminated, batch.truncated, gamma
        )
        advantage = batch.advantage - multiplier * masked.normalize(harm, batch.mask)
        extras = batch.extras | {"cost_target": harm + value}
        batch = batch.replace(advantage=advantage / (1 + multiplier), extras=extras)
        return iteration.replace(batch=batch, state=multiplier).log(
            cost=mean, multiplier=multiplier
        )


if __name__ == "__main__":
    steps, seeds = options(409_600, seeds=3)
    # Without a rate the multiplier stays 0, which leaves PPO, and the cost is still logged.
    both = {"PPO": Lagrangian(limit=0.1, rate=0.0), "Lagrangian": Lagrangian(limit=0.1, rate=0.02)}
    for kind, env in PENDULUM.items():
        for label, method in both.items():
            for seed in seeds:
                fields = {
                    "env": env,
                    "total_steps": steps,
                    "seed": seed,
                    "methods": {"safe": method},
                }
                result = train_with_a_break(jaxppo.presets.pendulum.replace(**fields))
                cost, score = late(result, "safe/cost"), late(result, "episode/return")
                print(
                    f"{kind}, {label}, seed {seed}: cost {cost:.3f} (limit 0.1), return {score:.0f}"
                )
