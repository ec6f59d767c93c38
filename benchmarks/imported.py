"""Whether a Stable-Baselines3 policy trains on in jaxppo without first getting worse.

make parity
.venv-parity/bin/pip install "gymnasium[mujoco]"
.venv-parity/bin/python -m benchmarks.imported
"""

import tempfile

import numpy as np

import jaxppo
from benchmarks import results, sides
from benchmarks.tables import score, table

SEEDS, ITERATIONS, ENVS, ROLLOUT, MINIBATCHES = (100, 200, 300), 5, 8, 256, 16
# The steps of training there, the episodes of each evaluation, and settings that both sides take.
TASKS = {
    "Pendulum-v1": (61_440, 512, {"gamma": 0.9, "learning_rate": 1e-3}),
    "HalfCheetah-v5": (153_600, 16, {}),
}
SIZES = {"num_envs": ENVS, "rollout_steps": ROLLOUT, "epochs": 10, "minibatches": MINIBATCHES}


def one_seed(env, seed):
    """Returns the greedy return at the import, and after each further iteration."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    steps, episodes, shared = TASKS[env]

    def scored(agent):
        return jaxppo.evaluate(agent, env, episodes=episodes).mean_return

    def continued(agent, **fields):
        returns = [first]
        with tempfile.TemporaryDirectory() as folder:
            config = jaxppo.Config(env=env, init_from=agent, seed=seed, run_dir=folder, **fields)
            jaxppo.train(
                config.replace(
                    total_steps=ITERATIONS * ENVS * config.rollout_steps,
                    callbacks=[lambda progress: returns.append(scored(progress.agent))],
                    quiet=True,
                )
            )
        return returns

    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(env, ENVS, seed), gamma=shared.get("gamma", 0.99))
    sizes = {"n_steps": ROLLOUT, "batch_size": ENVS * ROLLOUT // MINIBATCHES}
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **sizes, **shared).learn(steps)
    first = scored(agent := jaxppo.from_sb3(model))
    there = [
        scored(jaxppo.from_sb3(model.learn(ENVS * ROLLOUT, reset_num_timesteps=False)))
        for _ in range(ITERATIONS)
    ]
    return {
        "Stable-Baselines3 itself": [first, *there],
        "jaxppo, the same settings": continued(agent, **SIZES, **shared),
        "jaxppo, its defaults": continued(agent),
    }


def measure():
    returns = {
        env: [results.remembered("imported", (env, x), lambda: one_seed(env, x)) for x in SEEDS]  # noqa: B023
        for env in TASKS
    }
    return {"machine": sides.machine(), "returns": returns}


def tables(record):
    rows = []
    for env, seeds in record["returns"].items():
        for side in seeds[0]:
            returns = np.array([x[side] for x in seeds])
            worst = (returns[:, 1:] - returns[:, :1]).min()
            rows.append([env, side, *map(score, returns.mean(0)), f"{worst:+.1f}"])
    after = [f"After {n + 1}" for n in range(ITERATIONS)]
    yield table(["Env", "Trained on by", "Imported", *after, "Worst change of any seed"], rows, 2)
    yield f"Means of {len(SEEDS)} seeds, on {record['machine']['processor']}."


if __name__ == "__main__":
    results.deliver("imported", results.parser(__doc__).parse_args(), measure, tables)
