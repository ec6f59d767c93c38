"""One of mjlab's tasks on a CPU, with its own settings for rsl_rl, on rsl_rl or on jaxppo."""

import dataclasses
import os
import statistics
import time

import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

from benchmarks.peers import rsl_rl_settings
from benchmarks.peers.report import report
from benchmarks.workloads import from_argument

_SCORING_SEED = 1_000_000


class Timed(RslRlVecEnvWrapper):
    """Notes when each step began and ended, and its mean reward."""

    def __init__(self, env, clip_actions=None):
        super().__init__(env, clip_actions)
        self._spans, self._rewards = [], []

    def step(self, actions):
        begin = time.time()
        results = super().step(actions)
        self._rewards.append(float(results[1].mean()))
        self._spans.append((begin, time.time()))
        return results


def make(task, envs, seed):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs, cfg.seed = envs, seed
    return Timed(ManagerBasedRlEnv(cfg, device="cpu"), load_rl_cfg(task).clip_actions)


def settings_of(task):
    settings = dataclasses.asdict(load_rl_cfg(task)) | {"logger": "tensorboard"}
    for role in ("actor", "critic"):  # The rest are for other models than an MLP.
        own = "class_name", "hidden_dims", "activation", "obs_normalization", "distribution_cfg"
        settings[role] = {name: settings[role][name] for name in own}
    return settings


@torch.inference_mode()
def score(env, policy):
    """Returns the mean return of one episode in each env, from the same states for all sides."""
    env.seed(_SCORING_SEED)
    observations, _ = env.reset()
    returns, going = torch.zeros(env.num_envs), torch.ones(env.num_envs, dtype=torch.bool)
    while going.any():
        observations, rewards, dones, _ = env.step(policy(observations))
        returns += rewards * going
        going &= dones == 0
    return float(returns.mean())


def main(work, library, torch_threads, cache=None):
    torch.set_num_threads(torch_threads)
    env, settings = make(work.env, work.envs, work.seed), settings_of(work.env)
    packages = ["mjlab", "torch", "jax" if library == "jaxppo" else "rsl-rl-lib"]
    if library == "jaxppo":  # No side's time includes its imports.
        os.environ.update(JAX_ENABLE_COMPILATION_CACHE="true", XDG_CACHE_HOME=cache)
        from jaxppo import Config, train  # noqa: F401
    start = time.time()
    policy = getattr(rsl_rl_settings, f"with_{library}")(env, settings, work.iterations, work.seed)
    seconds, steps = time.time() - start, settings["num_steps_per_env"]
    spans = torch.tensor(env._spans, dtype=torch.float64).reshape(work.iterations, steps, 2)
    simulated = spans.diff().sum((1, 2)).tolist()
    trained = statistics.fmean(env._rewards) * env.max_episode_length
    more = {"seconds": seconds, "simulated": simulated, "training_return": trained}
    more["return"] = score(env, policy)
    report(start, spans[:, -1, 1].tolist(), packages, **more)


if __name__ == "__main__":
    work, setting = from_argument()
    main(work, **setting)
