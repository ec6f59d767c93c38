"""Tells that two objects compute the same, where that is certain without running them."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

# Their functions read nothing but their arguments, their closures and constants.
_PURE_PACKAGES = "jaxppo", "optax"
_PLAIN = types.NoneType, bool, int, float, str
_MOST_BYTES = 1 << 20


class _Opaque(Exception):
    pass


def fingerprint(value: Any) -> Hashable | None:
    """Returns None for a value that holds a user's code, or anything else that may change.

    One of jaxppo's objects may have an `_identity`, which then stands for it.
    """
    try:
        return _of(value)
    except (_Opaque, RecursionError):
        return None


def _of(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, repr(value)
    if kind is Mesh:
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _of_array(value)
    return kind, *map(_of, _parts(value))


def _parts(value: Any) -> Any:
    kind = type(value)
    if kind in (tuple, list):
        return value
    if kind is dict:
        return value.items()
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is types.MethodType:
        return value.__func__, value.__self__
    # Not by `__module__`, which a user's wrapper copies.
    if kind is types.FunctionType and _is_pure(home := value.__globals__.get("__name__", "")):
        code, held = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        place = home, code.co_qualname, code.co_firstlineno, code.co_code.hex()
        return place, held, value.__defaults__, value.__kwdefaults__
    if _is_pure(kind.__module__):
        if hasattr(value, "_identity"):
            return [value._identity]
        if isinstance(value, tuple):
            return value
        if dataclasses.is_dataclass(value) and kind.__dataclass_params__.frozen:
            return [getattr(value, x.name) for x in dataclasses.fields(value) if x.compare]
    raise _Opaque


def _of_array(array: Any) -> Hashable:
    is_readable = getattr(array, "is_fully_addressable", True) and isinstance(array.dtype, np.dtype)
    if not is_readable or array.dtype == object or array.nbytes > _MOST_BYTES:
        raise _Opaque
    digest = hashlib.sha256(np.asarray(array).tobytes()).digest()
    return array.shape, array.dtype, getattr(array, "weak_type", False), digest


def _is_pure(module: str) -> bool:
    return module.partition(".")[0] in _PURE_PACKAGES
