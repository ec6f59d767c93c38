"""Presets for control tasks."""

from jaxppo._env_task import Config
from jaxppo.networks import CNN, GRU, MLP

cartpole = Config(
    env="CartPole-v1",
    total_steps=491_520,
    num_envs=16,
    learning_rate=1e-3,
    anneal_learning_rate=True,
    entropy_coef=0.01,
)

acrobot = cartpole.replace(env="Acrobot-v1", total_steps=999_424)

pendulum = Config(
    env="Pendulum-v1",
    total_steps=409_600,
    num_envs=16,
    epochs=10,
    minibatches=8,
    learning_rate=1e-3,
    anneal_learning_rate=True,
    gamma=0.95,
)

halfcheetah = Config(
    env="HalfCheetah-v5",
    total_steps=999_424,
    num_envs=8,
    rollout_steps=256,
    epochs=10,
    minibatches=16,
    learning_rate=5e-4,
    anneal_learning_rate=True,
    gamma=0.98,
    gae_lambda=0.92,
    initial_log_std=-1.0,
    network=MLP((128, 128), "silu"),
)

hopper = halfcheetah.replace(env="Hopper-v5", gamma=0.99, gae_lambda=0.95)

walker2d = hopper.replace(env="Walker2d-v5")

lunarlander = Config(
    env="LunarLander-v3",
    total_steps=999_424,
    num_envs=16,
    rollout_steps=256,
    epochs=8,
    minibatches=8,
    learning_rate=1e-3,
    anneal_learning_rate=True,
    gamma=0.999,
    gae_lambda=0.98,
    entropy_coef=0.01,
)

breakout = Config(
    env="gymnax:Breakout-MinAtar",
    total_steps=9_994_240,
    num_envs=64,
    minibatches=8,
    learning_rate=5e-3,
    anneal_learning_rate=True,
    entropy_coef=0.01,
    network=CNN((64, 64), convolutions=()),
)

# The Atari settings of Schulman et al. 2017, with CleanRL's four epochs.
pong = Config(
    env="envpool:Pong-v5",
    total_steps=9_999_360,
    learning_rate=2.5e-4,
    anneal_learning_rate=True,
    clip=0.1,
    entropy_coef=0.01,
    normalize_rewards=False,
    network=CNN(),
    shared_trunk=True,
)

cartpole_balance = Config(
    env="playground:CartpoleBalance",
    total_steps=999_424,
    num_envs=32,
    epochs=8,
    minibatches=8,
    learning_rate=1e-3,
    anneal_learning_rate=True,
    initial_log_std=-0.5,
)

# rsl_rl's settings for legged robots, as mjlab's velocity tasks have them. It needs an env.
locomotion = Config(
    env="",
    total_steps=1_500 * 4_096 * 24,
    num_envs=4_096,
    rollout_steps=24,
    stagger_steps=1_000,
    epochs=5,
    learning_rate=1e-3,
    desired_kl=0.01,
    max_grad_norm=1.0,
    value_clip=0.2,
    value_coef=1.0,
    entropy_coef=0.01,
    normalize_rewards=False,
    network=MLP((512, 256, 128), "elu"),
)

recall = Config(
    env="Recall-v0",
    total_steps=204_800,
    num_envs=32,
    rollout_steps=32,
    learning_rate=3e-3,
    anneal_learning_rate=True,
    entropy_coef=0.01,
    network=GRU(32, MLP((32,))),
)

spread = Config(
    env="jaxmarl:MPE_simple_spread_v3",
    agent_groups="spaces",
    total_steps=10_000_000,
    num_envs=128,
    rollout_steps=25,
    epochs=2,
    learning_rate=3e-3,
    anneal_learning_rate=True,
    gamma=0.9,
    gae_lambda=0.5,
    entropy_coef=0.01,
    network=MLP((64, 64), "relu"),
)
