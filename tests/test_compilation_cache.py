"""A later process compiles nothing, the user's JAX is left alone, and no fault reaches a run."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo._devices import compilation_cache
from jaxppo._devices.cache_folder import CacheFolder
from jaxppo._devices.programs import Shared

TESTS = Path(__file__).parent
SCRIPT = """
import json, threading
import gymnasium, jax
from jax._src import compiler
from probes import tiny
import jaxppo

compiled, compile = [], compiler.backend_compile_and_load
def counting(backend, module, *rest):
    compiled.append(module.operation.attributes["sym_name"].value)
    return compile(backend, module, *rest)
compiler.backend_compile_and_load = counting

def own(name):
    function = lambda x: x + 1
    function.__name__ = name
    jitted = jax.jit(function)
    return lambda: jitted(1)

class Jitted(gymnasium.Wrapper):
    work = staticmethod(own("env"))
    def step(self, action):
        self.work()
        return super().step(action)

def callback(progress):
    settings.append(dict(jax.config.values))
    if progress.iteration == 1:
        own("callback")()
        (thread := threading.Thread(target=own("thread"))).start()
        thread.join()

settings = [dict(jax.config.values)]
own("before")()
config = tiny(env=lambda: Jitted(gymnasium.make("CartPole-v1")), callbacks=[callback], eval_every=4)
history = jaxppo.train(config).history
own("after")()
assert all(x == dict(jax.config.values) for x in settings)
print(json.dumps([compiled, list(map(float, history["update/weight_norm"]))]))
"""


def test_a_second_process_compiles_only_the_users_own_functions(tmp_path):
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}"}
    (tmp_path / "script.py").write_text(SCRIPT)
    (first, norms), (second, later_norms) = (
        json.loads(subprocess.check_output([sys.executable, "script.py"], env=environment))
        for _ in range(2)
    )
    own = [f"jit_{name}" for name in ("before", "env", "callback", "thread", "after")]
    assert second == own
    assert later_norms == norms

    folder = tmp_path / ".cache" / "jaxppo"
    assert 0 < len(list(folder.iterdir())) <= len(first) - len(own)
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])


@pytest.fixture
def set_jax():
    before = {}

    def update(name, value):
        before.setdefault(name, getattr(jax.config, name))
        jax.config.update(name, value)
        reset_cache()

    yield update
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


@pytest.fixture
def folder(tmp_path, monkeypatch, set_jax):
    """Puts jaxppo's cache in place of JAX's, which the other tests use."""
    set_jax("jax_compilation_cache_dir", None)
    set_jax("jax_enable_compilation_cache", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "jaxppo"


def counting():
    compile_ = compiler.backend_compile_and_load
    return mock.patch.object(compiler, "backend_compile_and_load", wraps=compile_)


def compiles(factor=3):
    """Whether XLA compiles a function that is new to this process."""
    with counting() as xla, compilation_cache.enabled():
        assert jax.jit(lambda x: factor * x)(np.int32(2)) == 2 * factor
    return xla.called


def test_a_language_models_programs_are_kept_and_its_rewards_are_not(folder, tmp_path):
    def reward(prompts, completions):
        return jax.jit(lambda x: x + 1)(np.float32([len(x) for x in completions]))

    model = write_model(tmp_path / "model", "gpt2", n_layer=1)
    config = tiny_rlhf(model, reward=reward)
    for name in ("first", "second"):
        jax.clear_caches()
        with counting() as xla:
            result = jaxppo.train(config.replace(run_dir=name))
    names = {call.args[1].operation.attributes["sym_name"].value for call in xla.call_args_list}
    assert result.iterations
    assert names == {"jit__lambda"}


def test_a_program_that_is_compiled_ahead_is_kept(folder):
    program = Shared(lambda x: x * 77123)
    program.compile_ahead(np.int32(1))
    assert program(np.int32(1)) == 77123
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    assert [compiles(), compiles()] == [True, False]
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.four_cpus
def test_a_stored_program_runs_on_its_devices_and_calls_its_own_callback(folder):
    mesh = jax.sharding.Mesh(jax.devices()[::-1], "x")
    ones = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, jax.P("x")))

    def run(factor):
        def program(x):
            return jax.pure_callback(lambda total: factor * total, np.float32(0), x.sum())

        with counting() as xla, compilation_cache.enabled():
            return jax.jit(program)(ones).item(), xla.called

    assert [run(2), run(3)] == [(16, True), (24, False)]


def test_an_entry_that_xla_refuses_is_replaced(folder):
    compiles()
    (entry,) = folder.iterdir()
    CacheFolder(folder, 1000).write(entry.name.removesuffix("-cache"), b"no program")
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_leaves_nothing(folder):
    with mock.patch("os.fdopen") as opened:
        opened.return_value.__enter__.return_value.write.side_effect = OSError(errno.ENOSPC, "")
        assert compiles()
    os.close(opened.call_args.args[0])
    assert not list(folder.iterdir())


@pytest.mark.parametrize("home", ["missing", "file"])
def test_without_a_home_nothing_is_kept(folder, tmp_path, monkeypatch, home):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file") if home == "file" else "")
    assert [compiles(), compiles()] == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_what_others_could_have_written_is_not_run(folder, monkeypatch):
    compiles()
    for path in (folder, *folder.iterdir()):
        path.chmod(0o777)
    assert [compiles(), compiles()] == [True, False]
    assert folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert [compiles(), compiles(4)] == [True, True]
    assert len(list(folder.iterdir())) == 1


def test_another_program_cpu_version_or_flag_has_its_own_entry(folder, monkeypatch):
    assert [compiles(), compiles(4)] == [True, True]
    for change in (
        mock.patch.object(compilation_cache, "_host", lambda: "another CPU"),
        mock.patch.object(jax, "__version__", "0.0.1"),
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_enable_fast_math=true"),
    ):
        with change:
            assert [compiles(), compiles()] == [True, False]
    assert not compiles()


def test_the_users_settings_win(folder, tmp_path, set_jax):
    set_jax("jax_enable_compilation_cache", False)
    assert [compiles(), compiles()] == [True, True]
    set_jax("jax_enable_compilation_cache", True)
    set_jax("jax_compilation_cache_dir", str(tmp_path / "own"))
    compiles()
    assert list((tmp_path / "own").iterdir())
    assert not folder.exists()


def test_the_entries_used_longest_ago_make_room(tmp_path):
    cache, random = CacheFolder(tmp_path, 10_000), np.random.default_rng(0)
    (tmp_path / "notes.txt").write_text("Not an entry.")
    for index in range(30):
        cache.write(str(index), random.bytes(1000))
        os.utime(tmp_path / f"{index}-cache", (index, index))
        assert cache.read("0")
        assert sum(path.stat().st_size for path in tmp_path.glob("*-cache")) <= 10_000
    kept = {path.name.removesuffix("-cache") for path in tmp_path.iterdir()}
    assert kept == {"notes.txt", "0", *map(str, range(22, 30))}


def test_writers_at_once_leave_whole_entries(tmp_path):
    versions = [np.random.default_rng(seed).bytes(100_000) for seed in range(4)]

    def write_and_read(data):
        cache = CacheFolder(tmp_path, 1 << 20)
        return [cache.write("key", data) or cache.read("key") in versions for _ in range(10)]

    with ThreadPoolExecutor(4) as threads:
        assert np.all(list(threads.map(write_and_read, versions)))
