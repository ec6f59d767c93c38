"""Writes `report.md`, `report.json` and `output.txt`."""

import json
import time

from benchmarks.accelerator import limits, sizes, targets
from benchmarks.tables import number, table

_SHOWN_LINES = 20
# The gravest first, so that a slow compiler cannot bury a crash.
_WITH_OUTPUT = ("crashed", "failed", "timed out", "timed out while compiling")
_TIMING_HEADER = (
    *("Side", "Notes", "Steps/s", "Of the limit", "Iterations"),
    *("First iteration ends, s", "Start and end, s", "Whole, s", "Return"),
)


def write(folder, machine, results, seconds):
    """Replaces each file in one step, and returns the Markdown."""
    record = {
        "passed": not any(result.is_fault for result in results),
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "seconds": round(seconds, 1),
        "machine": machine,
        "verdicts": {name: _verdict(sides) for name, sides in _by_workload(results).items()},
        "targets": list(targets.measured(_timings(results))),
        "stages": [
            {name: getattr(result.stage, name) for name in ("name", "workload", "side", "variant")}
            | {name: getattr(result, name) for name in ("status", "reason", "seconds", "findings")}
            for result in results
        ],
    }
    files = {
        "report.json": json.dumps(record, indent=1) + "\n",
        "report.md": "\n\n".join(_sections(record, results)) + "\n",
        "output.txt": "".join(f"==== {r.stage.name}\n{r.output}\n" for r in results if r.output),
    }
    for name, text in files.items():
        draft = folder / f"{name}.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(folder / name)
    return files["report.md"]


def status(result):
    return result.status + f" ({result.reason})" * bool(result.reason)


def _sections(record, results):
    machine, gravest_first = record["machine"], sorted(results, key=_gravity)
    faults = [result for result in gravest_first if result.is_fault]
    on_card = machine.get("platform", "cpu") != "cpu"
    yield (
        f"# jaxppo on {machine['device'] if on_card else 'a CPU'}"
        if "device" in machine
        else "# jaxppo"
    )
    yield (
        f"**Not passed:** {'; '.join(f'{r.stage.name}: {status(r)}' for r in faults)}."
        if faults
        else "**Passed.**" + " No card was used, and the sizes were small." * (not on_card)
    )
    yield _setting(record)
    if on_card and record["targets"]:
        yield "## Targets"
        rows = [target.values() for target in record["targets"]]
        yield table(["Workload", "Target", "Measured", "Outcome"], rows, labels=4)
    for result in gravest_first:
        if result.status in _WITH_OUTPUT and result.output.strip():
            yield f"## {result.stage.name}: {result.status}"
            yield "\n".join(f"    {line[:300]}" for line in _telling_lines(result))
    if rows := list(_check_rows(results)):
        yield "## Checks"
        yield table(["Stage", "Check", "Outcome", "Measured"], rows, labels=4)
    for workload, sides in _by_workload(results).items():
        yield f"## Timing: {workload}"
        work, limit = sizes.table(on_card).get(workload), None
        if work and on_card and "flops" in machine:
            limit = limits.steps_per_second(work, machine["flops"], machine["bandwidth"])
        yield f"{sizes.caption(work)} **{record['verdicts'][workload]}**"
        yield table(_TIMING_HEADER, [_timing_row(side, limit) for side in sides], labels=2)
        if rows := list(_kernel_rows(sides)):
            yield table(["jaxppo's costliest kernels", "Calls", "Of the device's time"], rows)


def _gravity(result):
    return (*_WITH_OUTPUT, result.status).index(result.status)


def _telling_lines(result):
    """A traceback ends with its cause. The stack of a stage that was stopped begins with it."""
    output = result.output.strip()
    _, stopped, main_thread = output.rpartition("(most recent call first):\n")
    if stopped:
        return main_thread.splitlines()[:_SHOWN_LINES]
    return output.splitlines()[-_SHOWN_LINES:]


def _kernel_rows(results):
    for found in (x for result in results for x in result.findings if x["kind"] == "kernels"):
        for kernel in found["kernels"]:
            yield f"`{kernel['name'][:100]}`", f"{kernel['calls']:,}", f"{kernel['share']:.1%}"


def _setting(record):
    machine = record["machine"]
    lines = [
        *(
            f"{card['name']}, {card.get('memory.total')}, driver {card.get('driver_version')}"
            for card in machine["cards"]
        ),
        *_ceilings(machine),
        f"{machine['cores']} cores of {machine['processor']}",
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        *[f"XLA_FLAGS={machine['XLA_FLAGS']}"] * bool(machine["XLA_FLAGS"]),
        f"Commit {machine['commit']}, {record['date']}, {record['seconds']:.0f} s",
    ]
    return "\n".join(f"- {line}" for line in lines)


def _ceilings(machine):
    if "flops" in machine:
        flops, bandwidth = (number(machine[name] / 1e12) for name in ("flops", "bandwidth"))
        yield f"It multiplies at {flops} TFLOP/s in bfloat16, and copies at {bandwidth} TB/s"


def _check_rows(results):
    for result in results:
        checks = [found for found in result.findings if found["kind"] == "check"]
        for found in checks if result.stage.side == "jaxppo" else ():
            yield result.stage.name, found["what"], found["outcome"], found["detail"]
        if not result.stage.workload and result.status not in ("done", "left out"):
            yield result.stage.name, "the stage as a whole", result.status, result.reason


def _by_workload(results):
    groups = {}
    for result in results:
        if result.stage.workload:
            groups.setdefault(result.stage.workload, []).append(result)
    return groups


def _timing(result):
    return next((found for found in result.findings if found["kind"] == "timing"), None)


def _timings(results):
    return {(r.stage.workload, r.stage.label): _timing(r) for r in results if r.stage.workload}


def _timing_row(result, limit):
    if not (timing := _timing(result)):
        return result.stage.label, status(result), *[""] * (len(_TIMING_HEADER) - 2)
    seconds = (timing[f"{name}_seconds"] for name in ("first", "fixed", "whole"))
    return (
        result.stage.label,
        timing["note"] if result.status == "done" else status(result),
        number(timing["steps_per_second"]),
        f"{timing['steps_per_second'] / limit:.1%}" if limit else "",
        timing["iterations"],
        *("" if x is None else f"{x:.1f}" for x in seconds),
        "" if timing["last_return"] is None else number(timing["last_return"]),
    )


def _verdict(results):
    speeds = {r.stage.label: _timing(r)["steps_per_second"] for r in results if _timing(r)}
    ours = speeds.pop("jaxppo", None)
    if not ours or not speeds:
        return f"Nobody is ahead: {'no peer was' if ours else 'jaxppo was not'} timed."
    standings = [
        f"{'ahead of' if ours > speed else 'behind'} {side} ({ours / speed:.2f} times its speed)"
        for side, speed in speeds.items()
    ]
    return f"Once compiled, jaxppo is {', and '.join(standings)}."
