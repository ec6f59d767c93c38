"""Which kind of device a program is traced for."""

import contextlib

import jax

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
