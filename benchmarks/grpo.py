"""Times GRPO on jaxppo and on the newest TRL, in turn.

python -m benchmarks.grpo [WORKLOAD ...] [--repeats N]
"""

import dataclasses
import itertools
import operator
import statistics
import sys

from benchmarks import results, sides
from benchmarks.sides import NEWEST_TRL, OURS
from benchmarks.tables import number, table
from benchmarks.workloads import GRPO_WORKLOADS

_TRIAL = {"seed": 100, "iterations": 1}


def measure(names, repeats):
    machine, entries = sides.machine(), []
    on_gpu = machine["platform"] == "gpu"
    for name in names or GRPO_WORKLOADS:
        work = GRPO_WORKLOADS[name]
        trials = [trial(work, on_gpu, setting) for setting in NEWEST_TRL.settings(on_gpu)]
        best = min(trials, key=lambda run: run["seconds"])["setting"]
        ours, theirs = [], []
        for seed in range(repeats):
            ours.append(one_run(OURS, dataclasses.replace(work, seed=seed), on_gpu, {}))
            theirs.append(one_run(NEWEST_TRL, dataclasses.replace(work, seed=seed), on_gpu, best))
        entries.append({"workload": name, "jaxppo": ours, "TRL": theirs, "trials": trials})
    return {"machine": machine, "entries": entries}


def trial(work, on_gpu, setting):
    """TRL compiles nothing, so one iteration tells its settings apart."""
    report = sides.run(NEWEST_TRL, dataclasses.replace(work, **_TRIAL), on_gpu, **setting)
    print(NEWEST_TRL.name, setting, seconds := report["ends"][0] - report["start"], file=sys.stderr)
    return {"seconds": seconds, "setting": setting}


def one_run(side, work, on_gpu, setting):
    """The first iteration counts only for the whole process."""
    report = sides.run(side, work, on_gpu, **setting)
    seconds = [after - before for before, after in itertools.pairwise(report["ends"])]
    run = {
        "seconds": statistics.median(seconds),
        "tokens_per_second": statistics.median(
            map(operator.truediv, report["tokens"][1:], seconds)
        ),
        "length": statistics.fmean(report["tokens"][1:]) / work.batch_size,
        "real_share": statistics.fmean(report["real_shares"]),
        "whole_seconds": report["whole"],
        "peak_mb": report["peak_mb"],
        "setting": setting,
    }
    print(side.name, run, file=sys.stderr)
    return run | {"versions": report["versions"]}


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def tables(record):
    rows, chosen, versions = [], [], set()
    for entry in record["entries"]:
        for side in ("jaxppo", "TRL"):
            runs, seconds = entry[side], sorted(run["seconds"] for run in entry[side])
            speed_up = median(entry["TRL"], "seconds") / median(runs, "seconds")
            versions |= {f"{name} {version}" for name, version in runs[0]["versions"].items()}
            rows.append(
                [
                    f"`{entry['workload']}`" if side == "jaxppo" else "",
                    side,
                    f"{median(runs, 'seconds'):.1f} ({seconds[0]:.1f} to {seconds[-1]:.1f})",
                    f"{speed_up:.2f}x" if side == "jaxppo" else "",
                    *(f"{median(runs, x):.1f}" for x in ("tokens_per_second", "length")),
                    f"{median(runs, 'real_share'):.0%}",
                    *(number(median(runs, x)) for x in ("whole_seconds", "peak_mb")),
                ]
            )
        batching = entry["TRL"][0]["setting"]["continuous_batching"]
        chosen.append(f"{'on' if batching else 'off'} for `{entry['workload']}`")
    header = ["Workload", "Library", "Iteration, s", "Speed-up", "Tokens/s", "Mean length"]
    yield table([*header, "Useful work", "Process, s", "Peak MB"], rows, labels=2)
    yield (
        f"Medians of {len(runs)} runs on {results.hardware(record['machine'])}, with "
        f"{', '.join(sorted(versions))}. TRL's continuous batching is {' and '.join(chosen)}, "
        "whichever was faster on another seed."
    )


if __name__ == "__main__":
    flags = results.flags_with_workloads(__doc__, GRPO_WORKLOADS)
    results.deliver("grpo", flags, lambda: measure(flags.workloads, flags.repeats), tables)
