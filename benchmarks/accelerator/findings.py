"""What a stage calls to say what it found. Each finding is written at once, to outlive a crash."""

import faulthandler
import json
import os
import pkgutil
import signal
import statistics
import sys
import time
import traceback
from pathlib import Path

FILE = "findings.jsonl"
SHOW_STACKS = signal.SIGUSR1
"""What a stage is sent when its time is up."""
TAKES_TURNS = "ACCELERATOR_TAKES_TURNS"
READY = "ready"
"""The file by which a stage asks for its turn. The runner answers by closing the stage's input."""


def on_card():
    """Whether to use the sizes for a card."""
    return os.environ.get("ACCELERATOR_PLATFORM", "cpu") != "cpu"


def takes_turns():
    return bool(os.environ.get(TAKES_TURNS))


def wait_for_turn():
    """Waits until the stage has the machine to itself, and returns the seconds that this took."""
    start = time.perf_counter()
    if takes_turns():
        Path(READY).touch()
        sys.stdin.read()
    return time.perf_counter() - start


def record(kind, **fields):
    with Path(FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind} | fields) + "\n")


def check(what, passed, detail):
    record("check", what=what, outcome="passed" if passed else "failed", detail=detail)


def at_most(what, value, limit):
    check(what, float(value) <= limit, f"{float(value):.2g}; at most {limit:g}")


def not_run(what, reason):
    record("check", what=what, outcome="not run", detail=reason)


def one_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def timing(ends, whole, steps, last_return=None, note=""):
    """Records a speed that leaves out the first iterations, in which a side compiles.

    Args:
        ends: the seconds from after the imports until each iteration ended on the device.
        whole: the seconds from then until all was done.
        steps: in every iteration, or a list of those in each. With a list the speed is the median
            of the iterations' own, because ragged rows can bring a late compilation.
        last_return: the mean return in the last iteration, which shows that the sides learn alike.
    """
    ends = [float(end) for end in ends]
    speed = steady_speed(ends, steps)
    total = float(sum(steps)) if isinstance(steps, list) else steps * len(ends)
    start = {
        "first_seconds": ends[0],
        "fixed_seconds": whole - total / speed,
        "whole_seconds": whole,
    }
    record(
        "timing",
        steps_per_second=speed,
        iterations=len(ends),
        steps=total,
        **(dict.fromkeys(start) if takes_turns() else start),  # Its start was shared with others.
        ends=[round(end, 4) for end in ends],
        last_return=None if last_return is None else float(last_return),
        note=note,
    )


def steady_speed(ends, steps):
    warm = min(max(len(ends) // 4, 2), len(ends) - 1)
    if isinstance(steps, list):
        rates = (float(steps[i]) / (ends[i] - ends[i - 1]) for i in range(warm, len(ends)))
        return statistics.median(rates)
    return steps * (len(ends) - warm) / (ends[-1] - ends[warm - 1])


def _run_stage(function, *arguments):
    # A crash, or a stage that is about to be killed, shows where it was.
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    try:
        pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        record("error", detail=one_line(error))
        traceback.print_exc()
        # After an error on the card, the usual exit may wait for it for ever.
        os._exit(1)


if __name__ == "__main__":
    _run_stage(*sys.argv[1:])
