"""Checks and times jaxppo on this machine's card, or at small sizes on its CPU."""

import argparse
import dataclasses
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.accelerator import machine, needs, report, runner, stages

_MINUTES = 30
_SECONDS_TO_END = 10  # For killing the last stage, clearing its folder and writing the report.
_UNSEEN_CARD = (
    "this machine has an NVIDIA card, but JAX uses the CPU. Install jax[cuda13], or jax[cuda12] "
    "for a driver before 580, and look at JAX_PLATFORMS and CUDA_VISIBLE_DEVICES. To test the CPU, "
    "give --cpu"
)


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="WORD",
        help="run only these: `checks`, a workload, or a part of a stage's name",
    )
    add("--only", choices=["jaxppo", "peers"], help="run only these sides")
    add("--output", type=Path, default=needs.ROOT / "runs/accelerator", help="the report's folder")
    add("--minutes", type=float, default=_MINUTES, help="the deadline; more stretch every limit")
    add("--cpu", action="store_true", help="use the CPU, even if there is a card")
    flags = parser.parse_args(arguments)
    if not 1 <= flags.minutes < math.inf:
        parser.error(f"--minutes is {flags.minutes:g}; give 1 or more")
    listed = stages.stages("gpu")
    for word in flags.words:
        if not stages.matching(listed, word):
            names = "; ".join(stage.name for stage in listed)
            parser.error(f"no stage has {word!r} in its name. They are: {names}")
    if not stages.selected(listed, flags.words, flags.only):
        parser.error(f"none of these stages is left by --only {flags.only}")
    if problem := needs.problem():
        parser.error(problem)
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output is {flags.output}, which cannot be a folder: {error.strerror}")
    return flags


def planned(stage, minutes, **variables):
    stretch = max(minutes / _MINUTES, 1)
    times = {name: getattr(stage, name) * stretch for name in ("seconds", "turn_seconds")}
    return runner.Result(dataclasses.replace(stage, **times, variables=stage.variables | variables))


def main(arguments=None):
    start, flags = time.monotonic(), parse(arguments)
    deadline = start + 60 * flags.minutes - _SECONDS_TO_END
    facts = machine.describe()
    platforms = {"JAX_PLATFORMS": "cpu"} if flags.cpu else {}
    results = [planned(stages.DEVICES, flags.minutes, **platforms)]

    def write():
        return report.write(flags.output, facts, results, time.monotonic() - start)

    def after_each(result):
        print(f"{result.stage.name}: {report.status(result)}, {result.seconds:.0f} s", flush=True)
        write()

    write()  # So that an older report is never taken for this one.
    runner.run(results, deadline)
    if (devices := results[0]).status == "done":
        facts |= {k: x for found in devices.findings for k, x in found.items() if k != "kind"}
        if facts["platform"] == "cpu" and machine.has_card(facts) and not flags.cpu:
            devices.status, devices.reason = "failed", _UNSEEN_CARD
    if not devices.is_fault:
        chosen = stages.selected(stages.stages(facts["platform"]), flags.words, flags.only)
        with tempfile.TemporaryDirectory(prefix="jaxppo-models-") as folder:
            results += [planned(x, flags.minutes, ACCELERATOR_MODELS=folder) for x in chosen]
            after_each(devices)
            runner.run(results[1:], deadline, machine.stages_at_once(facts), after_each)
    print(f"\n{write()}\nThe report is in {flags.output}.")
    return int(any(result.is_fault for result in results))


if __name__ == "__main__":
    # Stages have sessions of their own, so it is this process that must end them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
