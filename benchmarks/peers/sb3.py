"""A control workload on Stable-Baselines3, or on SBX, which has the same interface."""

import importlib
import time

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument


def train(work, setting):
    """Returns the start, the ends and the returns, as `report` takes them."""
    on_jax = setting.get("library") == "sbx"
    library = importlib.import_module("sbx" if on_jax else "stable_baselines3")
    torch.set_num_threads(setting.get("torch_threads", 1))
    start = time.time()
    # With any other start method, each process would import torch again.
    in_processes = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    model = library.PPO(
        "MlpPolicy",
        make_vec_env(work.env, work.envs, **(in_processes if setting.get("subprocesses") else {})),
        n_steps=work.rollout_steps,
        batch_size=work.steps // work.minibatches,
        n_epochs=work.epochs,
        learning_rate=work.learning_rate,
        gamma=work.gamma,
        gae_lambda=work.gae_lambda,
        policy_kwargs={"net_arch": work.hidden, "log_std_init": work.initial_log_std},
        seed=work.seed,
        device=setting.get("device", "cpu"),
        **({} if on_jax else {"stats_window_size": work.steps}),
    )
    ends, returns = [], []
    for _ in range(work.iterations):
        model.learn(work.steps, reset_num_timesteps=False)
        ends.append(time.time())
        episodes = model.ep_info_buffer
        returns.append([float(sum(episode["r"] for episode in episodes)), len(episodes)])
        episodes.clear()
    model.env.close()
    return start, ends, returns


if __name__ == "__main__":
    work, setting = from_argument()
    start, ends, returns = train(work, setting)
    on_jax = setting.get("library") == "sbx"
    packages = ["sbx-rl", "jax"] if on_jax else ["stable-baselines3", "torch"]
    report(start, ends, [*packages, "gymnasium"], returns)
