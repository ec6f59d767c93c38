"""The harness of `make accelerator`, on stages that stand in for the real ones."""

import dataclasses
import fcntl
import json
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import findings, kernels, limits, machine, models, needs, sizes, stages
from benchmarks.accelerator.runner import Stage, time_limit
from benchmarks.accelerator.targets import TARGETS

STAND_INS = """
import fcntl, json, os, subprocess, sys, threading, time
from benchmarks.accelerator import findings

def devices(): findings.record("devices", platform="cpu", device="cpu", devices=1)
def card():
    findings.record("devices", platform="gpu", device="a card", devices=1)
    findings.record("ceilings", flops=3e12, bandwidth=1e15)
def profiled():
    timed(0.5)
    findings.record("kernels", kernels=[{"name": "gemm", "calls": 1200, "share": 0.4}])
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

def raises_and_cannot_exit():
    threading.Thread(target=time.sleep, args=[60]).start()
    raise IndexError("raw_hash_map")

def compiles():
    exec(compile("time.sleep(60)", "site-packages/jax/_src/compiler.py", "exec"))

def takes_a_turn(diary, name, compiling, timing="0.1"):
    def note(event):
        with open(diary, "a") as file: print(event, name, file=file)
    note("starts")
    time.sleep(float(compiling))
    note("compiled")
    findings.wait_for_turn()
    note("begins")
    time.sleep(float(timing))
    note("ends")
    timed(1)

def lasts(each, whole): findings.timing([i * float(each) for i in range(8)], float(whole), 100)
def caches():
    folder = os.environ["XDG_CACHE_HOME"]
    findings.check("cold", not os.path.exists(folder), folder)
    os.mkdir(folder)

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
    monkeypatch.setattr(machine, "stages_at_once", lambda _: 1)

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
    so_far = "done, failed, crashed, crashed, failed, timed out, not started, not started"
    assert found["reads"]["findings"][0]["detail"] == so_far
    assert found["passes"]["status"] == "done"
    for name in ("fails", "raises", "crashes", "hangs"):
        assert f"| {name} | small | passed | 1; at most 2 |" in text
    assert "MemoryError: no room" in text
    assert "in hangs" in text  # Where it was when it was killed.
    with Path("lock").open() as lock:  # This raises while the stage's child lives.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_crash_is_reported_at_once_and_before_a_slow_compiler(run):
    _, found, text = run([stage("compiles", seconds=1), stage("raises_and_cannot_exit")])
    assert found["raises_and_cannot_exit"]["seconds"] < 10
    assert (
        "**Not passed:** raises_and_cannot_exit: crashed (IndexError: raw_hash_map); "
        "compiles: timed out while compiling (after 2 s)."
    ) in text
    assert text.index("in raises_and_cannot_exit") < text.index("in compiles")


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
    assert [timing[x] for x in ("steps_per_second", "first_seconds", "fixed_seconds")] == [
        200,
        9,
        16,
    ]
    assert "left out (needs `pip install absent-package`)" in text
    assert "| unfit | two | not run | it needs two cards |" in text


def test_on_a_card_a_timing_has_its_share_of_the_limit_and_its_kernels(run, monkeypatch):
    monkeypatch.setattr(stages, "DEVICES", stage("card"))
    *_, text = run([stage("profiled", workload="sft-ragged")])
    # At 3 GFLOP a token the card could do 1,000 a second.
    assert re.search(r"\| jaxppo \|  \| 200 \| (19|20)\.\d% \| 8 \| 9\.0 \|", text)
    assert "| `gemm` | 1,200 | 40.0% |" in text


def test_stages_compile_side_by_side_and_are_timed_one_by_one(run, monkeypatch):
    monkeypatch.setattr(machine, "stages_at_once", lambda _: 3)
    diary = Path("diary").absolute()

    def turn(name, *seconds, limit=20):
        times = {"seconds": limit, "turn_seconds": limit}
        return stage("takes_a_turn", diary, name, *seconds, workload="work", side=name, **times)

    # The limit of b is 2 s, which its wait for a must not use up. Its turn then hangs.
    listed = [turn("a", 2.5), turn("b", 0, 60, limit=0.5), turn("c", 0), turn("d", 0)]
    _, found, text = run(listed)
    events = diary.read_text().splitlines()
    assert sorted(events[:5]) == ["compiled b", "compiled c", "starts a", "starts b", "starts c"]
    assert events[5:] == [
        *("compiled a", "begins a", "ends a", "begins b", "begins c", "ends c"),
        *("starts d", "compiled d", "begins d", "ends d"),
    ]
    assert [found[name]["status"] for name in "abcd"] == ["done", "timed out", "done", "done"]
    assert "| a |  | 100 |  | 8 |  |  |  |  |" in text  # A shared start is not reported.


def test_the_report_says_which_targets_are_met(run, monkeypatch):
    monkeypatch.setattr(stages, "DEVICES", stage("card"))
    seconds = {
        "seeds, jaxppo": (1, 10),
        "seeds, PyTorch with torch.compile": (2.5, 20),
        "seeds, PyTorch": (3, 8),
        "halfcheetah, jaxppo": (2, 1),
        "halfcheetah, jaxppo with the card switched off": (1, 1),
        "pong, jaxppo": (1, 1),
    }
    listed = [
        dataclasses.replace(
            real, function="stand_ins:lasts", arguments=tuple(map(str, seconds[real.name]))
        )
        for real in stages.stages("gpu")
        if real.name in seconds
    ]
    code, _, text = run([dataclasses.replace(x, packages=()) for x in listed])
    targets = json.loads(Path("out/report.json").read_text())["targets"]
    assert [(x["workload"], x["measured"], x["outcome"]) for x in targets] == [
        ("seeds", "2.50 and 3.00", "met"),
        ("seeds", "2.00 and 0.80", "missed"),
        ("halfcheetah", "0.50", "missed"),
        ("pong", "no timing of ALE alone", "not measured"),
    ]
    assert (code, "over the whole run | 2.00 and 0.80 | missed |" in text) == (0, True)


def test_every_target_has_its_stages():
    listed = {(stage.workload, stage.label): stage for stage in stages.stages("gpu")}
    for target in TARGETS:
        sides = [listed[target.workload, label] for label in (target.side, *target.others)]
        assert not target.whole or all(side.runs_alone for side in sides)
    off = listed["halfcheetah", f"jaxppo {stages.CARD_OFF}"].variables
    assert (off["JAX_PLATFORMS"], off["ACCELERATOR_PLATFORM"]) == ("cpu", "gpu")


def test_no_stage_finds_the_cache_of_the_user_or_of_another_stage(run, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    code, *_ = run([stage("caches"), stage("caches")])
    assert code == 0


def test_a_card_that_jax_cannot_see_stops_the_command_unless_the_cpu_is_asked_for(run, monkeypatch):
    monkeypatch.setattr(machine, "has_card", lambda _: True)
    code, found, text = run([stage("passes")])
    assert (code, list(found)) == (1, ["devices"])
    assert "has an NVIDIA card, but JAX uses the CPU" in text
    code, found, _ = run([stage("passes")], "--cpu")
    assert (code, found["passes"]["status"]) == (0, "done")


def test_a_check_for_which_no_time_is_left_is_not_a_pass(run):
    code, found, _ = run([stage("passes", seconds=10_000)])
    assert (code, found["passes"]["status"]) == (1, "no time left")


@pytest.mark.parametrize(("left", "limit"), [(500, 120), (200, 100), (120, 60), (45, 45), (29, 0)])
def test_a_stage_may_take_only_the_time_that_later_ones_do_not_need(left, limit):
    assert time_limit(stage("now", seconds=60), 60, kept=100, left=left) == limit


@pytest.mark.parametrize(
    ("words", "minutes"),
    [
        ("", command._MINUTES),
        ("wide-large wide-large-bf16 seeds", 9.5),
        ("gru mingru pong halfcheetah gym-cartpole vec-env", 9.5),
    ],
)
def test_with_16_cores_every_stage_is_sure_of_its_time(words, minutes):
    listed = stages.selected(stages.stages("gpu"), words.split())
    at_once = machine.stages_at_once({"cards": [], "platform": "gpu", "cores": 16})
    checks = [stage.seconds for stage in listed if not stage.workload]
    shared = [stage.seconds for stage in listed if stage.turn_seconds]
    waves = sum(sorted(checks, reverse=True)[::at_once])
    waves += sum(max(shared[i : i + at_once]) for i in range(0, len(shared), at_once))
    alone = sum(stage.seconds if stage.runs_alone else stage.turn_seconds for stage in listed)
    assert stages.DEVICES.seconds + waves + alone < 60 * minutes - command._SECONDS_TO_END


def test_words_and_sides_select_stages():
    def names(*words, only=None):
        return [stage.name for stage in stages.selected(stages.stages("cpu"), words, only)]

    assert names("grpo") == ["grpo, jaxppo", "grpo, PyTorch", "grpo, TRL"]
    assert names("ragged", only="peers") == ["sft-ragged, TRL", "grpo-ragged, PyTorch"]
    assert names("grpo-7b", "TURNS", only="jaxppo") == ["turns", "grpo-7b, jaxppo"]
    assert names("checks") == names()[: names().index("grpo, jaxppo")]


def test_a_card_checks_grpo_with_the_flag_and_the_cache_apart(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    settings = [
        ("deterministic_ops" in x["XLA_FLAGS"], x["JAX_ENABLE_COMPILATION_CACHE"] == "true")
        for x in (stage.variables for stage in stages.matching(stages.stages("gpu"), "GRPO with"))
    ]
    assert sorted(settings) == [(False, False), (False, True), (True, False), (True, True)]


def test_the_commit_of_a_surrounding_repository_is_not_named():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "outer"], check=True)
    Path("unpacked").mkdir()
    head = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
    assert (machine.commit(Path()), machine.commit(Path("unpacked"))) == (head, "unknown")


def recorded():
    return [json.loads(line) for line in Path(findings.FILE).read_text().splitlines()]


def test_ragged_iterations_count_their_own_steps_and_a_late_compilation_counts_as_start():
    findings.timing([20, 21, 23, 34, 37], 37, steps=[10, 10, 20, 10, 30])
    assert (recorded()[0]["steps_per_second"], recorded()[0]["fixed_seconds"]) == (10, 29)


def test_the_costliest_kernel_is_found_inside_a_loop_with_its_calls():
    @jax.jit
    def work(x):
        return jax.lax.fori_loop(0, 7, lambda _, x: jnp.sort(x[::-1]), x) + 1

    x = work(jnp.asarray(np.random.default_rng(0).normal(size=100_000))).block_until_ready()
    with kernels.recorded():
        work(x).block_until_ready()
    first = recorded()[0]["kernels"][0]
    assert ("sort" in first["name"].lower(), first["calls"] % 7) == (True, 0)
    assert sum(kernel["share"] for kernel in kernels.costliest(".", 100)) == pytest.approx(1)


def test_a_profiler_that_fails_stops_nothing(monkeypatch):
    monkeypatch.setattr(jax.profiler, "trace", lambda *_, **__: 1 / 0)
    with kernels.recorded():
        findings.record("worked")
    assert [x.get("outcome", x["kind"]) for x in recorded()][:2] == ["not run", "worked"]


def test_the_workloads_have_the_sizes_and_limits_of_the_real_models():
    works = sizes.table(on_card=True)
    sft, ragged, large = (works[name] for name in ("sft-ragged", "grpo-ragged", "grpo-7b"))
    assert (round(sft.shape.weights, -7), round(large.shape.weights, -8)) == (0.49e9, 7.6e9)
    assert ragged.steps / ragged.rows == pytest.approx(340, abs=2)
    # The rule of thumb is 6 operations for each weight and token. Attention adds to that about
    # what the head saves on the prompts.
    assert 1 / limits.steps_per_second(sft, 1, np.inf) == pytest.approx(6 * 0.49e9, rel=0.03)
    # A decoding step reads all but the embedding, at 2 bytes a weight, for its 64 rows.
    assert 64 / limits.steps_per_second(large, np.inf, 1) == pytest.approx(2 * 7.07e9, rel=0.05)


def test_a_model_is_written_once_in_shards_whose_rows_all_differ(monkeypatch):
    monkeypatch.setattr(models, "_BLOCK", 1009)
    monkeypatch.setattr(models, "_SHARD_BYTES", 20_000)
    shape = dataclasses.replace(sizes.of("grpo-7b").shape, layers=2)
    folder = models.shared(shape)
    monkeypatch.setattr(models, "write", None)
    assert models.shared(shape) == folder
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 2
    tensors = {x: safe_open(folder / file, "np").get_tensor(x) for x, file in places.items()}
    matrices = [x.astype(np.float32) for x in tensors.values() if x.ndim == 2]
    assert sum(x.size for x in matrices) == shape.weights
    assert all(len(np.unique(x, axis=0)) == len(x) for x in matrices)


def test_a_package_that_is_missing_or_too_old_is_named(monkeypatch):
    assert needs.problem() is None
    versions = {"gymnasium": None, "transformers": "4.57.1", "tyro": None}
    monkeypatch.setattr(needs, "installed", lambda name: versions.get(name, "99.0.dev0"))
    assert re.search(r"lacks gymnasium>=[\d.]+, transformers>=[\d.]+ To", needs.problem())


@pytest.mark.parametrize(
    "flags",
    [
        ["--minutes", "0"],
        ["--minutes", "nan"],
        ["--output", "file/x"],
        ["nonsense"],
        ["checks", "--only", "peers"],
    ],
)
def test_bad_flags_are_named(flags, capsys):
    Path("file").touch()
    with pytest.raises(SystemExit):
        command.main(flags)
    assert flags[-1] in capsys.readouterr().err.splitlines()[-1]
