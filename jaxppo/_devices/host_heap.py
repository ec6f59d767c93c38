"""Hands back the host memory that compiling a large model leaves behind."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from typing import Any

import jax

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
