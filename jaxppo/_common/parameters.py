"""What a user's function can be given by name."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any


def names_taken(function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Those that it names, or all if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [name for name in offered if takes_all or name in parameters]


def home_of(function: Any) -> str:
    """Names the module with a function's code. `__module__` may be copied by a wrapper."""
    if hasattr(function, "__globals__"):
        return function.__globals__.get("__name__") or ""
    return type(function).__module__
