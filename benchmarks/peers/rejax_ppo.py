"""A control workload on rejax, which compiles a whole run, here without its evaluations."""

import time

import jax
import numpy as np
import rejax

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument


def train(work, members=None, after_compiling=lambda: None):
    """Returns when it started, and when its iterations ended if they took equal times."""
    start = time.time()
    algorithm = rejax.PPO.create(
        env=work.env,
        num_envs=work.envs,
        num_steps=work.rollout_steps,
        num_epochs=work.epochs,
        num_minibatches=work.minibatches,
        learning_rate=work.learning_rate,
        gamma=work.gamma,
        gae_lambda=work.gae_lambda,
        ent_coef=0.0,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": work.hidden},
        total_timesteps=work.iterations * work.steps,
        eval_freq=work.iterations * work.steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    key, function = jax.random.PRNGKey(work.seed), algorithm.train
    if members:
        key, function = jax.random.split(key, members), jax.vmap(function)
    run = jax.jit(function).lower(key).compile()
    after_compiling()
    compiled = time.time()
    state, _ = jax.block_until_ready(run(key))
    ends = np.linspace(compiled, time.time(), work.iterations + 1)[1:]
    assert np.all(state.global_step == work.iterations * work.steps)
    return start, ends


if __name__ == "__main__":
    work, setting = from_argument()
    report(*train(work, setting.get("members")), ["rejax", "gymnax", "jax"])
