"""XLA's options for our programs. They go with each program, and change no setting."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax

from jaxppo.types import Tree

# Below this many multiplications in a forward pass, waking a thread costs more than it saves.
_SMALL = 10_000_000
# XLA splits each sum into a tree of kernels. So few numbers need that for neither speed nor
# precision, and those kernels are a tenth of the compile time.
_SHORT_SUM = 1 << 14
# While it lasts, it takes up to half the time. A large model's time is in its products anyway.
_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def for_one_call() -> dict[str, Any]:
    """For a program that takes longer to compile than to run."""
    return _on("cpu", xla_backend_optimization_level=0, **_OLDER_GENERATOR)


def for_large_model() -> dict[str, Any]:
    # cuBLAS is as fast, in decoding too. Triton's products are each built in dozens of ways and
    # timed, which doubles the start, and picks badly while another program compiles.
    on_gpu = _on("gpu", xla_gpu_enable_triton_gemm=False)
    return _vectorized() | _on("cpu", **_OLDER_GENERATOR) | on_gpu


def for_many_calls(
    params: Tree, batch: int, rollout: int | None = None, *, on_host: bool = False
) -> dict[str, Any]:
    """For a program that applies `params` to `batch` steps at a time, of a `rollout` of so many.

    One that is `on_host` runs on the CPU, whatever JAX's default is.
    """
    options = _vectorized(on_host)
    size, skipped = sum(x.size for x in jax.tree.leaves(params)), []
    if batch * size < _SMALL:
        skipped.append("cpu-parallel-task-assigner")
    if rollout and max(rollout, size) <= _SHORT_SUM:
        skipped.append("tree_reduction_rewriter")
    passes = {"xla_disable_hlo_passes": ",".join(skipped)} if skipped else {}
    return options | _on("cpu", on_host, **passes)


def _vectorized(on_host: bool = False) -> dict[str, Any]:
    # Level 1 gives the speed of the default in three quarters of its compile time.
    return _on("cpu", on_host, xla_backend_optimization_level=1, xla_cpu_prefer_vector_width=512)


def _on(platform: str, on_host: bool = False, /, **options: Any) -> dict[str, Any]:
    """Leaves out those that the user has set."""
    flags, is_here = os.environ.get("XLA_FLAGS", ""), on_host or jax.default_backend() == platform
    return {name: value for name, value in options.items() if is_here and name not in flags}


_COMPILED = "/jax/core/compile/backend_compile_duration"
_LARGE_PROGRAM_SECONDS = 0.5


@contextlib.contextmanager
def trimming_after_compilation() -> Iterator[None]:
    """glibc keeps the compiler's freed scraps, as much as 500 MB, where arrays cannot use them."""

    def trim(event: str, duration_secs: float, **_: Any) -> None:
        large = event == _COMPILED and duration_secs > _LARGE_PROGRAM_SECONDS
        if large and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(trim)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(trim)
