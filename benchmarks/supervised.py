"""Times fine-tuning and DPO on jaxppo and on the newest TRL, in turn, on the same batches.

python -m benchmarks.supervised [WORKLOAD ...] [--repeats N]
"""

import dataclasses
import statistics
import sys

from benchmarks import results, sides
from benchmarks.sides import OURS, SUPERVISED_TRL
from benchmarks.tables import number, table
from benchmarks.workloads import SUPERVISED_WORKLOADS
from jaxppo.lm.data import stream_indices

_TRIAL = {"seed": 100, "iterations": 2}
# The rows that TRL computes at once. One at a time, it computes no padding.
_SETTINGS = {
    "sft": [{"rows": 1}, *({"rows": n, "padding_free": True} for n in (2, 4, 8))],
    "dpo": [{"rows": 1}, {"rows": 2}],
}


def measure(names, repeats):
    machine, entries = sides.machine(), []
    on_gpu = machine["platform"] == "gpu"
    for name in names or SUPERVISED_WORKLOADS:
        work = SUPERVISED_WORKLOADS[name]
        trial, settings = (
            dataclasses.replace(work, **_TRIAL),
            _SETTINGS[name] + [{"rows": 8}] * on_gpu,
        )
        trials = [one_run(SUPERVISED_TRL, trial, on_gpu, setting) for setting in settings]
        best = min(trials, key=lambda run: run["seconds"])["setting"]
        ours, theirs = [], []
        for seed in range(repeats):
            ours.append(one_run(OURS, dataclasses.replace(work, seed=seed), on_gpu, {}))
            theirs.append(
                one_run(SUPERVISED_TRL, dataclasses.replace(work, seed=seed), on_gpu, best)
            )
        entries.append({"workload": name, "jaxppo": ours, "TRL": theirs, "trials": trials})
    return {"machine": machine, "entries": entries}


def one_run(side, work, on_gpu, setting):
    """The first gradient step counts only for the whole process."""
    size = work.iterations * work.batch_size
    order = {} if side is OURS else {"order": stream_indices(work.seed, 0, size, size).tolist()}
    report = sides.run(side, work, on_gpu, **setting, **order)
    run = {
        "seconds": (report["ends"][-1] - report["ends"][0]) / (work.iterations - 1),
        "whole_seconds": report["whole"],
        "peak_mb": report["peak_mb"],
        "losses": report["losses"],
        "setting": setting,
    }
    print(side.name, run, file=sys.stderr)
    return run | {"versions": report["versions"]}


def tables(record):
    rows, chosen, versions = [], [], set()
    for entry in record["entries"]:
        ratios = sorted(
            b["seconds"] / a["seconds"] for a, b in zip(entry["jaxppo"], entry["TRL"], strict=True)
        )
        speed_up = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        for side, labels in {
            "jaxppo": (f"`{entry['workload']}`", speed_up),
            "TRL": ("", ""),
        }.items():
            runs = entry[side]
            seconds, *others = (
                statistics.median(run[x] for run in runs)
                for x in ("seconds", "whole_seconds", "peak_mb")
            )
            rows.append([labels[0], side, f"{seconds:.1f}", labels[1], *map(number, others)])
            versions |= {f"{name} {version}" for name, version in runs[0]["versions"].items()}
        chosen.append(f"{_named(entry['TRL'][0]['setting'])} for `{entry['workload']}`")
    header = ["Workload", "Library", "Gradient step, s", "Speed-up", "Process, s", "Peak MB"]
    yield table(header, rows, labels=2)
    yield (
        f"Medians of {len(runs)} runs on {results.hardware(record['machine'])}, with "
        f"{', '.join(sorted(versions))}. TRL computes the number of rows that was fastest on "
        f"another seed: {', and '.join(chosen)}."
    )


def _named(setting):
    return f"{setting['rows']} at once" + " without padding" * setting.get("padding_free", False)


if __name__ == "__main__":
    flags = results.flags_with_workloads(__doc__, SUPERVISED_WORKLOADS)
    results.deliver("supervised", flags, lambda: measure(flags.workloads, flags.repeats), tables)
