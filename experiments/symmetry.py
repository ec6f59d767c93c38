"""A symmetry loss: in CartPole's mirror image, the policy should push the other way."""

from common import CARTPOLE, late, options, train_with_a_break

import jaxppo
from jaxppo import distributions, losses


def asymmetry(now, batch):
    mirrored = now.on(batch.replace(observation=-batch.observation)).extras["distribution"]
    return now.extras["distribution"].kl(distributions.Categorical(mirrored.logits[..., ::-1]))


steps, _ = options(102_400)
for kind, env in CARTPOLE.items():
    for weight in (0.0, 1.0):  # With a weight of 0 a term is only logged.
        terms = {"asymmetry": losses.Term(asymmetry, weight)}
        config = jaxppo.presets.cartpole.replace(env=env, total_steps=steps, loss_terms=terms)
        result = train_with_a_break(config)
        left, score = late(result, "loss/asymmetry"), late(result, "episode/return")
        print(f"{kind}, weight {weight}: asymmetry {left:.5f}, return {score:.0f}")
