"""Times `host` with each number of workers, beside Stable-Baselines3 and the env by itself.

python -m benchmarks.workers [--repeats N]
"""

import statistics
import sys

from benchmarks import results, sides
from benchmarks.sides import CORES, OURS, SB3, Side
from benchmarks.tables import number, table
from benchmarks.workloads import WORKLOADS

WORK = WORKLOADS["host"]
ENV_ALONE = Side("The env alone", "env_alone")
SETTINGS = [
    *((OURS, {"workers": count}) for count in dict.fromkeys([0, CORES - 1, CORES, "auto"])),
    *((OURS, {"workers": count, "async_rollouts": True}) for count in (0, "auto")),
    *(
        (SB3, {"torch_threads": threads, "subprocesses": subprocesses})
        for subprocesses in (False, True)
        for threads in sorted({1, CORES})
    ),
    *((ENV_ALONE, {"processes": count}) for count in sorted({1, CORES})),
]


def measure(repeats):
    entries = [{"side": side.name, "setting": x, "speeds": []} for side, x in SETTINGS]
    versions = {}
    for _ in range(repeats):
        for entry, (side, setting) in zip(entries, SETTINGS, strict=True):
            report = sides.run(side, WORK, **setting)
            entry["speeds"].append(speed := sides.steady(WORK, report)["steps_per_second"])
            versions |= report["versions"]
            print(f"{side.name} {setting}: {number(speed)} steps/s", file=sys.stderr)
    return {"machine": sides.machine(), "versions": versions, "entries": entries}


def tables(record):
    entries, rows = record["entries"], []
    medians = [statistics.median(entry["speeds"]) for entry in entries]
    best_peer = max(x for x, y in zip(medians, entries, strict=True) if y["side"] == SB3.name)
    for entry, median in zip(entries, medians, strict=True):
        setting = ", ".join(f"{k.replace('_', ' ')}: {v}" for k, v in entry["setting"].items())
        extremes = " to ".join(number(pick(entry["speeds"])) for pick in (min, max))
        ratios = [f"{median / x:.2f}x" for x in (medians[0], best_peer)]
        rows.append([f"{entry['side']} ({setting})", number(median), extremes, *ratios])
    yield table(["", "Steps/s", "Range", "To no workers", f"To {SB3.name}'s best"], rows)
    versions = ", ".join(f"{name} {x}" for name, x in sorted(record["versions"].items()))
    yield (
        f"Medians of {len(entries[0]['speeds'])} interleaved runs on "
        f"{results.hardware(record['machine'])}, with {versions}."
    )


if __name__ == "__main__":
    parser = results.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each setting")
    flags = parser.parse_args()
    results.deliver("workers", flags, lambda: measure(flags.repeats), tables)
