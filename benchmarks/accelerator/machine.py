"""What the command ran on."""

import os
import platform
import subprocess
from pathlib import Path

from benchmarks.accelerator import findings
from benchmarks.accelerator.needs import ROOT, installed

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers", "crc32c"),
    *("torch", "trl", "stable-baselines3", "rejax"),
)


def describe():
    """All that can be known without JAX."""
    columns = "name", "memory.total", "driver_version", "compute_mode"
    rows = _output("nvidia-smi", f"--query-gpu={','.join(columns)}", "--format=csv,noheader")
    commit = _output("git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*")
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cards": [dict(zip(columns, row.split(", "), strict=False)) for row in rows],
        "processor": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "commit": commit[0] if commit else "unknown",
        "versions": {"Python": platform.python_version()}
        | {name: version for name in _PACKAGES if (version := installed(name))},
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }


def ask_jax():
    """A stage, so that the parent never opens the card, and outlives a driver that hangs."""
    import jax

    devices = jax.devices()
    kind = devices[0].device_kind
    findings.record("devices", platform=jax.default_backend(), device=kind, devices=len(devices))


def has_card(machine):
    # nvidia-smi itself fails where the driver and its libraries differ.
    return bool(machine["cards"] or list(Path("/dev").glob("nvidia[0-9]*")))


def checks_at_once(machine):
    """Checks spend their time compiling, each on one or two cores."""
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
