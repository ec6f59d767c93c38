"""What `async_rollouts` costs in return, with the presets' settings on short budgets.

python -m benchmarks.lag [PRESET ...]
"""

import math
import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.tables import score, table

# Short, because any policy that learns at all reaches the top of the first three in the end.
STEPS = {"cartpole": 81_920, "acrobot": 81_920, "pendulum": 163_840, "halfcheetah": 204_800}
SEEDS = 5


def measure(names):
    runs = {}
    for name in names:
        preset = getattr(jaxppo.presets, name)
        config = preset.replace(env=f"gymnasium:{preset.env}", total_steps=STEPS[name])
        runs[preset.env] = [
            [scoring.outcome(config.replace(seed=x, async_rollouts=lags)) for x in range(SEEDS)]
            for lags in (False, True)
        ]
    return {"machine": sides.machine(), "runs": runs}


def tables(record):
    def mean_and_error(runs, kind):
        returns = [run[kind] for run in runs]
        error = statistics.stdev(returns) / math.sqrt(len(returns))
        return f"{score(statistics.fmean(returns))} ± {score(float(f'{error:.2g}'))}"

    rows = [
        [env, f"{both[0][0]['steps']:,}"]
        + [mean_and_error(runs, kind) for kind in ("greedy", "training") for runs in both]
        for env, both in record["runs"].items()
    ]
    yield table(["Env", "Steps", "Greedy", "With the lag", "In training", "With the lag"], rows)
    yield f"Means and standard errors of {SEEDS} seeds, on {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "PRESET", STEPS)
    results.deliver("lag", flags, lambda: measure(flags.names), tables)
