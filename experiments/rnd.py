"""Random network distillation (Burda et al. 2018): a bonus for states that are still new."""

import dataclasses
from itertools import product

from common import CAR_CONFIG, MOUNTAIN_CAR, late, options, train_with_a_break
from flax import linen as nn

import jaxppo
from jaxppo import losses, masked

EMBED = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(16)])


@dataclasses.dataclass
class RND(jaxppo.Method):
    scale: float = 0.001

    def init_params(self, key, batch):
        return EMBED.init(key, batch.observation)  # The predictor.

    def init_state(self, key, batch):
        seen = masked.Moments.empty(batch.observation.shape[2:])
        return {"target": EMBED.init(key, batch.observation), "seen": seen}

    def novelty(self, batch):
        x = self.state["seen"].standardize(batch.next_observation).clip(-5, 5)
        return ((EMBED.apply(self.params, x) - EMBED.apply(self.state["target"], x)) ** 2).mean(-1)

    def terms(self):
        return {"distillation": losses.Term(lambda now, batch: self.novelty(batch))}

    def after_rollout(self, iteration):
        batch = iteration.batch
        bonus = masked.normalize(self.novelty(batch), batch.mask)
        seen = self.state["seen"].update(batch.next_observation, batch.mask)
        batch = batch.replace(reward=batch.reward + self.scale * bonus)
        return iteration.replace(batch=batch, state=self.state | {"seen": seen})


if __name__ == "__main__":
    steps, seeds = options(102_400, seeds=3)
    both = {"PPO": {}, "RND": {"rnd": RND()}}
    for (kind, env), (label, methods), seed in product(MOUNTAIN_CAR.items(), both.items(), seeds):
        config = CAR_CONFIG.replace(env=env, total_steps=steps, seed=seed, methods=methods)
        success = late(train_with_a_break(config), "episode/return")
        print(f"{kind}, {label}, seed {seed}: success {success:.2f}")
