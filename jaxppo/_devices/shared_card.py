"""Leaves a simulator its share of a card, of which JAX would take three quarters at its start."""

import os
import sys
import warnings

import jax

SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_NEARLY_ALL = 0.95


def allocate_on_demand() -> None:
    """Has JAX take memory only as it needs it, unless it has started or the user has chosen."""
    if not any(map(os.environ.get, SHARE_VARIABLES)):
        os.environ.setdefault(_PREALLOCATE, "false")


def expect_simulator() -> None:
    """For a call that may start JAX before any env is known, as `load` does."""
    if "rsl_rl" in sys.modules:
        allocate_on_demand()


def warn_if_taken(device: jax.Device) -> None:
    """Warns if JAX, which has an array on the simulator's device, holds its whole share of that."""
    stats = device.memory_stats() or {}
    held, limit = stats.get("pool_bytes", 0), stats.get("bytes_limit", 0)
    is_idle = limit and stats.get("peak_bytes_in_use", 0) < limit / 2
    if is_idle and held > _NEARLY_ALL * limit and not any(map(os.environ.get, SHARE_VARIABLES)):
        warnings.warn(
            f"JAX holds {held / 1e9:.1f} GB of {device}, which a simulator outside JAX cannot use. "
            f"Set {_PREALLOCATE}=false before anything uses JAX.",
            stacklevel=1,
        )
