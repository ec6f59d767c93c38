import errno
import os
import re
from pathlib import Path

import pytest
from probes import tiny

import jaxppo
from jaxppo._store.folder import RunFolder


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)


def left_by_another_host(folder, content="4321\nnode-17\n"):
    path = Path(folder, ".lock").absolute()
    path.parent.mkdir()
    path.write_text(content)
    return path


def enter(folder):
    with RunFolder(folder).locked():
        pass


@pytest.mark.parametrize(
    ("content", "holder"), [("4321\nnode-17\n", "process 4321 on node-17"), ("", "left no name")]
)
def test_a_killed_runs_lock_names_its_holder_and_the_way_out(no_flock, content, holder):
    path = left_by_another_host("run", content)
    with pytest.raises(RuntimeError, match=f"{holder}.* delete {re.escape(str(path))}, and"):
        enter("run")
    assert path.read_text() == content
    path.unlink()
    enter("run")
    assert os.listdir("run") == []


def test_a_live_lock_holds_without_flock(no_flock):
    with RunFolder("run").locked(), pytest.raises(RuntimeError, match=f"process {os.getpid()} on"):
        enter("run")


def test_a_host_with_flock_respects_the_lock_of_one_without():
    left_by_another_host("run")
    with pytest.raises(RuntimeError, match="process 4321 on node-17"):
        enter("run")


def test_a_killed_sweep_names_its_members_locks_too():
    left_by_another_host("sweep")
    left_by_another_host("sweep/member")
    with pytest.raises(RuntimeError, match=r"sweep/\.lock and the members' .*sweep/\*/\.lock"):
        jaxppo.sweep(tiny(run_dir="sweep"), {"seed": [0]})


def test_nobody_is_told_to_delete_a_flock_which_is_always_live():
    with RunFolder("run").locked(), pytest.raises(RuntimeError, match="already training") as error:
        enter("run")
    assert "delete" not in str(error.value)
