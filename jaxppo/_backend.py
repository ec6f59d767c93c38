"""Which kind of device a program is traced for. Code that is tuned for one kind asks here."""

import contextlib
from typing import Any

import jax

# Weights and Adam's moments of this many numbers take 200 MB, so a second copy does no harm.
_SMALL_MODEL = 1 << 24
_UNROLLED_STEPS = 8

# A part of every `jit`'s cache key, so that a trace for one kind is never reused for another.
_assumed = jax.make_user_context(None)


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return _assumed.value or jax.default_backend()


def on_cpu() -> bool:
    return platform() == "cpu"


def assume(platform: str) -> contextlib.AbstractContextManager[None]:
    """Traces, in this thread, the code that is meant for `platform`. Any device can run it."""
    return _assumed(platform)


def as_accelerator() -> contextlib.AbstractContextManager[None]:
    """Assumes a GPU where there is only a CPU."""
    return assume("gpu" if on_cpu() else platform())


def branches_on_host() -> bool:
    """Whether a branch, or a loop whose length the data decide, stops the device for the host."""
    return platform() == "gpu"


def straight_line(weights: Any) -> bool:
    """Whether work with these weights is better done and thrown away than branched around."""
    return branches_on_host() and sum(x.size for x in jax.tree.leaves(weights)) <= _SMALL_MODEL


def unroll() -> int:
    """Steps of a light loop to write out. On a GPU they then share the kernels that store them."""
    return _UNROLLED_STEPS if branches_on_host() else 1
