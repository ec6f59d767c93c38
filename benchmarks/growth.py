"""How speed and peak memory grow with envs, sweep members and the length of completions.

python -m benchmarks.growth [envs] [members] [tokens]
"""

import sys

from benchmarks import results, sides
from benchmarks.tables import number, table
from benchmarks.workloads import RLHF, Control

MEMBER = Control("CartPole-v1", envs=16, iterations=50)
SIZES = {"envs": (4, 16, 64, 256, 1024, 4096), "members": (1, 4, 16, 64, 256)}
SIZES["tokens"] = 16, 64, 256
# The machine's noise is as large as the differences between numbers of envs.
REPEATS = {"envs": 3, "members": 1, "tokens": 1}


def one_size(kind, size):
    if kind == "members":
        report = sides.run(sides.OURS, MEMBER, members=size)
        seconds = report["ends"][0] - report["start"]
        speed = size * MEMBER.iterations * MEMBER.steps / seconds
        figures = {"steps_per_second": speed, "peak_mb": report["peak_mb"]}
    else:
        work = RLHF(batch_size=8, new_tokens=size, iterations=3)
        if kind == "envs":
            work = Control("CartPole-v1", envs=size, iterations=max(min(8192 // size, 800), 4))
        figures = sides.steady(work, sides.run(sides.OURS, work))
    print(f"{size} {kind}: {number(figures['steps_per_second'])} steps/s", file=sys.stderr)
    return {"size": size} | figures


def median_runs(kind):
    rounds = [[one_size(kind, size) for size in SIZES[kind]] for _ in range(REPEATS[kind])]
    return [
        sorted(runs, key=lambda run: run["steps_per_second"])[len(runs) // 2]
        for runs in zip(*rounds, strict=True)
    ]


def measure(kinds):
    return {"machine": sides.machine(), "growth": {kind: median_runs(kind) for kind in kinds}}


def tables(record):
    for kind, rows in record["growth"].items():
        figures = {"Steps/s": "steps_per_second", "Peak MB": "peak_mb"}
        yield table(
            [kind.capitalize(), *(f"{row['size']:,}" for row in rows)],
            [[label, *(number(row[name]) for row in rows)] for label, name in figures.items()],
        )
    yield (
        f"On {results.hardware(record['machine'])}. Each number of envs has the median of "
        f"{REPEATS['envs']} interleaved runs, and each other size has one run."
    )


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "KIND", SIZES)
    results.deliver("growth", flags, lambda: measure(flags.names), tables)
