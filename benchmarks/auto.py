"""`presets.auto` beside Stable-Baselines3's defaults, on envs that chose none of its settings.

python -m benchmarks.auto [ENV ...]
"""

import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.tables import score, table
from benchmarks.workloads import HELD_OUT, Untuned

SEEDS = range(3)


def of_peer(work):
    return results.remembered("sb3", work, lambda: sides.run(sides.UNTUNED_SB3, work))


def measure(names):
    envs = {}
    for env in names:
        config = jaxppo.presets.auto(env, total_steps=HELD_OUT[env])
        envs[env] = {
            sides.OURS.name: [scoring.outcome(config.replace(seed=seed)) for seed in SEEDS],
            sides.SB3.name: [of_peer(Untuned(env, HELD_OUT[env], seed)) for seed in SEEDS],
        }
    return {"machine": sides.machine(), "envs": envs}


def tables(record):
    rows = []
    for env, by_side in record["envs"].items():
        (steps,) = {run["steps"] for runs in by_side.values() for run in runs}
        scores = [[run["greedy"] for run in runs] for runs in by_side.values()]
        ours, theirs = scores
        cells = [f"{score(statistics.fmean(x))} ({'; '.join(map(score, x))})" for x in scores]
        leads = {"`auto`": min(ours) > max(theirs), sides.SB3.name: min(theirs) > max(ours)}
        ahead = next((side for side in leads if leads[side]), "neither")
        rows.append([env, f"{steps:,}", *cells, ahead])
    yield table(["Env", "Steps", "`auto`", sides.SB3.name, "Ahead"], rows)
    versions = ", ".join(f"{k} {v}" for k, v in by_side[sides.SB3.name][0]["versions"].items())
    yield f"On {record['machine']['processor']}, with {versions}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "ENV", HELD_OUT)
    results.deliver("auto", flags, lambda: measure(flags.names), tables)
