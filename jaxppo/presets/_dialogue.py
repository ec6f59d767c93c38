"""Presets for dialogue policies. They use the generated town until `env.database` is set."""

from jaxppo._env_task import Config, Imitation
from jaxppo.dialogue import RulePolicy, Simulator
from jaxppo.networks import MLP

dialogue_scratch = Config(
    env=Simulator(),
    total_steps=2_048_000,
    num_envs=128,
    rollout_steps=16,
    epochs=2,
    learning_rate=3e-3,
    anneal_learning_rate=True,
    gae_lambda=0.6,
    # High, or PPO never tries asking again about what it may have misheard.
    entropy_coef=0.1,
    normalize_observations=False,
    network=MLP((64, 64), "relu"),
)

dialogue = dialogue_scratch.replace(
    imitation=Imitation(expert=RulePolicy(), steps=30_000, epochs=5, on_weight=5.0),
    critic_warmup=10,
)

dialogue_noisy = dialogue.replace(
    env=Simulator(error_rate=0.15),
    imitation=Imitation(expert=RulePolicy(asks_again=True), steps=30_000, epochs=5, on_weight=5.0),
    total_steps=8_192_000,
    num_envs=512,
    learning_rate=2e-3,
    entropy_coef=0.02,
)
