"""What the presets for envs score.

python -m benchmarks.returns [PRESET ...]
"""

import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.tables import score, table

# Each preset's seeds, its scoring episodes for each, and what others have published.
PRESETS = {
    "cartpole": (5, 100, "CleanRL 490"),
    "acrobot": (5, 100, "CleanRL -86, Zoo -74"),
    "pendulum": (5, 100, "Zoo -172"),
    "lunarlander": (3, 100, ""),
    "halfcheetah": (5, 32, "CleanRL 1,443, Zoo 5,819"),
    "hopper": (5, 32, "CleanRL 2,383, Zoo 2,410"),
    "walker2d": (5, 32, "CleanRL 2,288, Zoo 3,479"),
    "recall": (5, 100, "chance is 0.25"),
    "breakout": (3, 100, "gymnax 28, PureJaxRL about 40"),
    "cartpole_balance": (1, 32, "at most 1,000"),
    "spread": (8, 100, ""),
}


def measure(names):
    runs = {}
    for name in names:
        preset, (seeds, episodes, _) = getattr(jaxppo.presets, name), PRESETS[name]
        runs[name] = [scoring.outcome(preset.replace(seed=x), episodes) for x in range(seeds)]
    return {"machine": sides.machine(), "runs": runs}


def tables(record):
    rows = [
        [
            f"`{name}`",
            f"{runs[0]['steps']:,}",
            score(statistics.fmean(run["greedy"] for run in runs)),
            "; ".join(score(run["greedy"]) for run in runs),
            score(statistics.fmean(run["training"] for run in runs)),
            PRESETS[name][2],
        ]
        for name, runs in record["runs"].items()
    ]
    yield table(["Preset", "Steps", "Greedy", "Each seed", "In training", "Published"], rows)
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "PRESET", PRESETS)
    results.deliver("returns", flags, lambda: measure(flags.names), tables)
