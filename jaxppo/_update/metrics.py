"""Finds a family of metrics by name. A small run logs hundreds of iterations a second."""

import functools
from typing import Any


def names_under(prefix: str, metrics: dict[str, Any]) -> tuple[str, ...]:
    return _starting_with(prefix, tuple(metrics))


@functools.lru_cache(64)
def _starting_with(prefix: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.startswith(prefix))
