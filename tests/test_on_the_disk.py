"""What a power cut cannot take, and what is left to do after one that took something."""

import errno
import os
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from folders import contents
from probes import assert_trees_close, tiny

import jaxppo
from jaxppo._store.checkpoints import Checkpoints
from jaxppo._store.folder import RunFolder
from jaxppo._tools.plots.curves import find_groups
from jaxppo._utils import files
from jaxppo.lm.models import export
from jaxppo.run.best import Best
from jaxppo.run.journal import RunCounters
from jaxppo.task import Evaluator

SEEDS = {"seed": [0, 1, 2]}


class Disk:
    """Notes each moment at which a power cut would lose something that was thought saved."""

    def __init__(self, monkeypatch):
        self.synced, self.unsynced, self.faults = set(), {}, []
        self.placed, self.retired = [], []
        for name, before in {"fsync": self.sync, "rename": self.move, "replace": self.move}.items():
            monkeypatch.setattr(os, name, self.watched(getattr(os, name), before))

    @staticmethod
    def watched(function, before):
        return lambda *arguments: before(*arguments) or function(*arguments)

    @staticmethod
    def version(status):
        return status.st_ino, status.st_size, status.st_mtime_ns

    def sync(self, file):
        self.synced.add(self.version(os.fstat(file)))
        self.unsynced.pop(os.fstat(file).st_ino, None)

    def move(self, source, target):
        source, target = Path(source).absolute(), Path(target).absolute()
        folder = target.parent.stat().st_ino
        if target.suffix == ".draft-old":
            self.retired.append(target.parent.name)
            self.faults += [f"{source} went early"] * (folder in self.unsynced)
        elif target.name.isdecimal() or source.parent.name.startswith(".jaxppo-draft"):
            needed = [source, *source.rglob("*")]
            if target.parent.name == "latest":
                needed += [target.parents[2] / name for name in ("run.json", "metrics.jsonl")]
            self.faults += [f"{x} is not synced" for x in needed if not self.holds(x)]
            self.placed.append(target.parent.name if target.name.isdecimal() else target.name)
            self.unsynced[folder] = target

    def holds(self, path):
        return self.version(path.stat()) in self.synced

    def check(self):
        assert (self.faults, self.unsynced) == ([], {})
        inodes = {inode for inode, *_ in self.synced}
        ways = {x for path in Path().rglob("checksums.json") for x in path.parents}
        assert [x for x in ways if x.stat().st_ino not in inodes] == []


@pytest.mark.parametrize("members", [None, SEEDS], ids=["run", "sweep"])
def test_the_new_is_synced_before_it_is_named_and_before_the_old_goes(members, monkeypatch):
    disk = Disk(monkeypatch)
    config = tiny(run_dir="new/run", checkpoint_every=1, keep_every=2)
    jaxppo.sweep(config, members) if members else jaxppo.train(config)
    disk.check()
    assert {"run.json", "latest", "best", "kept"} <= set(disk.placed)
    assert disk.retired.count("latest") == 2 * (3 if members else 1)


def test_exports_and_weights_in_use_are_synced(run, monkeypatch):
    checkpoint, disk = Checkpoints(run.run_dir / "checkpoints/latest", 2).at(4), Disk(monkeypatch)
    jaxppo.export_onnx(run.agent, "policy.onnx")
    checkpoint.link_weights(Path("used/4"))
    tokenizer = mock.Mock(save_pretrained=lambda x: (x / "a.json").write_text("1"))
    export.write(Path("out"), tokenizer, {}, "w.st", {"w": np.ones(2)})
    disk.check()
    assert disk.placed == ["policy.onnx", "used", "w.st", "a.json"]


def save(checkpoints, iteration):
    checkpoints.save(iteration, {"weights": {"w": jnp.ones(3)}}, {}, compact=True)


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC, errno.EINVAL])
def test_a_failed_sync_removes_nothing_unless_the_mount_has_none(number, monkeypatch):
    def fail(_):
        raise OSError(number, os.strerror(number))

    save(checkpoints := Checkpoints(Path("latest"), keep=1), 1)
    monkeypatch.setattr(os, "fsync", fail)
    if number == errno.EINVAL:
        save(checkpoints, 2)
    else:
        with pytest.raises(OSError, match="earlier ones are unharmed"):
            save(checkpoints, 2)
    assert os.listdir("latest") == ["2" if number == errno.EINVAL else "1"]


def test_jobs_wait_for_the_disk_together(monkeypatch):
    all_waiting = threading.Barrier(3, timeout=60)
    monkeypatch.setattr(os, "fsync", lambda _: all_waiting.wait())
    outcomes = files.with_shared_syncs([*[lambda: files.sync(Path())] * 3, lambda: 1 / 0])
    assert [type(x.exception()) for x in outcomes] == [*[type(None)] * 3, ZeroDivisionError]


def test_keeping_one_more_checkpoint_looks_at_none_of_the_others(monkeypatch):
    for iteration in (1, 2, 9):
        save(Checkpoints(Path("kept"), keep=0), iteration)
    save(kept := Checkpoints(Path("kept"), keep=0), 3)
    with monkeypatch.context() as patch:
        patch.delattr(os, "listdir")
        save(kept, 4)
    assert kept.iterations() == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxppo.train(tiny(run_dir=tmp_path_factory.mktemp("run")))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return jaxppo.sweep(tiny(run_dir=tmp_path_factory.mktemp("sweep")), SEEDS)


def empty(path):
    path.write_bytes(b"")


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(("kind", "harm"), [("run", empty), ("run", Path.unlink), ("member", zero)])
def test_whole_arrays_outlive_their_checksums(kind, harm, run, swept):
    source = run if kind == "run" else swept[0]
    shutil.copytree(source.run_dir, "run")
    for path in list(Path("run").rglob("checksums.json")):
        harm(path)
    for which in ("latest", "best", 4):
        with pytest.warns(jaxppo.TrainingWarning, match="has lost its checksums.json"):
            assert_trees_close(jaxppo.load("run", which).params, source.agent.params)
    with pytest.warns(jaxppo.TrainingWarning, match="has lost its checksums.json"):
        longer = jaxppo.train(tiny(run_dir="run", total_steps=320))
    np.testing.assert_array_equal(
        longer.history["time/seconds"][:4], source.history["time/seconds"]
    )


@pytest.mark.parametrize("part", ["weights", "training", "_CHECKPOINT_METADATA"])
def test_lost_checksums_do_not_hide_lost_arrays(part, run):
    shutil.copytree(run.run_dir, "run")
    folder = Path("run/checkpoints/latest/4")
    empty(folder / "checksums.json")
    paths = [x for x in (folder / part, *(folder / part).rglob("*")) if x.is_file()]
    empty(max(paths, key=lambda x: x.stat().st_size))
    with pytest.raises(OSError, match="4 is damaged"):
        jaxppo.train(tiny(run_dir="run", total_steps=320))


def test_a_damaged_best_falls_back_to_the_one_before():
    checkpoints = RunFolder("run").best
    best = Best(checkpoints, True, Evaluator(None))
    for iteration, score in enumerate([1.0, 2.0, 0.0, 3.0, 2.5], 1):
        best.offer({"w": jnp.full(1, score)}, RunCounters(iteration), "eval/return", score)
    assert checkpoints.iterations() == [2, 4]
    empty(Path("run/checkpoints/best/4/weights.msgpack"))
    with pytest.warns(jaxppo.TrainingWarning, match="back to iteration 2"):
        assert checkpoints.read_weights({"w": jnp.zeros(1)})[1]["w"] == 2


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("checkpoints/latest/4/weights.msgpack", empty),
        ("checkpoints/latest", shutil.rmtree),
        ("run.json", empty),
        ("run.json", Path.unlink),
        ("metrics.jsonl", lambda path: path.write_text("\0\0\n" + path.read_text())),
    ],
)
def test_a_damaged_member_is_kept_and_trains_again(name, harm, swept):
    shutil.copytree(swept.run_dir, "sweep")
    harm(Path("sweep/seed=1", name))
    damaged, whole = contents("sweep/seed=1"), contents("sweep/seed=0")
    with pytest.warns(jaxppo.TrainingWarning, match=re.escape("kept in sweep/seed=1.kept-1")):
        result = jaxppo.sweep(tiny(run_dir="sweep"), SEEDS)
    assert (contents("sweep/seed=1.kept-1"), contents("sweep/seed=0")) == (damaged, whole)
    assert_trees_close(result[1].agent.params, swept[1].agent.params)
    assert [member.final_return for member in result] == [member.final_return for member in swept]


def test_a_member_of_a_later_release_is_not_taken_for_damaged(swept):
    shutil.copytree(swept.run_dir, "sweep")
    Path("sweep/seed=1/run.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="seed=1"):
        jaxppo.sweep(tiny(run_dir="sweep"), SEEDS)
    assert not Path("sweep/seed=1.kept-1").exists()


def test_a_plot_leaves_out_a_damaged_member(swept):
    shutil.copytree(swept.run_dir, "sweep")
    empty(Path("sweep/seed=1/run.json"))
    with pytest.warns(UserWarning, match="leave out the member seed=1"):
        (histories,) = find_groups(["sweep"]).values()
    assert len(histories) == 2
