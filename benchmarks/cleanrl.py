"""`presets.auto` beside the returns that CleanRL has published, at the same number of steps.

python -m benchmarks.cleanrl [ENV ...]
"""

import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.auto import SEEDS
from benchmarks.tables import score, table
from benchmarks.workloads import HELD_OUT

# From its docs/benchmark/: returns in training, on the v4 MuJoCo envs.
PUBLISHED = {
    "Humanoid-v5": (999_424, 716),
    "InvertedPendulum-v5": (999_424, 963),
    "Pusher-v5": (999_424, -40),
    "Acrobot-v1": (499_712, -86),
    "CartPole-v1": (499_712, 490),
    "HalfCheetah-v5": (999_424, 1443),
    "Hopper-v5": (999_424, 2383),
    "Walker2d-v5": (999_424, 2288),
}


def measure(names):
    runs = {}
    for env in names:
        config = jaxppo.presets.auto(env, total_steps=PUBLISHED[env][0])
        runs[env] = [scoring.outcome(config.replace(seed=seed)) for seed in SEEDS]
    return {"machine": sides.machine(), "runs": runs}


def tables(record):
    rows = []
    for env, runs in record["runs"].items():
        scores = [run["training"] for run in runs]
        ours = f"{score(statistics.fmean(scores))} ({'; '.join(map(score, scores))})"
        held_out = "yes" if env in HELD_OUT else "no"
        rows.append([env, held_out, f"{runs[0]['steps']:,}", ours, score(PUBLISHED[env][1])])
    yield table(["Env", "Held out", "Steps", "`auto`, in training", "CleanRL"], rows, labels=2)
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "ENV", PUBLISHED)
    results.deliver("cleanrl", flags, lambda: measure(flags.names), tables)
