"""Which back end a program is traced for, and what suits it."""

import contextlib
from typing import Any

import jax

# Weights and Adam's moments of this many numbers take 200 MB, so a second copy does no harm.
_SMALL_MODEL = 1 << 24
_UNROLLED_STEPS = 8
_AMPERE = 8.0
# A layer's outputs for so many steps stay in the caches, and still make for efficient products. It
# does not follow the number of cores, because then so would a run's rounding.
_STEPS_IN_CACHE = 4096


def as_accelerator() -> contextlib.AbstractContextManager[None]:
    """Assumes a GPU where there is only a CPU."""
    return assume("gpu" if on_cpu() else platform())


def compute_capability() -> float | None:
    """That of this machine's NVIDIA card, if it has one."""
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_cuda else None


def has_bfloat16() -> bool:
    """Whether its products are the faster ones. A card that is only assumed is a recent one."""
    return not on_cpu() and (compute_capability() or _AMPERE) >= _AMPERE


def branches_on_host() -> bool:
    """Whether a branch, or a loop whose length the data decide, stops the device for the host."""
    return platform() == "gpu"


def straight_line(weights: Any) -> bool:
    """Whether work with these weights is better done and thrown away than branched around."""
    return branches_on_host() and sum(x.size for x in jax.tree.leaves(weights)) <= _SMALL_MODEL


def unroll() -> int:
    """Steps of a light loop to write out. On a GPU they then share the kernels that store them."""
    return _UNROLLED_STEPS if branches_on_host() else 1


def parts_for_cache(rows: int, steps_each: int = 1) -> int:
    """In how many equal parts a network should take these rows, for the sake of a CPU's caches."""
    fewest = -(-rows * steps_each // _STEPS_IN_CACHE) if on_cpu() else 1
    return next((n for n in range(fewest, 4 * fewest) if rows % n == 0), 1)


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
