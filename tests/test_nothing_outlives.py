"""Workers, and the processes that their envs start, end with the run."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

TESTS = Path(__file__).parent


@contextlib.contextmanager
def running(kind, cores=2):
    """Gives the script's process and all that it has started, which must end with it."""
    command = [sys.executable, "-c", f"import simulators; simulators.main({kind!r}, {cores})"]
    environment = os.environ | {"PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as script:
        assert script.stdout.readline() == b"ready\n"
        started = psutil.Process(script.pid).children(recursive=True)
        try:
            assert len(started) == 7  # Two workers, four simulators and the reaper.
            yield script, started
            wait_until(lambda: not any(map(is_alive, started)))
        finally:
            script.kill()
            for process in filter(is_alive, started):
                process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finish(script):
    script.stdin.write(b"\n")
    assert script.wait() == 0


def endings():
    return [int(path.read_text()) for path in Path().glob("*.ended")]


@pytest.mark.parametrize(("kind", "cores"), [("spawned", 2), ("forked", 2), ("forked", 4)])
def test_an_env_can_terminate_its_simulator(kind, cores):
    with running(kind, cores) as (script, _):
        finish(script)
    assert endings() == [-signal.SIGTERM] * 4


def test_a_simulator_that_its_env_forgets_is_ended():
    with running("forgotten") as (script, _):
        finish(script)


def test_the_envs_of_a_killed_run_are_closed():
    with running("spawned") as (script, _):
        script.kill()
    assert endings() == [-signal.SIGTERM] * 4


def test_workers_that_are_stuck_in_native_code_end_with_a_killed_run():
    with running("stuck") as (script, _):
        script.stdin.write(b"\n")
        wait_until(lambda: len(list(Path().glob("*.stuck"))) == 2)
        os.killpg(script.pid, signal.SIGKILL)


def test_workers_outlast_a_signal_to_the_whole_job():
    with running("spawned") as (script, started):
        for process in started:
            if process.ppid() == script.pid and process.children():
                process.terminate()
        finish(script)
    assert endings() == [-signal.SIGTERM] * 4
