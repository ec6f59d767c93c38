"""However a run ends, but for a kill, its last whole iteration is saved."""

import dataclasses
import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import jax.numpy as jnp
import pytest
from folders import stop_at
from host_envs import HostCounter
from probes import Counter, assert_same_run, assert_trees_close, tiny

import jaxppo
from jaxppo._store.folder import RunFolder
from jaxppo.run import compilation, signals
from jaxppo.run.tensorboard_logger import TensorBoard

ERRORS = [ZeroDivisionError, SystemExit, KeyboardInterrupt]


def saved(folder="run"):
    """The iteration of the latest checkpoint, which the log and the weights must agree with."""
    iteration = RunFolder(folder).latest.newest(whole=True)
    assert len(Path(folder, "metrics.jsonl").read_text().splitlines()) == iteration
    assert jaxppo.load(folder)._weights.return_moments.samples == 64 * iteration
    return iteration


def failing(fail, at=40):
    """An env that calls `fail` in a step: by default, of the third iteration."""

    class Failing(HostCounter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == at:
                fail()
            return super().step(action)

    return Failing


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("error", ERRORS)
def test_an_env_that_raises(error):
    with pytest.raises(error):
        jaxppo.train(tiny(env=failing(raising(error)), run_dir="run"))
    assert saved() == 2


def test_a_callback_that_exits():
    with pytest.raises(SystemExit):
        jaxppo.train(tiny(run_dir="run", callbacks=[lambda x: x.iteration == 3 and sys.exit()]))
    assert saved() == 3


@pytest.mark.parametrize(("method", "last"), [("log", 1), ("flush", 4)])
def test_a_logger_that_raises(method, last, monkeypatch):
    monkeypatch.setattr(TensorBoard, method, raising(BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        jaxppo.train(tiny(run_dir="run", callbacks=stop_at(last)))
    assert 1 <= saved() <= last


@pytest.mark.parametrize("every", [2, 4])
def test_an_evaluation_that_raises_is_made_up_for(every):
    config = tiny(env=Counter(), run_dir="run", eval_every=every, eval_env=HostCounter)
    with pytest.raises(ZeroDivisionError):
        jaxppo.train(config.replace(eval_env=failing(raising(ZeroDivisionError), at=1)))
    assert saved() == every
    assert_same_run(jaxppo.train(config), jaxppo.train(config.replace(run_dir="whole")), 0)
    assert_trees_close(*(jaxppo.load(folder, "best").params for folder in ("run", "whole")))


def test_a_sweep_saves_every_member_when_one_raises():
    config = tiny(env=Counter(), run_dir="sweep", eval_every=4, eval_env=HostCounter)
    broken = config.replace(eval_env=failing(sys.exit, at=1))
    with pytest.raises(SystemExit):
        jaxppo.sweep(broken, {"seed": [0, 1]})
    assert [saved(f"sweep/seed={seed}") for seed in (0, 1)] == [4, 4]
    assert jaxppo.sweep(config, {"seed": [0, 1]}).summary("eval/return")[0].scores == (3, 3)


def test_weights_that_overflow_inside_a_call_leave_the_iteration_before(monkeypatch):
    monkeypatch.setattr(compilation, "iterations_per_call", lambda _: 100)
    config = tiny(run_dir="run", total_steps=640, target_kl=None)
    with pytest.raises(RuntimeError, match="iteration 6 the weights stopped being finite"):
        jaxppo.train(config.replace(learning_rate=lambda n: jnp.where(n < 20, 1e-3, 1e30)))
    assert saved() == 5


@dataclasses.dataclass
class Hang:
    """Signals the run's process, and never returns."""

    number: int
    process: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self, *_):
        os.kill(self.process, self.number)
        while True:
            try:
                time.sleep(600)
            except Exception:
                continue


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_OF_GRACE", 0.01)


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_while_an_env_hangs(workers, short_grace):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    before = signal.signal(signal.SIGTERM, raising(SystemExit))
    try:
        with pytest.raises(SystemExit):
            jaxppo.train(tiny(env=failing(Hang(signal.SIGTERM)), workers=workers, run_dir="run"))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved() == 2


def test_ctrl_c_while_a_members_evaluation_hangs(short_grace):
    config = tiny(env=Counter(), eval_every=2, eval_env=failing(Hang(signal.SIGINT), at=1))
    with pytest.raises(KeyboardInterrupt):
        jaxppo.sweep(config.replace(run_dir="sweep"), {"seed": [0, 1]})
    assert [saved(f"sweep/seed={seed}") for seed in (0, 1)] == [2, 2]


def test_a_second_signal_ends_the_wait_and_still_saves(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_OF_GRACE", 600)

    def twice():
        signal.raise_signal(signal.SIGINT)
        Hang(signal.SIGINT)()

    with pytest.raises(KeyboardInterrupt):
        jaxppo.train(tiny(env=failing(twice), run_dir="run"))
    assert saved() == 2


def test_a_closed_terminal_ends_the_process_after_a_save(monkeypatch):
    ended = []
    monkeypatch.setattr(signal, "raise_signal", lambda number: ended.append((number, saved())))

    def hang_up(progress):
        assert callable(signal.getsignal(signal.SIGHUP))
        os.kill(os.getpid(), signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        jaxppo.train(tiny(run_dir="run", callbacks=[hang_up]))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert ended == [(signal.SIGHUP, 1)]
