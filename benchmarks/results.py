"""Where a benchmark's record, tables and chart go."""

import argparse
import hashlib
import json
import re

from benchmarks.sides import ROOT

_PAGE = ROOT / "docs" / "results.md"
COLOURS = {"jaxppo": "#0072b2", "jaxppo on gymnax": "#56b4e9", "Stable-Baselines3": "#d55e00"}
COLOURS |= {"TRL": "#d55e00", "rejax": "#009e73", "SBX": "#009e73"}


def parser(description):
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("--publish", action="store_true", help="write into docs/, not runs/")
    flags.add_argument("--redraw", action="store_true", help="measure nothing; use the last record")
    return flags


def flags_with_workloads(description, known):
    flags = parser(description)
    flags.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    flags.add_argument("--repeats", type=int, default=3, help="runs of each side")
    given = flags.parse_args()
    if given.repeats < 1 or not set(given.workloads) <= set(known):
        flags.error(f"give workloads from {list(known)}, and at least one repeat")
    return given


def deliver(name, flags, measure, tables, chart=None):
    """Writes `NAME.json`, then what `tables` and `chart` make of it."""
    folder = ROOT / ("docs/results" if flags.publish else "runs/benchmarks")
    path = folder / f"{name}.json"
    if not flags.redraw:
        folder.mkdir(parents=True, exist_ok=True)
        rounded = json.loads(json.dumps(measure()), parse_float=lambda x: float(f"{float(x):.5g}"))
        path.write_text(_compact(json.dumps(rounded, indent=1)) + "\n")
    record = json.loads(path.read_text())
    text = "\n\n".join(tables(record))
    if chart:
        chart(record).savefig(path.with_suffix(".png"), dpi=120)
    if flags.publish:
        place = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)"
        _PAGE.write_text(re.sub(place, lambda _: f"\n{text}\n\n", _PAGE.read_text()))
    print(f"\n{text}\n\nThe record is {path.relative_to(ROOT)}.")


def remembered(name, work, measure):
    """Keeps one part of a long benchmark, so that it resumes, and several commands can share it.

    Delete `runs/benchmarks/NAME` to measure anew.
    """
    digest = hashlib.sha256(repr(work).encode()).hexdigest()[:16]
    path = ROOT / "runs" / "benchmarks" / name / f"{digest}.json"
    if not path.exists():
        outcome = json.dumps(measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(outcome)
    return json.loads(path.read_text())


def flags_with_names(description, kind, known):
    """With no names, all are meant."""
    flags = parser(description)
    flags.add_argument("names", nargs="*", metavar=kind, help=", ".join(known))
    given = flags.parse_args()
    if not set(given.names) <= set(known):
        flags.error(f"choose from {list(known)}")
    given.names = given.names or list(known)
    return given


def hardware(machine):
    device = "" if machine["platform"] == "cpu" else f"{machine['devices']} x {machine['device']}, "
    return f"{device}{machine['cores']} cores of {machine['processor']}"


def _compact(text):
    """Puts each list of numbers on one line."""
    return re.sub(r"\[[-+\d.e,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
