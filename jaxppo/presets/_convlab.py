"""The preset for ConvLab-2's simulator, which is imported only when a run starts."""

import jax.numpy as jnp

from jaxppo._env_task import Config, Imitation
from jaxppo.convlab import human_dialogues
from jaxppo.losses import Term
from jaxppo.networks import MLP
from jaxppo.types import Array, Batch, Evaluation

_LOWEST_LOGIT = -7.0


def _below_floor(now: Evaluation, _: Batch) -> Array:
    """Keeps rare acts in play. An entropy bonus cannot: its pull fades as a chance nears 0."""
    return jnp.maximum(_LOWEST_LOGIT - now.extras["distribution"].logits, 0).sum(-1)


convlab = Config(
    env="jaxppo.convlab:MultiWOZ",
    total_steps=153_600,
    num_envs=16,
    rollout_steps=32,
    learning_rate=1e-3,
    anneal_learning_rate=True,
    gae_lambda=0.8,
    critic_warmup=10,
    loss_terms={"floor": Term(_below_floor, 3e-4)},
    normalize_observations=False,
    network=MLP((128, 128), "relu"),
    imitation=Imitation(demonstrations=human_dialogues, epochs=20, on_weight=5.0, off_target=0.002),
)
