"""The harness of `make accelerator`, on stages that stand in for the real ones."""

import fcntl
import json
import re
from pathlib import Path

import pytest

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import machine, needs, stages
from benchmarks.accelerator.runner import Stage, time_limit

STAND_INS = """
import fcntl, json, os, subprocess, sys, time
from benchmarks.accelerator import findings

def devices(): findings.record("devices", platform="cpu", device="cpu", devices=1)
def passes(): findings.at_most("small", 1, 2)
def fails(): findings.at_most("not a number", float("nan"), 2); passes()
def raises(): passes(); raise MemoryError("no room")
def crashes(): passes(); os.kill(os.getpid(), 9)
def silent(): pass
def unfit(): findings.not_run("two", "it needs two cards")
def timed(each): findings.timing([9 + i * float(each) for i in range(8)], 20, steps=100)

def hangs(lock):
    file = open(lock, "w")
    fcntl.flock(file, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "60"], pass_fds=[file.fileno()])
    passes()
    time.sleep(60)

def reads(report):
    found = [stage["status"] for stage in json.load(open(report))["stages"]]
    findings.check("so far", True, ", ".join(found))
"""


def stage(function, *arguments, seconds=20, **fields):
    name = fields.get("side", function)
    return Stage(name, f"stand_ins:{function}", seconds, tuple(map(str, arguments)), **fields)


@pytest.fixture
def run(monkeypatch):
    Path("stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.setattr(stages, "DEVICES", stage("devices"))
    monkeypatch.setattr(machine, "has_card", lambda _: False)
    monkeypatch.setattr(machine, "checks_at_once", lambda _: 1)

    def run(listed, *flags):
        monkeypatch.setattr(stages, "stages", lambda _: listed)
        code = command.main(["--output", "out", *flags])
        record = json.loads(Path("out/report.json").read_text())
        assert record["passed"] == (code == 0)
        by_name = {entry["name"]: entry for entry in record["stages"]}
        return code, by_name, Path("out/report.md").read_text()

    return run


def test_a_stage_that_fails_crashes_or_hangs_loses_nothing_else(run):
    code, found, text = run(
        [
            *map(stage, ["fails", "raises", "crashes", "silent"]),
            stage("hangs", Path("lock").absolute(), seconds=2),
            stage("reads", Path("out/report.json").absolute()),
            stage("passes"),
        ]
    )
    assert code == 1
    so_far = "done, failed, failed, crashed, failed, timed out, not started, not started"
    assert found["reads"]["findings"][0]["detail"] == so_far
    assert found["passes"]["status"] == "done"
    for name in ("fails", "raises", "crashes", "hangs"):
        assert f"| {name} | small | passed | 1; at most 2 |" in text
    assert "MemoryError: no room" in text
    assert "in hangs" in text  # Where it was when it was killed.
    with Path("lock").open() as lock:  # This raises while the stage's child lives.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_report_says_who_is_ahead_and_only_jaxppo_can_fail(run):
    sides = {"jaxppo": 0.5, "slow": 2, "fast": 0.25}
    code, found, text = run(
        [
            *(stage("timed", each, workload="work", side=side) for side, each in sides.items()),
            stage("raises", workload="work", side="broken"),
            stage("passes", workload="work", side="absent", packages=("absent-package",)),
            stage("unfit"),
        ]
    )
    assert code == 0
    assert "ahead of slow (4.00 times its speed), and behind fast (0.50 times its speed)" in text
    timing = found["jaxppo"]["findings"][0]
    assert (timing["steps_per_second"], timing["fixed_seconds"]) == (200, 16)
    assert "left out (not installed: absent-package)" in text
    assert "| unfit | two | not run | it needs two cards |" in text


def test_a_card_that_jax_cannot_see_stops_the_command_unless_the_cpu_is_asked_for(run, monkeypatch):
    monkeypatch.setattr(machine, "has_card", lambda _: True)
    code, found, text = run([stage("passes")])
    assert (code, list(found)) == (1, ["devices"])
    assert "has an NVIDIA card, but JAX uses the CPU" in text
    code, found, _ = run([stage("passes")], "--cpu")
    assert (code, found["passes"]["status"]) == (0, "done")


def test_a_check_for_which_no_time_is_left_is_not_a_pass(run):
    code, found, _ = run([stage("passes", seconds=1000)])
    assert (code, found["passes"]["status"]) == (1, "no time left")


@pytest.mark.parametrize(("left", "limit"), [(500, 120), (200, 100), (120, 60), (45, 45), (29, 0)])
def test_a_stage_may_take_only_the_time_that_later_ones_do_not_need(left, limit):
    later = [stage("a", seconds=80), stage("b", seconds=80, workload="w"), stage("c", spare=True)]
    assert time_limit(stage("now", seconds=60), later, left, together=4) == limit


def test_with_16_cores_every_stage_that_is_not_spare_is_sure_of_its_time():
    needed = [stage for stage in stages.stages("gpu") if not stage.spare]
    checks = [stage.seconds for stage in needed if not stage.workload]
    assert len(checks) <= machine.checks_at_once({"cards": [], "platform": "gpu", "cores": 16})
    timings = sum(stage.seconds for stage in needed if stage.workload)
    assert stages.DEVICES.seconds + max(checks) + timings < 8 * 60


def test_a_package_that_is_missing_or_too_old_is_named(monkeypatch):
    assert needs.problem() is None
    versions = {"gymnasium": None, "transformers": "4.57.1", "tyro": None}
    monkeypatch.setattr(needs, "installed", lambda name: versions.get(name, "99.0.dev0"))
    assert re.search(r"lacks gymnasium>=[\d.]+, transformers>=[\d.]+ To", needs.problem())


@pytest.mark.parametrize(
    "flags", [["--minutes", "0"], ["--minutes", "nan"], ["--output", "file/x"], ["nonsense"]]
)
def test_bad_flags_are_named(flags, capsys):
    Path("file").touch()
    with pytest.raises(SystemExit):
        command.main(flags)
    assert flags[-1] in capsys.readouterr().err.splitlines()[-1]
