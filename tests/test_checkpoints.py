"""A folder of checkpoints under any name, with a user's files in it and a reader beside it."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import pytest
from folders import ODD_NAMES, contents, put

from jaxppo._store import checkpoint, checksums, orbax_format
from jaxppo._store.checkpoint import Checkpoint
from jaxppo._store.checkpoints import Checkpoints

LIKE = {"w": jnp.zeros(3)}


def save(checkpoints, iteration, compact=True, value=None):
    weights = {"w": jnp.full(3, float(iteration if value is None else value))}
    checkpoints.save(iteration, {"weights": weights}, {"steps": iteration}, compact)


def read(checkpoints):
    iteration, weights = checkpoints.read_weights(LIKE)
    return iteration, weights["w"][0].item()


@pytest.mark.parametrize("name", [*ODD_NAMES, "link/../beside"], ids=ascii)
def test_any_path_holds_a_checkpoint(name):
    Path("far/away").mkdir(parents=True)
    Path("link").symlink_to("far/away")
    checkpoints = Checkpoints(Path(name, "latest"), keep=2)
    save(checkpoints, 4, compact=False)
    assert read(checkpoints) == (4, 4.0)
    assert checkpoints.at(4).notes() == {"steps": 4}
    assert Path(name, "latest/4/weights/manifest.ocdbt").is_file()
    assert set(os.listdir()) == {"far", "link", Path(name).parts[0]}


def test_arrays_that_were_stored_without_an_index_are_read():
    checkpoints = Checkpoints(Path("[old] proj"), keep=2)
    orbax_format._v1().save_checkpointables(
        checkpoints.folder / "4", {"weights": {"w": jnp.ones(3)}}
    )
    checksums.write(checkpoints.folder / "4")
    before = contents(".")
    assert Path("[old] proj/4/weights/manifest.ocdbt") not in before
    assert read(checkpoints) == (4, 1.0)
    assert contents(".") == before


def test_a_save_that_cannot_be_read_back_replaces_nothing(monkeypatch):
    checkpoints, write = Checkpoints(Path("best"), keep=1), orbax_format.save
    save(checkpoints, 1)

    def lose_the_arrays(folder, *arguments):
        write(folder, *arguments)
        (folder / "weights/manifest.ocdbt").unlink()
        shutil.rmtree(folder / "weights/ocdbt.process_0")

    monkeypatch.setattr(orbax_format, "save", lose_the_arrays)
    with pytest.raises(OSError, match="2 could not be written, and earlier ones are unharmed"):
        save(checkpoints, 2, compact=False)
    assert os.listdir("best") == ["1"]


@pytest.mark.parametrize("compact", [True, False])
def test_a_users_files_stay_where_they_are(compact):
    checkpoints = Checkpoints(Path("latest"), keep=1)
    save(checkpoints, 1, compact)
    own = ["my.draft.txt", "9.draft/a", "2024/plan", "77", "007/a", "٣/a", "1/why", "1/weights/a"]
    for name in own:
        put(f"latest/{name}", name)
    shutil.copytree("latest/1", "latest/1.backup")
    backup = contents("latest/1.backup")
    assert read(checkpoints) == (1, 1.0)
    save(checkpoints, 2, compact)
    assert checkpoints.iterations() == [2]
    assert [Path("latest", name).read_text() for name in own] == own
    assert set(contents("latest/1")) == {Path("why"), Path("weights/a")}
    assert contents("latest/1.backup") == backup


def test_a_file_with_a_name_that_is_needed_is_set_aside():
    put("latest/2")
    checkpoints = Checkpoints(Path("latest"), keep=1)
    with pytest.warns(UserWarning, match="kept as 2.kept-1"):
        save(checkpoints, 2)
    assert (read(checkpoints), Path("latest/2.kept-1").read_text()) == ((2, 2.0), "mine")


def test_a_checkpoint_that_is_a_link_is_not_emptied():
    checkpoints = Checkpoints(Path("latest"), keep=1)
    save(checkpoints, 1)
    Path("latest/1").rename("archive")
    Path("latest/1").symlink_to(Path("archive").absolute())
    before = contents("archive")
    save(checkpoints, 2)
    assert (checkpoints.iterations(), contents("archive")) == ([2], before)


@pytest.mark.parametrize("iteration", [3, 5, 7])
def test_a_kill_between_any_two_renames_leaves_a_best(iteration, monkeypatch):
    checkpoints, rename, kills = Checkpoints(Path("best"), keep=1), Path.rename, []
    save(checkpoints, 5, value=1)

    def watched(path, target):
        rename(path, target)
        kills.append(shutil.copytree("best", f"killed{len(kills)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        save(checkpoints, iteration, value=2)
    assert len(kills) == 2
    for left in (Checkpoints(Path(folder), keep=1) for folder in kills):
        assert read(left) in [(5, 1.0), (iteration, 2.0)]
        save(left, 9)
        assert os.listdir(left.folder) == ["9"]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("moment", ["damage", "private_copy", "restore"])
@pytest.mark.parametrize("step", [0, 1])
def test_a_reader_that_is_overtaken_starts_again(moment, step, large, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAX_BYTES_TO_COPY", 0 if large else 10**6)
    checkpoints, method, saves = Checkpoints(Path("best"), keep=1), getattr(Checkpoint, moment), []
    save(checkpoints, 1)

    def overtaken(*arguments):
        if len(saves) < 3:
            saves.append(len(saves) + 10)
            save(checkpoints, 1 + step * len(saves), value=saves[-1])
        return method(*arguments)

    monkeypatch.setattr(Checkpoint, moment, overtaken)
    with warnings.catch_warnings(action="error"):
        assert read(checkpoints)[1] == (1 if moment == "restore" and not large else 12)


def test_a_reader_in_another_thread_breaks_no_save():
    checkpoints = Checkpoints(Path("latest"), keep=2)
    save(checkpoints, 0, compact=False)
    with ThreadPoolExecutor(1) as thread:
        saving = thread.submit(lambda: [save(checkpoints, n, compact=False) for n in range(1, 20)])
        while not saving.done():
            iteration, value = read(checkpoints)
            assert value == iteration
        saving.result()
    assert read(checkpoints) == (19, 19.0)
