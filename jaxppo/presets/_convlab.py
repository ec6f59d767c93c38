"""The preset for ConvLab-2's simulator, which is imported only when a run starts."""

from jaxppo._control import Config, Imitation
from jaxppo.convlab import human_dialogues
from jaxppo.networks import MLP

convlab = Config(
    env="jaxppo.convlab:MultiWOZ",
    total_steps=204_800,
    num_envs=16,
    rollout_steps=32,
    learning_rate=2e-3,
    gae_lambda=0.6,
    entropy_coef=0.02,
    anneal_learning_rate=True,
    critic_warmup=10,
    normalize_observations=False,
    network=MLP((128, 128), "relu"),
    imitation=Imitation(demonstrations=human_dialogues, on_weight=5.0),
)
