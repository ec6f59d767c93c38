"""What `async_rollouts` costs in return, with the presets' settings on short budgets.

python -m benchmarks.lag [PRESET ...]
"""

import math
import statistics

import jaxppo
from benchmarks import results, scoring, sides
from benchmarks.tables import score, table

# Each preset's steps and seeds. With more steps, any run would reach the top of the first three.
WORK = {
    "cartpole": (81_920, 5),
    "acrobot": (81_920, 15),
    "pendulum": (163_840, 5),
    "halfcheetah": (204_800, 5),
}


def measure(names):
    runs = {}
    for name in names:
        preset, (steps, seeds) = getattr(jaxppo.presets, name), WORK[name]
        config = preset.replace(env=f"gymnasium:{preset.env}", total_steps=steps)
        runs[preset.env] = [
            [scoring.outcome(config.replace(seed=x, async_rollouts=lags)) for x in range(seeds)]
            for lags in (False, True)
        ]
    return {"machine": sides.machine(), "runs": runs}


def tables(record):
    def mean_and_error(runs, kind):
        returns = [run[kind] for run in runs]
        error = statistics.stdev(returns) / math.sqrt(len(returns))
        return f"{score(statistics.fmean(returns))} ± {score(float(f'{error:.2g}'))}"

    rows = [
        [env, f"{both[0][0]['steps']:,}", len(both[0])]
        + [mean_and_error(runs, kind) for kind in ("greedy", "training") for runs in both]
        for env, both in record["runs"].items()
    ]
    header = ["Env", "Steps", "Seeds", "Greedy", "With the lag", "In training", "With the lag"]
    yield table(header, rows)
    yield f"Means and standard errors over the seeds, on {record['machine']['processor']}."


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "PRESET", WORK)
    results.deliver("lag", flags, lambda: measure(flags.names), tables)
