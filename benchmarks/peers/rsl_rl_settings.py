"""Trains in a VecEnv with rsl_rl or with jaxppo, from one config in rsl_rl's form.

Both write their logs and checkpoints into the working folder, and return their greedy policy.
"""

import copy
import math

import torch


def with_rsl_rl(env, settings, iterations, seed):
    from rsl_rl.runners import OnPolicyRunner

    torch.manual_seed(seed)
    runner = OnPolicyRunner(env, copy.deepcopy(settings), "run", str(env.device))
    runner.learn(iterations, init_at_random_ep_len=True)
    return runner.get_inference_policy()


def jaxppo_config(env, settings, iterations, seed):
    import jaxppo

    ppo, actor = settings["algorithm"], settings["actor"]
    assert settings["critic"]["hidden_dims"] == actor["hidden_dims"]
    return jaxppo.Config(
        env=jaxppo.envs.RslRl(env, settings["obs_groups"]),
        total_steps=iterations * env.num_envs * settings["num_steps_per_env"],
        rollout_steps=settings["num_steps_per_env"],
        stagger_steps=env.max_episode_length,
        network=jaxppo.networks.MLP(tuple(actor["hidden_dims"]), actor["activation"]),
        initial_log_std=math.log(actor["distribution_cfg"]["init_std"]),
        normalize_observations=actor["obs_normalization"],
        normalize_rewards=False,
        epochs=ppo["num_learning_epochs"],
        minibatches=ppo["num_mini_batches"],
        learning_rate=ppo["learning_rate"],
        desired_kl=ppo["desired_kl"] if ppo["schedule"] == "adaptive" else None,
        target_kl=None,
        gamma=ppo["gamma"],
        gae_lambda=ppo["lam"],
        clip=ppo["clip_param"],
        value_clip=ppo["clip_param"] if ppo["use_clipped_value_loss"] else None,
        value_coef=ppo["value_loss_coef"],
        entropy_coef=ppo["entropy_coef"],
        max_grad_norm=ppo["max_grad_norm"],
        checkpoint_every=settings["save_interval"],
        seed=seed,
        devices=1,
        run_dir="run",
    )


def with_jaxppo(env, settings, iterations, seed):
    import jaxppo

    agent = jaxppo.train(jaxppo_config(env, settings, iterations, seed)).agent

    def policy(observations):
        groups = {
            name: observations[name].cpu().numpy() for name in settings["obs_groups"]["actor"]
        }
        return torch.tensor(agent.act(groups), device=env.device)

    return policy
