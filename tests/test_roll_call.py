"""Threads stand for processes, and a dict for the coordinator's store."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from jaxppo._devices.roll_call import RollCall


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return list(self.copy().items())


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)  # pytest sets it when a test fails.
    store = Store()
    calls = [RollCall(store, 2, index, patience=0.02) for index in (0, 1)]
    with ThreadPoolExecutor(1) as thread:
        yield *calls, thread.submit
        store.clear()
        store.update({f"jaxppo/stage/{index}": "-1" for index in (0, 1)})  # Ends any wait.


def run(call, fails=False):
    with contextlib.suppress(ZeroDivisionError), call.attending():
        if fails:
            raise ZeroDivisionError


def goes_on_waiting(future):
    return not wait([future], timeout=0.2).done


@pytest.mark.parametrize("fails", [False, True], ids=["done", "failed in both"])
def test_a_process_may_work_alone_between_runs_and_after_them(pair, fails):
    first, second, start = pair
    for _ in range(2):
        other = start(run, second, fails)
        assert goes_on_waiting(other)
        run(first, fails)
        other.result(timeout=30)
    other = start(second.leave)
    assert goes_on_waiting(other)
    first.leave()
    other.result(timeout=30)


def test_a_process_that_fails_alone_does_not_wait_for_those_that_need_it(pair):
    first, second, start = pair
    other = start(run, second, fails=True)
    with first.attending():
        other.result(timeout=30)
        with pytest.raises(RuntimeError, match="Process 0 is still in the run that failed"):
            start(run, second).result(timeout=30)
        start(second.leave).result(timeout=30)


def test_an_uncaught_error_does_not_wait(pair, monkeypatch):
    _, second, start = pair
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    assert start(second.leave).result(timeout=30) is None


def test_a_run_without_a_process_that_is_exiting_is_refused(pair):
    first, second, start = pair
    other = start(second.leave)
    with pytest.raises(RuntimeError, match=r"Process 1 is exiting.*same calls to train"):
        run(first)
    first.leave()
    other.result(timeout=30)
