"""Shared memory, this process's share of the envs, and the choice of a number of workers."""

import contextlib
import copy
import functools
import os
import random
import sys
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import Gives, HostCounter, HostMenu, UsesGlobals
from probes import assert_trees_close

from jaxppo._python_envs import mailbox, worker_count
from jaxppo._python_envs.spaces import stack
from jaxppo.envs import open_env

NESTED = spaces.Dict(a=spaces.Box(0, 255, (3, 2), np.uint8), b=spaces.Tuple([spaces.Discrete(4)]))


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(worker_count, "cores", lambda: 4)


def play(make, workers, steps=7):
    with open_env(make, 5, workers) as envs:
        results = [envs.reset(range(5))]
        envs.action_space.seed(0)
        for _ in range(steps):
            actions = [envs.action_space.sample() for _ in range(5)]
            results.append(envs.step(stack(envs.action_space, actions)))
        return results


def test_steps_are_the_same_and_outlast_later_ones():
    def make():
        return HostMenu(copy.deepcopy(NESTED), spaces.MultiDiscrete([2, 3]), "info")

    here, shared = play(make, 0), play(make, 2)
    assert_trees_close(*([x[0], *((view, o[:5]) for view, o in x[1:])] for x in (here, shared)))
    assert [x[1].endings for x in here[1:]] == [x[1].endings for x in shared[1:]]


@pytest.mark.parametrize(("workers", "cores", "here"), [(1, 4, 1), (1, 1, 0), (3, 4, 0)])
def test_this_process_takes_a_share_if_a_core_and_an_env_are_left(
    workers, cores, here, monkeypatch
):
    def make():
        env = HostCounter()
        env.pid = os.getpid()
        return env

    monkeypatch.setattr(worker_count, "cores", lambda: cores)
    with open_env(make, 3, workers) as envs:
        pids = envs.get("pid")
    assert (pids.count(os.getpid()), len(set(pids))) == (here, workers + here)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit")]
)
def test_an_error_in_this_processs_share_reads_as_a_workers(fault, message):
    def make(main=os.getpid()):  # noqa: B008
        return gymnasium.wrappers.TransformReward(
            HostCounter(), lambda x: fault() if os.getpid() == main else x
        )

    with pytest.raises(RuntimeError, match=f"An env worker failed with {message}"):
        play(make, 1)


def test_the_pool_opens_before_its_workers_have_started(tmp_path):
    def make(main=os.getpid()):  # noqa: B008
        while os.getpid() != main and not (tmp_path / "open").exists():
            time.sleep(0.01)
        env = HostCounter()
        env.observation_space = spaces.Box(0, 1, (10**5,))  # More than a pipe holds.
        env.table = None
        return env

    with open_env(make, 2, 1) as envs:
        (tmp_path / "open").touch()
        envs.set("table", bytes(10**6))
        assert [len(x) for x in envs.get("table")] == [10**6] * 2


def test_this_processs_share_has_global_generators_of_its_own():
    def draws(seed):
        random.seed(seed)
        np.random.seed(seed)
        observation = play(UsesGlobals, 1, 2)[-1][0].observation
        assert random.random() == random.Random(seed).random()
        assert np.random.rand() == np.random.RandomState(seed).rand()
        return observation

    first = draws(1)
    np.testing.assert_array_equal(first, draws(1))
    assert len(np.unique(first)) == first.size


def test_a_mailbox_follows_changes_of_type_and_size():
    file = mailbox.new_file()
    with contextlib.closing(mailbox.Mailbox(file)) as near:
        far = mailbox.Mailbox(os.dup(file))
        small, large, text = [np.arange(3), np.ones(0)], [np.eye(900)], [np.array([None, "a"])]
        for arrays in (small, small, large, text, large, [small[0].astype("f4")], small):
            for sender, receiver in ((near, far), (far, near)):
                taken = receiver.take(sender.put(arrays))
                for x, y in zip(taken, arrays, strict=True):
                    np.testing.assert_array_equal(x, y, strict=True)
        assert near.put(small) is None
        far.close()


@pytest.mark.parametrize(
    ("seconds", "envs", "steps", "cores", "workers"),
    [
        (5e-6, 8, 10**6, 8, 0),  # The step costs less than the exchange.
        (1e-2, 8, 10**4, 8, 7),
        (1e-2, 8, 10**4, 6, 3),  # Five workers would leave some process with two envs too.
        (1e-3, 8, 5, 8, 0),  # The run is too short to pay for their start.
        (4e-5, 16, 2560, 2, 1),  # 40,000 steps of MuJoCo are not.
        (1e-2, 8, 10**4, 1, 0),
    ],
)
def test_the_fastest_number_of_workers(seconds, envs, steps, cores, workers):
    assert worker_count.fastest(seconds, envs, steps, cores) == workers


def test_auto_measures_an_extra_env_with_allowed_actions():
    class Slow(HostMenu):
        def step(self, action):
            time.sleep(0.01)
            result = super().step(action)
            assert result[1] == 1
            return result

    make = functools.partial(Slow, spaces.Discrete(2), spaces.MultiDiscrete([2, 3]), "method")
    with open_env(make, 2, "auto", steps=10**5) as envs:
        assert "1 worker process and this one" in envs.description
    with open_env(functools.partial(Gives, spaces.Discrete(2), 0), 2, "auto", steps=10) as envs:
        assert "in this process" in envs.description
    with open_env("CartPole-v1", 2, "auto") as env:
        assert env.max_steps == 500
