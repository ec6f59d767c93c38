"""Stable-Baselines3's PPO at its defaults, with `VecNormalize`."""

import time

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument


def normalized(count, seed, **options):
    envs = make_vec_env(work.env, count, seed)
    return VecNormalize(envs, norm_obs=isinstance(envs.observation_space, Box), **options)


work, _ = from_argument()
torch.set_num_threads(1)
start = time.time()
model = PPO("MlpPolicy", normalized(1, work.seed), seed=work.seed, device="cpu")
model.learn(work.steps)
end = time.time()
scoring = normalized(work.episodes, work.scoring_seed + work.seed, training=False)
sync_envs_normalization(model.env, scoring)
# Both means are of the env's own rewards, which its Monitor sees before they are normalised.
greedy, _ = evaluate_policy(model, scoring, work.episodes)
training = np.mean([episode["r"] for episode in model.ep_info_buffer])
scores = {"greedy": float(greedy), "training": float(training), "steps": model.num_timesteps}
report(start, [end], ["stable-baselines3", "torch", "gymnasium"], **scores)
