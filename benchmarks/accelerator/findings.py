"""What a stage calls to say what it found. Each finding is written at once, to outlive a crash."""

import faulthandler
import json
import os
import pkgutil
import sys
from pathlib import Path

FILE = "findings.jsonl"


def on_card():
    """Whether to use the sizes for a card."""
    return os.environ.get("ACCELERATOR_PLATFORM", "cpu") != "cpu"


def record(kind, **fields):
    with Path(FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind} | fields) + "\n")


def check(what, passed, detail):
    record("check", what=what, outcome="passed" if passed else "failed", detail=detail)


def at_most(what, value, limit):
    check(what, float(value) <= limit, f"{float(value):.2g}; at most {limit:g}")


def not_run(what, reason):
    record("check", what=what, outcome="not run", detail=reason)


def timing(ends, whole, steps, last_return=None, note=""):
    """Records a speed that leaves out the first iterations, in which a side compiles.

    Args:
        ends: the time, in seconds, at which each iteration ended on the device.
        whole: the seconds from after the imports until all was done.
        steps: in one iteration.
        last_return: the mean return in the last iteration, which shows that the sides learn alike.
    """
    warm = min(max(len(ends) // 4, 2), len(ends) - 1)
    each = float(ends[-1] - ends[warm - 1]) / (len(ends) - warm)
    record(
        "timing",
        steps_per_second=steps / each,
        iterations=len(ends),
        fixed_seconds=whole - each * len(ends),
        whole_seconds=whole,
        last_return=None if last_return is None else float(last_return),
        note=note,
    )


if __name__ == "__main__":
    _, function, seconds, *arguments = sys.argv
    # A crash, or a stage that is about to be killed, shows where it was.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 1, 0.1))
    pkgutil.resolve_name(function)(*arguments)
