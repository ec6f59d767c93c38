import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import kills
import pytest
from host_envs import HostCounter
from probes import assert_trees_close, tiny

import jaxppo
from jaxppo.cli import main

TINY = [
    *("cartpole", "--num-envs", "4", "--rollout-steps", "16", "--network.hidden", "8"),
    *("--total-steps", str(64 * 24), "--checkpoint-every", "2", "--devices", "1"),
]


def test_kills_and_sigterm_change_nothing():
    draw = random.Random(0)
    cut_saves = [
        kills.kill(TINY, "killed", 2, 0),
        kills.kill(TINY, "killed", 6, draw.uniform(0, 0.1)),
        kills.kill(TINY, "killed", 12, draw.uniform(0, 0.1), signal.SIGTERM),
    ]
    assert cut_saves[0]
    assert not cut_saves[2]
    assert main(["train", *TINY, "--run-dir", "killed"]) == 0
    assert main(["train", *TINY, "--run-dir", "whole", "--checkpoint-every", "None"]) == 0
    assert kills.outcome("killed") == kills.outcome("whole")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return jaxppo.train(tiny(run_dir=tmp_path_factory.mktemp("run"), checkpoint_every=2))


def largest_file(folder):
    return max((p for p in Path(folder).rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: flip_a_bit(largest_file(folder / "weights")),
        lambda folder: largest_file(folder / "weights").write_bytes(b""),
        lambda folder: (folder / "_CHECKPOINT_METADATA").unlink(),
        lambda folder: shutil.rmtree(folder) or folder.mkdir(),
    ],
)
def test_loading_falls_back_from_a_damaged_checkpoint(saved, harm):
    shutil.copytree(saved.run_dir, "run")
    harm(Path("run/checkpoints/latest/4"))
    with pytest.warns(jaxppo.TrainingWarning, match="4 is damaged: .* back to iteration 2"):
        assert jaxppo.load("run")._weights.stats.samples == 128
    harm(Path("run/checkpoints/latest/2"))
    with pytest.raises(OSError, match="no other to fall back to"):
        jaxppo.train(tiny(run_dir="run"))
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 4


def test_a_resume_falls_back_and_mends_the_run(saved):
    shutil.copytree(saved.run_dir, "run")
    for part in ("latest/4/training", "best"):
        flip_a_bit(largest_file(f"run/checkpoints/{part}"))
    with pytest.warns(jaxppo.TrainingWarning, match="back to iteration 2"):
        jaxppo.train(tiny(run_dir="run"))
    assert kills.outcome("run") == kills.outcome(saved.run_dir)
    assert_trees_close(jaxppo.load("run", "best").params, saved.agent.params)


def test_a_full_disk_harms_nothing_saved():
    # A limit on the size of files fails a write as a full disk does, and needs no privileges.
    script = """
import resource, signal, jaxppo, probes
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
def fill(progress):
    if progress.iteration == 3:
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
network = jaxppo.networks.MLP((64, 64))
jaxppo.train(probes.tiny(run_dir="run", checkpoint_every=2, network=network, callbacks=[fill]))
"""
    paths = os.pathsep.join(map(str, (kills.ROOT, kills.ROOT / "tests")))
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert "4 could not be written, and earlier ones are unharmed: File too large" in done.stderr
    # orbax's threads may write on into a draft, which the next save then removes.
    assert [name for name in os.listdir("run/checkpoints/latest") if ".draft" not in name] == ["2"]
    assert jaxppo.load("run")._weights.stats.samples == 128


class Crashes(HostCounter):
    steps = 0

    def step(self, action):
        Path(f"{os.getpid()}.pid").touch()
        self.steps += 1
        if self.steps == 40:
            os._exit(7)
        return super().step(action)


def worker_is_alive():
    pids = [path.stem for path in Path().glob("*.pid")]
    assert pids
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True)
    return any(not state.startswith(b"Z") for state in states.stdout.split())


def test_a_crashing_worker_stops_the_run_after_a_save():
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with pytest.raises(RuntimeError, match="worker died with exit code 7"):
        jaxppo.train(tiny(env=Crashes, num_envs=2, workers=2, run_dir="run"))
    assert os.listdir("run/checkpoints/latest") == ["2"]
    assert not worker_is_alive()


def test_a_stuck_worker_does_not_outlive_a_killed_parent():
    script = """
import os, pathlib, time
from jaxppo._python_envs.worker_pool import WorkerPool
def stuck():
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)
WorkerPool(stuck, 1, 1)
"""
    environment = os.environ | {"PYTHONPATH": str(kills.ROOT)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as parent:
        kills.wait_for(parent, lambda: list(Path().glob("*.pid")))
        parent.kill()
    deadline = time.monotonic() + 120
    while worker_is_alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not worker_is_alive()
