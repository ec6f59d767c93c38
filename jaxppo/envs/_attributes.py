"""Reads and replaces a JAX env's attributes by dotted path, as in `params.gravity`."""

import copy
from collections.abc import Mapping
from typing import Any

from jaxppo._utils.messages import suggest


def attribute_of(owner: Any, path: str) -> Any:
    for name in path.split("."):
        if not hasattr(owner, name):
            known = [x for x in dir(owner) if not x.startswith("_")]
            raise AttributeError(f"{type(owner).__name__} has no {name!r}. {suggest(name, known)}")
        owner = getattr(owner, name)
    return owner


def with_attributes(owner: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a copy. It skips the class's own checks, which could not read a traced value."""
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        old = attribute_of(owner, name)
        new = with_attributes(old, {rest: value}) if rest else value
        if isinstance(owner, tuple):
            owner = owner._replace(**{name: new})  # type: ignore[attr-defined]
        else:
            owner = copy.copy(owner)
            object.__setattr__(owner, name, new)
    return owner
