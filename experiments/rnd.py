"""Random network distillation (Burda et al. 2018): a bonus for states that are still new."""

import dataclasses

from common import MOUNTAIN_CAR, late, options, train_with_a_break
from flax import linen as nn

import jaxppo
from jaxppo import losses, masked

EMBED = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(16)])


@dataclasses.dataclass
class RND(jaxppo.Method):
    scale: float = 0.01

    def init_params(self, key, batch):
        return EMBED.init(key, batch.observation)  # The predictor.

    def init_state(self, key, batch):
        seen = masked.Moments.empty(batch.observation.shape[2:])
        return {"target": EMBED.init(key, batch.observation), "seen": seen}

    def surprise(self, batch):
        x = self.state["seen"].standardize(batch.next_observation).clip(-5, 5)
        return ((EMBED.apply(self.params, x) - EMBED.apply(self.state["target"], x)) ** 2).mean(-1)

    def terms(self):
        return {"distillation": losses.Term(lambda now, batch: self.surprise(batch))}

    def after_rollout(self, iteration):
        batch = iteration.batch
        bonus = masked.normalize(self.surprise(batch), batch.mask)
        seen = self.state["seen"].update(batch.next_observation, batch.mask)
        batch = batch.replace(reward=batch.reward + self.scale * bonus)
        return iteration.replace(batch=batch, state=self.state | {"seen": seen})


def config_for(env, steps):
    return jaxppo.Config(
        env=env, total_steps=steps, num_envs=16, learning_rate=1e-3, entropy_coef=0.01
    )


if __name__ == "__main__":
    steps, seeds = options(204_800, seeds=3)
    for kind, env in MOUNTAIN_CAR.items():
        for label, methods in {"PPO": {}, "RND": {"rnd": RND()}}.items():
            for seed in seeds:
                result = train_with_a_break(
                    config_for(env, steps).replace(seed=seed, methods=methods)
                )
                print(f"{kind}, {label}, seed {seed}: success {late(result, 'episode/return'):.2f}")
