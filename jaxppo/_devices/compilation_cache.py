"""Keeps what XLA compiles for jaxppo on disk, for later processes. It changes no JAX setting.

JAX's own cache is one for the process: once on, it takes every thread's programs. Its public
`serialize_executable` covers neither `jit`, nor eager operations, nor host callbacks. So this wraps
the private function that all of those go through, and passes on whatever is not jaxppo's.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, compiler

from jaxppo._devices.cache_folder import CacheFolder, default_path
from jaxppo._utils.cache_scope import scope

_MOST_BYTES = 1 << 30
_CPU_TRAITS = re.compile(r"^(?:vendor_id|model|model name|flags|Features|CPU part|isa)\s*:.*", re.M)
_compile_with_jax = compiler.compile_or_get_cached
_folder_at = functools.cache(CacheFolder)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Caches what this thread compiles, except within `cache_scope.uncached`. Also a decorator."""
    if compiler.compile_or_get_cached is _compile_with_jax:
        compiler.compile_or_get_cached = _compile_or_load
    before, scope.uses_disk = scope.uses_disk, True
    try:
        yield
    finally:
        scope.uses_disk = before


def _compile_or_load(*arguments: Any, **keywords: Any) -> Any:
    compile_anew = functools.partial(_compile_with_jax, *arguments, **keywords)
    if not (scope.uses_disk and (folder := _folder())):
        return compile_anew()
    # Whatever fails in the cache, compiling gives the same program.
    key = None
    with contextlib.suppress(Exception):
        backend, module, devices, options, callbacks, device_list = arguments[:6]
        key = _key(backend, module, devices, options, callbacks)
        if key and (stored := folder.read(key)):
            rest = [callbacks] if callbacks else []
            return backend.deserialize_executable(stored, device_list, options, *rest)
    executable = compile_anew()
    if key:
        with contextlib.suppress(Exception):
            folder.write(key, executable.serialize())
    return executable


def _folder() -> CacheFolder | None:
    """None if there is no safe place, or the user has settled the matter in JAX's settings."""
    config: Any = jax.config
    if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
        return None
    # Processes tune kernels together, so none may skip a compilation. PGLE compiles twice.
    if jax.distributed.is_initialized() or config.jax_enable_pgle:
        return None
    path, limit = default_path(), config.jax_compilation_cache_max_size
    folder = _folder_at(path, _MOST_BYTES if limit < 0 else limit) if path and limit else None
    return folder if folder and folder.make_private() else None


def _key(
    backend: Any, module: Any, devices: np.ndarray, options: Any, callbacks: Sequence[Any]
) -> str | None:
    """JAX's key holds the program, its options, XLA's flags and version, and the devices' kind."""
    if options.executable_build_options.debug_options.xla_dump_to:  # Only a compilation dumps.
        return None
    # JAX 0.10.1 prints false alarms of a wrong CPU for each program that it loads.
    if backend.platform == "cpu" and jax.__version_info__ < (0, 10, 2):
        return None
    # A CPU's program refers to its callbacks by position, and gets them anew when it is loaded.
    if callbacks and backend.platform != "cpu":
        return None
    parts = cache_key.get(module, devices, options, backend), jax.__version__, _host()
    kinds = [device.device_kind for device in devices.flat]
    return hashlib.sha256(repr((parts, kinds)).encode()).hexdigest()


@functools.cache
def _host() -> tuple[Any, ...]:
    """What XLA fits a CPU's code to. Machines of several kinds may share one home."""
    try:
        traits = sorted(set(_CPU_TRAITS.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        traits = []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return platform.machine(), traits or platform.node(), cores
