"""A workload on jaxppo, through `train`, with its logs and checkpoints on as usual."""

import math
import time

import numpy as np

from benchmarks.peers.report import report
from benchmarks.workloads import GRPO, RLHF, Control, Supervised, distinct_words, from_argument
from jaxppo import Config, networks, sweep, train


def control(work, prefix=""):
    same_name = "rollout_steps", "epochs", "minibatches", "learning_rate", "gamma", "gae_lambda"
    return Config(
        **{name: getattr(work, name) for name in (*same_name, "seed")},
        # Peers count it in the env's units, and jaxppo in those of the action's bounds.
        initial_log_std=work.initial_log_std - math.log(2 if work.env == "Pendulum-v1" else 1),
        env=prefix + work.env,
        num_envs=work.envs,
        total_steps=work.iterations * work.steps,
        network=networks.MLP(tuple(work.hidden)),
        normalize_observations=False,
        normalize_rewards=False,
        target_kl=None,
    )


def rlhf(work):
    from jaxppo import lm

    same_name = "model", "prompts", "batch_size", "epochs", "minibatches", "iterations"
    return lm.RLHFConfig(
        **{name: getattr(work, name) for name in (*same_name, "learning_rate", "kl_coef")},
        reward=lm.RewardModel(work.reward_model, "POSITIVE"),
        max_new_tokens=work.new_tokens,
        ignore_eos=True,
        value_clip=0.2,  # TRL's default.
        target_kl=None,
    )


def grpo(work):
    from jaxppo import lm

    same_name = "model", "batch_size", "group_size", "micro_batches", "iterations", "seed"
    return lm.RLHFConfig(
        **{name: getattr(work, name) for name in (*same_name, "learning_rate", "kl_coef")},
        prompts=work.chats(),
        reward=distinct_words,
        algorithm="grpo",
        max_new_tokens=work.new_tokens,
        epochs=1,
        minibatches=1,
        checkpoint_every=work.iterations,  # TRL saves none.
        target_kl=None,
    )


def supervised(work):
    from jaxppo import lm

    same_name = "model", "batch_size", "learning_rate", "seed"
    return lm.STAGES[work.stage](
        **{name: getattr(work, name) for name in same_name},
        data=work.rows(),
        checkpoint_every=work.iterations,  # TRL saves none.
    )


def main(work, prefix="", members=None, **fields):
    configs = {
        Control: lambda work: control(work, prefix),
        RLHF: rlhf,
        GRPO: grpo,
        Supervised: supervised,
    }
    config = configs[type(work)](work).replace(quiet=True, **fields)
    # The last iteration of such a run collects nothing, so one more is run, and is not timed.
    if fields.get("async_rollouts"):
        config = config.replace(total_steps=config.total_steps + work.steps)
    packages = ["jax", *["gymnax"] * (prefix == "gymnax:")]
    start = time.time()
    if members:
        sweep(config, {"seed": range(members)})
        return report(start, [time.time()], packages)
    result = train(config)
    # A run opens its logs as the first iteration ends. A callback would change the run's pace.
    history, first_end = result.history, (result.run_dir / "tensorboard").stat().st_mtime
    ends = history["time/seconds"] - history["time/seconds"][0] + first_end
    ends = ends[: work.iterations]
    if isinstance(work, Supervised):
        return report(start, ends, packages, losses=history["loss/total"].tolist())
    counts = history["episode/count"]
    returns = np.stack([np.nan_to_num(history["episode/return"]) * counts, counts], axis=1)
    more = {}
    if isinstance(work, GRPO):
        more["tokens"] = (history["episode/length"] * counts).tolist()
        more["real_shares"] = history["update/real_token_share"].tolist()
    return report(start, ends, packages, returns.tolist(), **more)


if __name__ == "__main__":
    work, setting = from_argument()
    main(work, **setting)
