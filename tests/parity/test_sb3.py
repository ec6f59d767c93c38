"""One batch, the same weights: Stable-Baselines3's own `train` against our learner."""

import gymnasium
import jax
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import jaxppo
from jaxppo.types import Trajectory

ENVS, TIME = 4, 64
TASKS = {
    "discrete": lambda: gymnasium.make("CartPole-v1", max_episode_steps=15),
    "continuous": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=15),
}


class Recorder(BaseCallback):
    """Keeps what the envs returned, before Stable-Baselines3 folds time limits into rewards."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        infos, shown = self.locals["infos"], self.locals["new_obs"]
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        pairs = zip(infos, shown, strict=True)
        true_next = np.array([info.get("terminal_observation", x) for info, x in pairs])
        terminated = self.locals["dones"] & ~truncated
        self.steps.append((self.locals["rewards"].copy(), true_next, terminated, truncated))
        return True


def in_our_layout(policy, read):
    def branch(trunk, head):
        encoder = {}
        for index, layer in enumerate(trunk[::2]):
            encoder[f"layers/{index}/kernel"] = read(layer.weight).T
            encoder[f"layers/{index}/bias"] = read(layer.bias)
        return {"encoder": encoder, "head": {"kernel": read(head.weight), "bias": read(head.bias)}}

    params = {
        "actor": branch(policy.mlp_extractor.policy_net, policy.action_net),
        "critic": branch(policy.mlp_extractor.value_net, policy.value_net),
    }
    if hasattr(policy, "log_std"):
        params["actor"]["head"]["log_std"] = read(policy.log_std)
    return params


@pytest.mark.parametrize("task", TASKS)
def test_advantages_loss_and_gradients(task):
    peer = PPO(
        "MlpPolicy",
        make_vec_env(TASKS[task], ENVS, seed=0),
        n_steps=TIME,
        batch_size=ENVS * TIME,
        n_epochs=1,
        ent_coef=0.01,
        max_grad_norm=1e9,
        learning_rate=0.0,
        seed=0,
        device="cpu",
    )
    recorder = Recorder()
    peer.learn(ENVS * TIME, recorder)
    buffer = peer.rollout_buffer
    columns = zip(*recorder.steps, strict=True)
    reward, true_next, terminated, truncated = (np.stack(x, axis=1) for x in columns)
    assert truncated.any()
    assert terminated.any() or task == "continuous"

    def rows(flat):
        return flat.reshape(ENVS, TIME, *flat.shape[1:])

    config = jaxppo.Config(
        env=TASKS[task], num_envs=ENVS, entropy_coef=0.01, normalize_observations=False
    )
    with config.build() as ours:
        learner, variables = ours.learner, ours.new_variables(jax.random.key(0))

    def with_peers_weights():
        params = in_our_layout(peer.policy, lambda x: x.detach().numpy().copy())
        return variables.replace(params=params)

    action = rows(buffer.actions)
    trajectory = Trajectory(
        observation=rows(buffer.observations),
        action=action[..., 0].astype(int) if task == "discrete" else action,
        log_prob=rows(buffer.log_probs)[..., 0],
        value=None,
        reward=reward,
        next_value=None,
        terminated=terminated,
        truncated=truncated,
        mask=np.ones_like(terminated),
    )
    value, next_value = (
        learner.policy.evaluate(with_peers_weights(), trajectory.replace(observation=x)).value
        for x in (trajectory.observation, true_next)
    )
    trajectory = trajectory.replace(value=value, next_value=next_value)
    advantage = jaxppo.gae(reward, value, next_value, terminated, truncated)
    np.testing.assert_allclose(advantage, rows(buffer.advantages)[..., 0], rtol=1e-5, atol=1e-4)

    # Move the policy, so that the clip bites on part of the batch.
    with torch.no_grad():
        for parameter in peer.policy.parameters():
            parameter += (0.12 if task == "discrete" else 0.04) * torch.randn_like(parameter)
    peer.train()
    theirs = peer.logger.name_to_value
    assert 0.05 < theirs["train/clip_fraction"] < 0.95
    gradient, metrics = learner.gradient(with_peers_weights(), learner.prepare(trajectory))
    names = {
        "loss/total": "loss",
        "loss/policy": "policy_gradient_loss",
        "loss/value": "value_loss",
        "loss/entropy": "entropy_loss",
        "policy/kl": "approx_kl",
        "policy/clip_fraction": "clip_fraction",
    }
    for our_name, their_name in names.items():
        assert metrics[our_name] == pytest.approx(theirs[f"train/{their_name}"], rel=1e-4, abs=1e-6)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max()),
        gradient,
        in_our_layout(peer.policy, lambda x: x.grad.numpy()),
    )
