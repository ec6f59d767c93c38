"""A VecEnv against rsl_rl's own algorithm, and mjlab's CartPole from training to an export."""

import dataclasses
import warnings

import jax
import numpy as np
import onnx.reference
import pytest
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import jaxppo
from benchmarks.accelerator import sizes, torch_env
from benchmarks.peers import mjlab_task, rsl_rl_settings
from jaxppo.advantages import gae_targets
from jaxppo.envs import _tensors

TASK = "Mjlab-Cartpole-Balance"


@pytest.mark.parametrize("on_host", [True, False])
def test_advantages_across_time_outs_are_rsl_rls(on_host, monkeypatch):
    start = _tensors.Tensors.__init__
    monkeypatch.setattr(  # Without it, torch's tensors go straight to JAX, as on a card.
        _tensors.Tensors, "__init__", lambda x, y: start(x, y) or setattr(x, "on_host", on_host)
    )
    work = dataclasses.replace(sizes.of("vec-env"), envs=8, rollout_steps=60, hidden=(8,))
    env = torch_env.Joints(8, torch.device("cpu"), lambda x: TensorDict(x, [8]), record=True)
    settings = torch_env.settings_of(work)
    with rsl_rl_settings.jaxppo_config(env, settings, 1, 0).build() as task:
        _, rollout, _ = task.collect(task.init(jax.random.key(0)))
    seen, actions = (torch.stack(x, 1) for x in zip(*env.record, strict=True))
    np.testing.assert_array_equal(rollout.observation["policy"], seen)
    np.testing.assert_array_equal(rollout.action, actions)
    assert rollout.truncated.any(1).all()

    def at(x, time):
        return torch.tensor(np.asarray(x[:, time]))

    ppo, observations = OnPolicyRunner(env, settings).alg, env.get_observations()
    with torch.inference_mode():
        for time in range(work.rollout_steps):
            ppo.act(observations)
            ppo.transition.values, ended = (
                at(rollout.value, time)[:, None],
                at(rollout.truncated, time),
            )
            ppo.process_env_step(
                observations, at(rollout.reward, time), ended, {"time_outs": ended}
            )
        ppo.critic.forward = lambda _: at(rollout.next_value, -1)[:, None]
        ppo.compute_returns(observations)
    targets = gae_targets(work.gamma, work.gae_lambda)(rollout)[1]
    np.testing.assert_allclose(targets, ppo.storage.returns[..., 0].T, atol=1e-4)


def cartpole(weight=1.0):
    cfg = mjlab_task.load_env_cfg(TASK)
    cfg.scene.num_envs, cfg.episode_length_s, cfg.rewards["smooth_reward"].weight = 16, 0.5, weight
    return mjlab_task.RslRlVecEnvWrapper(mjlab_task.ManagerBasedRlEnv(cfg, device="cpu"))


def test_mjlabs_cartpole_trains_resumes_is_evaluated_and_exported():
    config = jaxppo.Config(
        env=cartpole(), rollout_steps=10, total_steps=320, stagger_steps=10, run_dir="run"
    )
    jaxppo.train(config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*changed")
        history = jaxppo.train(config.replace(env=cartpole(), total_steps=640)).history
    assert history["episode/length"].tolist() == [10] * 4
    # mjlab logs a reward for each second, as a mean over the steps in which episodes ended.
    theirs = history["env/Episode_Reward/smooth_reward"][-1] * 0.5
    assert history["episode/return"][-1] == pytest.approx(theirs, rel=0.1)
    with pytest.raises(ValueError, match=r"cfg\.rewards has changed"):
        jaxppo.train(config.replace(env=cartpole(2.0), total_steps=999))

    agent, env, generator = jaxppo.load("run"), config.env, torch.get_rng_state()
    scores = jaxppo.evaluate(agent, env, episodes=16)
    assert torch.equal(torch.get_rng_state(), generator)
    exported = onnx.reference.ReferenceEvaluator(str(jaxppo.export_onnx(agent, "policy.onnx")))

    def policy(groups):
        return torch.tensor(exported.run(None, {"observation.actor": groups["actor"].numpy()})[0])

    assert scores.mean_return == pytest.approx(mjlab_task.score(env, policy), rel=0.01)
