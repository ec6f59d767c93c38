"""What this thread may cache, which it does only while it runs one of jaxppo's public functions.

It needs no JAX, so that the code which steps Python envs can leave the scope.
"""

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Scope(threading.local):
    uses_disk = False
    """Whether compiled programs go to the compilation cache."""
    memo: dict[Any, Any] | None = None
    """Lasts for one call of `train`, `evaluate` or the like."""


scope = _Scope()


def once_per_call(make: Callable[[Any], _Result], source: Any) -> _Result | None:
    """Returns `make(source)`, made once in this call for that very object. None outside a call."""
    if scope.memo is None:
        return None
    if (key := (make, id(source))) not in scope.memo:
        scope.memo[key] = make(source), source  # Held, so that no other object takes its id.
    return scope.memo[key][0]


def uncached(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps a user's Python function, so that what it traces and compiles is left to JAX."""

    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        before = scope.uses_disk, scope.memo
        try:
            scope.uses_disk, scope.memo = False, None
            return function(*arguments, **keywords)
        finally:
            scope.uses_disk, scope.memo = before

    return call
