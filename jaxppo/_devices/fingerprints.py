"""Tells that two objects compute the same, where that is certain without running them."""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._utils.functions import home_of

# Their functions read nothing but their arguments, their closures and constants.
_PURE_PACKAGES = "jaxppo", "optax"
_PLAIN = types.NoneType, bool, int, float, str
_MOST_BYTES = 1 << 20
_definitions: dict[tuple[str, ...], Any] = {}
_editions = [object()]


class _Opaque(Exception):
    pass


def fingerprint(value: Any) -> Hashable | None:
    """Returns None for a value that holds a user's code, or anything else that may change.

    One of jaxppo's objects may have an `_identity`, which then stands for it.
    """
    try:
        return _of(value), _edition()  # In this order, an opaque value is spared the scan.
    except (_Opaque, RecursionError):
        return None


def _edition() -> object:
    """Changes when one of jaxppo's functions or constants is patched or reloaded."""
    now = dict(_defined_now())
    if any(now.get(name) is not old for name, old in _definitions.items()):
        _editions[0] = object()
        _definitions.clear()
    _definitions.update(now)
    return _editions[0]


def _defined_now() -> Iterator[tuple[tuple[str, ...], Any]]:
    for home, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if home.startswith("jaxppo.") else ():
            is_own_class = isinstance(value, type) and value.__module__ == home
            for part, x in [("", value), *(vars(value).items() if is_own_class else ())]:
                yield (home, name, part), x.__code__ if type(x) is types.FunctionType else x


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
    if kind is types.FunctionType and _is_pure(home := home_of(value)):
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
