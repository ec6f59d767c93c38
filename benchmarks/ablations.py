"""Takes each of `presets.auto`'s choices back to its default, on the envs that it was tuned on.

python -m benchmarks.ablations [ENV ...]
"""

import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.tables import number, table
from jaxppo.networks import MLP

STEPS = {
    "Pendulum-v1": 102_400,
    "HalfCheetah-v5": 102_400,
    "LunarLanderContinuous-v3": 102_400,
    "Acrobot-v1": 51_200,
    "LunarLander-v3": 153_600,
    "FrozenLake8x8-v1": 102_400,
}
SEEDS = range(200, 203)
DEFAULTS = jaxppo.Config(env="")


def variants(auto):
    def without(*names):
        return auto.replace(**{name: getattr(DEFAULTS, name) for name in names})

    switched = auto.network.replace(layer_norm=not auto.network.layer_norm)
    return {
        "`auto`": auto,
        "Layer normalisation switched": auto.replace(network=switched),
        "tanh": auto.replace(network=auto.network.replace(activation="tanh")),
        "64 units": auto.replace(network=auto.network.replace(hidden=MLP().hidden)),
        "No annealing": without("anneal_learning_rate"),
        "4 x 4 gradient steps": without("epochs", "minibatches"),
        "Default rate": without("learning_rate"),
        "Noise switched, or no bonus": (
            without("entropy_coef")
            if auto.entropy_coef
            else auto.replace(initial_log_std=0.0 if auto.initial_log_std else -1.0)
        ),
        "All defaults": DEFAULTS.replace(env=auto.env, total_steps=auto.total_steps),
    }


def measure(names):
    scores = {}
    for env in names:
        for label, config in variants(jaxppo.presets.auto(env, total_steps=STEPS[env])).items():
            runs = [scoring.outcome(config.replace(seed=seed), episodes=1) for seed in SEEDS]
            scores.setdefault(label, {})[env] = [run["training"] for run in runs]
    return {"machine": sides.machine(), "scores": scores}


def tables(record):
    def cell(scores):
        error = statistics.stdev(scores) / len(scores) ** 0.5
        return f"{number(statistics.fmean(scores))} ± {number(float(f'{error:.2g}'))}"

    envs = list(record["scores"]["`auto`"])
    rows = [[label, *map(cell, by_env.values())] for label, by_env in record["scores"].items()]
    yield table(["", *envs], [["Steps", *(f"{STEPS[env]:,}" for env in envs)], *rows])
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "ENV", STEPS)
    results.deliver("ablations", flags, lambda: measure(flags.names), tables)
