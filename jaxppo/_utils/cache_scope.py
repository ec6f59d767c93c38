"""Says whether this thread runs jaxppo's code, whose programs go to the compilation cache.

It is apart from `_devices/compilation_cache.py` so that code without JAX can call a user's.
"""

import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Scope(threading.local):
    is_cached = False


scope = _Scope()


def uncached(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps a user's Python function, so that what it compiles for itself is left to JAX."""

    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        before, scope.is_cached = scope.is_cached, False
        try:
            return function(*arguments, **keywords)
        finally:
            scope.is_cached = before

    return call
