"""What the runner has chosen for the program that it traces. Anywhere else, nothing is chosen.

It reaches a collector through any wrappers, and leaves `task.iterate` free for `vmap` and `pmap`.
"""

import contextlib
from typing import NamedTuple

import jax
from jax.sharding import Mesh


class Layout(NamedTuple):
    mesh: Mesh | None = None
    """The devices that share the rows."""
    reset_pool: int | None = None
    """How many resets a rollout makes ahead."""


# A part of every `jit`'s cache key, so that a trace for one layout is never reused for another.
_current = jax.make_user_context(Layout())


def current() -> Layout:
    return _current.value


def tracing(
    mesh: Mesh | None, reset_pool: int | None = None
) -> contextlib.AbstractContextManager[None]:
    return _current(Layout(mesh, reset_pool))
