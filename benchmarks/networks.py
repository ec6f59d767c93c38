"""Whether bfloat16 learns as well as float32, and a MinGRU as well as a GRU.

python -m benchmarks.networks [TASK ...]
"""

import statistics

from benchmarks import results, scoring, sides
from benchmarks.tables import score, table
from jaxppo import networks, presets

SEEDS, EPISODES = 5, 100
MORE_SEEDS = {"acrobot": 15, "pendulum": 15}  # Five left a doubt.
DTYPES = {name: {"dtype": name} for name in ("float32", "bfloat16")}
MIN_GRU = {"network": networks.MinGRU(32, presets.recall.network.encoder)}


def auto(env):
    """A tenth of its budget, so that a slower learner would show."""
    return lambda: presets.auto(env, total_steps=102_400, num_envs=16, rollout_steps=128)


# Each task's config, and the fields of each side.
TASKS = {
    "recall": (lambda: presets.recall, {f"MinGRU, {x}": MIN_GRU | DTYPES[x] for x in DTYPES}),
    "auto-CartPole": (auto("CartPole-v1"), DTYPES),
    "auto-Acrobot": (auto("Acrobot-v1"), DTYPES),
    "auto-Pendulum": (auto("Pendulum-v1"), DTYPES),
    "cartpole": (lambda: presets.cartpole, DTYPES),
    "acrobot": (lambda: presets.acrobot, DTYPES),
    "pendulum": (lambda: presets.pendulum, DTYPES),
}


def measure(names):
    def seeds(name, config):
        count = MORE_SEEDS.get(name, SEEDS)
        return [scoring.outcome(config.replace(seed=x), EPISODES) for x in range(count)]

    runs = {}
    for name in names:
        config, variants = TASKS[name]
        runs[name] = {side: seeds(name, config().replace(**x)) for side, x in variants.items()}
    return {"machine": sides.machine(), "runs": runs}


def tables(record):
    def mean_and_error(runs, kind):
        scores = [run[kind] for run in runs]
        error = statistics.stdev(scores) / len(scores) ** 0.5
        return f"{score(statistics.fmean(scores))} ± {error:.2g}"

    rows = [
        [
            *(f"`{name}`", side, f"{runs[0]['steps']:,}", len(runs)),
            *(mean_and_error(runs, kind) for kind in ("greedy", "training")),
        ]
        for name, by_side in record["runs"].items()
        for side, runs in by_side.items()
    ]
    yield table(["Task", "With", "Steps", "Seeds", "Greedy", "In training"], rows, labels=2)
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "TASK", TASKS)
    results.deliver("networks", flags, lambda: measure(flags.names), tables)
