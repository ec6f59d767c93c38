"""Times jaxppo and its peers in turn, on whichever device JAX finds.

python -m benchmarks.speed [WORKLOAD ...] [--repeats N]
"""

import dataclasses
import statistics
import sys

from matplotlib.figure import Figure

from benchmarks import results, sides
from benchmarks.sides import OURS, OURS_ON_GYMNAX, REJAX, SB3, SBX, TRL
from benchmarks.tables import number, table
from benchmarks.workloads import LARGE_WORKLOADS, WORKLOADS, flops_per_step

ALL = WORKLOADS | LARGE_WORKLOADS
COMPILED = OURS, OURS_ON_GYMNAX, REJAX, SB3
SIDES = {"small": COMPILED, "wide": COMPILED, "host": (OURS, SBX, SB3), "rlhf": (OURS, TRL)}


def measure(names, repeats):
    machine = sides.machine()
    on_gpu = machine["platform"] == "gpu"
    entries = [
        {"workload": name, "side": side, "runs": []}
        for name in names or (WORKLOADS if machine["platform"] == "cpu" else ALL)
        for side in SIDES[name.partition("-")[0]]
    ]
    for entry in entries:
        entry["side"].python(on_gpu)
    for _ in range(repeats):
        for entry in entries:
            # The first round tries each setting, and the fastest run stands for its side.
            settings = [entry["setting"]] if entry["runs"] else entry["side"].settings(on_gpu)
            trials = [one_run(entry, setting, on_gpu) for setting in settings]
            run, entry["setting"], entry["versions"] = max(trials, key=lambda x: speed(x[0]))
            entry["runs"].append(run)
        machine["flops"] = max(machine["flops"], sides.machine()["flops"])
    for entry in entries:
        work = ALL[entry["workload"]]
        entry |= {"side": entry["side"].name, "work": dataclasses.asdict(work)}
        entry["flops_per_step"] = flops_per_step(work)
    return {"machine": machine, "entries": entries}


def one_run(entry, setting, on_gpu):
    name, side = entry["workload"], entry["side"]
    report = sides.run(side, ALL[name], on_gpu, **setting)
    run = sides.steady(ALL[name], report)
    print(f"{name}, {side.name} {setting or ''}: {number(speed(run))} steps/s", file=sys.stderr)
    return run, setting, report["versions"]


def speed(run):
    return run["steps_per_second"]


def median(entry, figure="steps_per_second"):
    return statistics.median(run[figure] for run in entry["runs"])


def by_workload(record):
    groups = {}
    for entry in record["entries"]:
        groups.setdefault(entry["workload"], []).append(entry)
    return groups


def tables(record):
    machine, rows, shares = record["machine"], [], []
    for name, (ours, *others) in by_workload(record).items():
        for entry in (ours, *others):
            speeds = sorted(map(speed, entry["runs"]))
            setting = ", ".join(f"{k.replace('_', ' ')}: {v}" for k, v in entry["setting"].items())
            is_peer = not entry["side"].startswith("jaxppo")
            rows.append(
                [
                    f"`{name}`" if entry is ours else "",
                    entry["side"] + (f" ({setting})" if setting else ""),
                    number(median(entry)),
                    f"{number(speeds[0])} to {number(speeds[-1])}",
                    f"{number(median(ours) / median(entry))}x" if is_peer else "",
                    *(f"{median(entry, x):.1f}" for x in ("compile_seconds", "whole_seconds")),
                    number(median(entry, "peak_mb")),
                ]
            )
        if name.startswith(("wide", "rlhf")):
            shares.append(
                f"`{name}` {median(ours) * ours['flops_per_step'] / machine['flops']:.0%}"
            )
    header = ["Workload", "Library", "Steps/s", "Range", "jaxppo's speed-up"]
    yield table([*header, "Compile, s", "Process, s", "Peak MB"], rows, labels=2)
    versions = {f"{k} {v}" for entry in record["entries"] for k, v in entry["versions"].items()}
    yield (
        f"Medians of {len(ours['runs'])} runs on {results.hardware(machine)}, with Python "
        f"{machine['python']}, {', '.join(sorted(versions))}."
    )
    if shares:
        yield (
            f"The machine multiplies large float32 matrices at {number(machine['flops'] / 1e9)} "
            f"GFLOP/s. Of that rate, jaxppo's whole iterations reach: {', '.join(shares)}."
        )


def chart(record):
    groups = by_workload(record)
    lines = -(-len(groups) // 2)
    figure = Figure(figsize=(9, 0.4 + 1.9 * lines), layout="constrained")
    figure.suptitle(f"Steps a second once compiled, on {results.hardware(record['machine'])}")
    for place, (name, entries) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(lines, 2, place)
        for row, entry in enumerate(entries):
            speeds, middle = sorted(map(speed, entry["runs"])), median(entry)
            axes.barh(row, middle, color=results.COLOURS[entry["side"]])
            axes.plot([speeds[0], speeds[-1]], [row, row], color="black", linewidth=1)
            axes.text(speeds[-1], row, f"  {number(middle)}", va="center")
        work = entries[0]["work"]
        what = f"{work['env']}, {work['envs']} envs" if "env" in work else "distilgpt2"
        axes.set_title(f"{name}: {what}", loc="left", fontsize=11)
        axes.set_yticks(range(len(entries)), [entry["side"] for entry in entries])
        axes.set(xticks=[], xlim=(0, 1.25 * axes.get_xlim()[1]), ylim=(len(entries) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    flags = results.flags_with_workloads(__doc__, ALL)
    results.deliver("speed", flags, lambda: measure(flags.workloads, flags.repeats), tables, chart)
