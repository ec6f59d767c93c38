"""Sets JAX up for the tests and their subprocesses. They run on JAX's default device."""

import gc
import importlib.util
import os
import re
import signal
from pathlib import Path

import jax
import pytest

UNOPTIMISED = "--xla_backend_optimization_level=0"


def set_option(name, value):
    """For this process and its subprocesses, unless the user has set it."""
    if name.upper() not in os.environ:
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


def add_xla_flags(*flags):
    """The user's own come last, and so win."""
    others = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag not in flags]
    os.environ["XLA_FLAGS"] = " ".join([*flags, *others])


def may_use_an_accelerator():
    """Starts no backend, because that would fix the flags."""
    installed = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return installed and os.environ.get("JAX_PLATFORMS") != "cpu"


if may_use_an_accelerator():
    # Workers and subprocesses share the card, and each would claim three quarters of it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Tests compare with float32 answers, and runs with each other bit for bit.
    set_option("jax_default_matmul_precision", "highest")
    add_xla_flags("--xla_gpu_deterministic_ops=true")
else:
    # The tests' time goes to compiling small programs, so optimise them little.
    add_xla_flags(
        UNOPTIMISED,
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
    )
if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 4)

# Workers, subprocesses, other venvs and later runs share each compiled program. Its key holds
# the program, the flags and JAX's version. `pytest --cache-clear` empties the folder.
set_option("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".pytest_cache/d/compiled"))
set_option("jax_persistent_cache_min_compile_time_secs", 0)

# A shell's background job inherits an ignored Ctrl-C, which jaxppo would leave ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Imports and tracing make many objects that stay, and each full collection walks them all.
gc.set_threshold(50_000, 20, 20)


def pytest_configure(config):
    config.addinivalue_line("markers", "four_cpus: counts on JAX's devices being four CPUs")


def pytest_runtest_setup(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    if item.get_closest_marker("four_cpus") or any(x is jax.pmap for x in parameters):
        platforms = [device.platform for device in jax.devices()]
        if platforms != ["cpu"] * 4:
            pytest.skip(f"needs four CPU devices, and JAX's are {platforms}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With fewer than four devices, as on one card, a test that asks for more is skipped."""
    try:
        return (yield)
    except (ValueError, AssertionError) as error:
        shortage = re.search(r"devices is [2-4], but JAX sees \d", str(error))
        if shortage and jax.device_count() < 4:
            pytest.skip(shortage[0])
        raise


@pytest.fixture
def optimised(monkeypatch):
    """For a test that runs for longer than it compiles: jaxppo's own optimisation level applies."""
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(UNOPTIMISED, ""))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
