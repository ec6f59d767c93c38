"""What the command ran on."""

import os
import platform
import subprocess
import time
import traceback
from pathlib import Path

from benchmarks.accelerator import findings
from benchmarks.accelerator.needs import ROOT, installed

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers", "crc32c"),
    *("torch", "trl", "liger-kernel", "stable-baselines3", "rejax", "gymnax", "rsl-rl-lib"),
    *("gymnasium", "mujoco", "ale-py"),
)


def describe():
    """All that can be known without JAX."""
    columns = "name", "memory.total", "driver_version", "compute_mode"
    rows = _output("nvidia-smi", f"--query-gpu={','.join(columns)}", "--format=csv,noheader")
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cards": [dict(zip(columns, row.split(", "), strict=False)) for row in rows],
        "processor": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "commit": commit(ROOT),
        "versions": {"Python": platform.python_version()}
        | {name: version for name in _PACKAGES if (version := installed(name))},
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }


def commit(root):
    """An archive that is unpacked inside another repository has none."""
    top = _output("git", "-C", root, "rev-parse", "--show-toplevel")
    if not top or Path(top[0]).resolve() != Path(root).resolve():
        return "unknown"
    described = _output("git", "-C", root, "describe", "--always", "--dirty", "--exclude=*")
    return described[0] if described else "unknown"


def ask_jax():
    """A stage, so that the parent never opens the card, and outlives a driver that hangs."""
    import jax

    devices = jax.devices()
    kind = devices[0].device_kind
    findings.record("devices", platform=jax.default_backend(), device=kind, devices=len(devices))
    try:
        findings.record("ceilings", **_ceilings(jax.default_backend()))
    except Exception:  # Every other stage can do without them.
        traceback.print_exc()


def _ceilings(platform):
    """Operations a second in a bfloat16 product, and bytes read and written in a copy."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    side, words = (256, 2**22) if platform == "cpu" else (8192, 2**29)
    # A card multiplies zeros faster than it does real numbers.
    numbers = np.random.default_rng(0).normal(size=100_003).astype(jnp.bfloat16)
    matrix = jnp.asarray(np.resize(numbers, (side, side)))
    # Tuning Triton's products would take longer than all the rest.
    options = {"xla_gpu_enable_triton_gemm": False} if platform == "gpu" else None

    def seconds(function, x, repeats=10):
        program = jax.jit(function).lower(x).compile(options)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(repeats):
                result = program(x)
            result.block_until_ready()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    return {
        "flops": 2 * side**3 / seconds(lambda x: x @ x, matrix),
        "bandwidth": 2 * 4 * words / seconds(lambda x: x + 1, jnp.zeros(words, jnp.int32)),
    }


def has_card(machine):
    # nvidia-smi itself fails where the driver and its libraries differ.
    return bool(machine["cards"] or list(Path("/dev").glob("nvidia[0-9]*")))


def stages_at_once(machine):
    """Stages spend their time compiling: for a card on one or two cores, and for a CPU on one."""
    if machine["platform"] == "cpu":
        return machine["cores"]
    exclusive = any(card.get("compute_mode") != "Default" for card in machine["cards"])
    if exclusive or machine["platform"] == "tpu":
        return 1
    return max(1, machine["cores"] * 3 // 4)


def _output(*command):
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=15, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
