"""A PyTorch env behind rsl_rl's `VecEnv`, on the card, and the timings of both sides in it."""

import time

import numpy as np
import torch

from benchmarks.accelerator import findings, sizes, torch_tools
from benchmarks.peers import rsl_rl_settings

_JOINTS, _NOISE, _STEP_SECONDS = 12, 0.01, 0.1


class Joints:
    """Damped joints that must reach a pose. Only the critic is told their masses.

    Like a simulator, it keeps its state in a few tensors, and writes over what it has given.
    """

    num_actions, max_episode_length = _JOINTS, 48

    def __init__(self, num_envs, device, groups=dict, record=False):
        self.num_envs, self.device, self.cfg, self._groups = num_envs, device, {}, groups
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._state = self._drawn()
        self._seen = self._state[:, : 3 * _JOINTS].clone()
        self._reward = torch.zeros(num_envs, device=device)
        self.record = [] if record else None

    def _drawn(self):
        """Positions, velocities, goals and masses."""
        state = torch.rand(self.num_envs, 4, _JOINTS, device=self.device) * 2 - 1
        state[:, 3] = 1 + state[:, 3] / 2
        return state.flatten(1)

    def get_observations(self):
        return self._groups({"policy": self._seen, "critic": self._state})

    def step(self, actions):
        if self.record is not None:
            self.record.append((self._seen.clone(), actions.clone()))
        position, velocity, goal, mass = self._state.chunk(4, 1)
        velocity += _STEP_SECONDS * (4 * (actions.clamp_(-2, 2) - position) / mass - 2 * velocity)
        position += _STEP_SECONDS * velocity
        error = (position - goal).square().mean(1)
        self._reward.copy_(torch.exp(-4 * error))
        self.episode_length_buf += 1
        ended = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf.masked_fill_(ended, 0)
        self._state.copy_(torch.where(ended[:, None], self._drawn(), self._state))
        self._seen.normal_(0, _NOISE).add_(self._state[:, : 3 * _JOINTS])
        extras = {"time_outs": ended, "log": {"/error": error.mean()}}
        return self.get_observations(), self._reward, ended.long(), extras


def settings_of(work):
    """rsl_rl's usual ones for legged robots."""
    model = {"class_name": "MLPModel", "hidden_dims": work.hidden, "activation": "elu"}
    model["obs_normalization"] = True
    gaussian = {"class_name": "GaussianDistribution", "init_std": 1.0}
    return {
        "num_steps_per_env": work.rollout_steps,
        "save_interval": 1000,
        "logger": "tensorboard",
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": gaussian},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": work.epochs,
            "num_mini_batches": work.minibatches,
            "learning_rate": work.learning_rate,
            "schedule": "adaptive",
            "desired_kl": 0.01,
            "gamma": work.gamma,
            "lam": work.gae_lambda,
            "clip_param": 0.2,
            "use_clipped_value_loss": True,
            "value_loss_coef": 1.0,
            "entropy_coef": 0.01,
            "max_grad_norm": 1.0,
        },
    }


def _time(work, env, train):
    """An iteration ends as the next one's first step begins, so `train` runs one more."""
    times, step, steps = [], env.step, work.rollout_steps

    def timed(actions):
        if len(times) == 2 * steps:  # All has been compiled by now.
            findings.wait_for_turn()
        times.append(time.perf_counter())
        return step(actions)

    env.step, start = timed, time.perf_counter()
    result = train(env, settings_of(work), work.iterations + 1, work.seed)
    whole, ends = time.perf_counter() - start, np.array(times[steps::steps]) - start
    last = float(env._reward.mean()) * env.max_episode_length
    findings.timing(ends, whole - (ends[-1] - ends[-2]), work.steps, last)
    return result


def rsl_rl(workload):
    from tensordict import TensorDict

    work = sizes.of(workload)
    env = Joints(work.envs, torch_tools.open_device(), lambda x: TensorDict(x, [work.envs]))
    _time(work, env, rsl_rl_settings.with_rsl_rl)


def ours(workload):
    import jax

    from benchmarks.accelerator import expect
    from jaxppo import train

    work, device = sizes.of(workload), torch_tools.open_device()
    findings.at_most("a rollout is what the env saw (its gap)", _gap(work, device), 0)
    env = Joints(work.envs, device)
    result = _time(work, env, lambda *given: train(rsl_rl_settings.jaxppo_config(*given)))
    expect.trained(result)
    if findings.on_card():
        # Not the first, in which all episodes have just begun.
        early, last = result.history["env/error"][[3, -1]]
        findings.check("the env's error falls", last < early, f"{early:.2g} to {last:.2g}")
        stats = jax.devices()[0].memory_stats()
        share = stats["pool_bytes"] / stats["bytes_limit"]
        findings.at_most("JAX's memory, as a share of what it may take", share, 0.5)


def _gap(work, device):
    """A copy that ran out of order would hold an earlier or a later step's numbers."""
    import jax

    env = Joints(work.envs, device, record=True)
    with rsl_rl_settings.jaxppo_config(env, settings_of(work), 1, work.seed).build() as task:
        _, rollout, _ = task.collect(task.init(jax.random.key(0)))
    theirs = [torch.stack(x, 1).cpu().numpy() for x in zip(*env.record, strict=True)]
    kept = rollout.observation["policy"], rollout.action
    return max(np.abs(x - y).max() for x, y in zip(kept, theirs, strict=True))
