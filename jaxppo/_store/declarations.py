"""What a user's code was declared with: its source, a partial's arguments, a dataclass's fields.

Nothing here calls that code, and no name is special. Numbers and flags stay as they are, and all
else becomes a digest.
"""

import argparse
import collections
import contextlib
import copyreg
import dataclasses
import enum
import functools
import inspect
import itertools
import json
import math
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium
import numpy as np

from jaxppo._store import gym_envs
from jaxppo._store.digests import Digest
from jaxppo._store.digests import Keywords as Keywords
from jaxppo._store.gym_envs import Parts
from jaxppo._store.sources import is_in_package, is_installed, source_of

_MOST_DEPTH, _MOST_LISTED = 40, 32
_MOST_VISITS = {True: 200_000, False: 5_000}  # For what is declared, and for the rest.
# Of more than these, so many are compared, evenly spread. Declared JSON and arrays are read whole.
_MOST_ITEMS, _MOST_NUMBERS = 10_000, 1 << 22
_PLAIN = (types.NoneType, int, float, str, bytes, os.PathLike, enum.Enum, np.generic)
_SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
UNREADABLE = "unreadable"


class Entry(NamedTuple):
    value: Any
    """JSON, or a digest."""
    declared: bool
    """False for what code only has within its reach, such as a global, which may be anything."""
    unsalted_value: Any = None
    """The value as formats 1 and 2 may have stored it, if that was another way."""


@runtime_checkable
class HasWeights(Protocol):
    """An agent, of which a resume compares the weights and nothing else."""

    def _compared_weights(self) -> Any: ...


_Entries = Iterator[tuple[str, Entry]]


def entries_of(path: str, value: Any, without: Iterable[Any] = ()) -> dict[str, Entry]:
    """Flattens a function, an object or data into entries with dotted names.

    It does not look into the objects in `without`.
    """
    found: dict[str, Entry] = {}
    for name, entry in _Walk(without=without).entries("", path, value, True):
        if name in found and name.endswith(".source"):  # An argument may have that name too.
            found[f"{name}_code"] = found[name]
        found[name] = entry
    return found


def digest_of(value: Any) -> Digest:
    """Returns one digest of all of a value's entries."""
    return _joined(_Walk().entries("", "all", value, True))


def texts_in(value: Any) -> set[str]:
    """Returns the texts that some code holds or can reach."""
    texts: set[str] = set()
    list(_Walk(texts).entries("", "", value, True))
    return texts


def shared_entries(first: Any, last: Any) -> dict[str, Entry]:
    """Returns the entries that two new copies of an env share. The rest is random, or a count."""
    others = entries_of("env.made", last)
    return {name: x for name, x in entries_of("env.made", first).items() if others.get(name) == x}


def compared_fields(value: Any) -> dict[str, dataclasses.Field]:
    """Returns the fields of a dataclass that a run stores and a resume compares, by stored name.

    Those are the ones that `repr` and `==` use, unless a field's metadata has `stored_as`: another
    name, or None for a field that is neither stored nor compared.
    """
    names = {
        x: x.metadata.get("stored_as", x.name if x.init and x.repr and x.compare else None)
        for x in dataclasses.fields(value)
    }
    return {name: field for field, name in names.items() if name}


class _Walk:
    def __init__(
        self, texts: set[str] | None = None, in_bulk: bool = False, without: Iterable[Any] = ()
    ) -> None:
        self._texts, self._in_bulk, self._without = texts, in_bulk, set(map(id, without))
        self._visits = collections.Counter[bool]()
        self._reached: dict[int, Any] = {}

    def entries(
        self, owner: str, name: str, value: Any, declared: bool, parents: tuple[int, ...] = ()
    ) -> _Entries:
        """Yields a value's entries. One with no name, as a partial's function, has its owner's."""
        if (
            id(value) in parents
            or len(parents) > _MOST_DEPTH
            or self._is_over_budget(value, declared)
        ):
            return
        path = ".".join(filter(None, (owner, name)))
        if isinstance(value, str) and self._texts is not None:
            self._texts.add(value)
        if isinstance(value, (*_PLAIN, Digest)):
            yield path, Entry(_plain(value), declared, _unsalted(value))
            return
        if _is_bulk(value):
            yield path, Entry(self._digest(value, declared, parents), declared)
            return
        if name:
            yield path, Entry(_kind(value), declared)
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            yield f"{path}.function", Entry(_kind(value), declared)
        if id(value) in self._without:
            return
        if isinstance(value, types.FunctionType) and _is_users(value):
            source = source_of(value)
            if source and self._texts is not None:
                self._texts |= source.literals
            yield f"{path}.source", Entry(Digest.of(source.text) if source else UNREADABLE, True)
        if not declared:  # Helpers call each other, and there may be countless ways to each.
            if id(value) in self._reached:
                return
            self._reached[id(value)] = value
        yield from self._inner(path, value, declared, parents)

    def _inner(self, path: str, value: Any, declared: bool, parents: tuple[int, ...]) -> _Entries:
        parts: list[tuple[str, Any, bool]] = []
        with contextlib.suppress(Exception):  # What cannot be looked into can still train.
            parts.extend(_numbers(value, declared) if _is_array(value) else _parts(value))
        for name, part, own in parts:
            yield from self.entries(path, name, part, declared and own, (*parents, id(value)))

    def _digest(self, bulk: Any, declared: bool, parents: tuple[int, ...]) -> Digest:
        """Digests a collection in a walk of its own, so that it uses up no other's visits."""
        if declared and self._texts is None:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                return Digest.of(json.dumps(bulk, sort_keys=True, default=_as_json))
        walk = self if self._in_bulk else _Walk(self._texts, in_bulk=True)
        found = walk._inner("", bulk, declared, parents)
        return _joined((name, x) for name, x in found if x.declared or not declared)

    def _is_over_budget(self, value: Any, declared: bool) -> bool:
        if not declared and isinstance(value, types.FunctionType | type | Keywords):
            return False  # There is only so much code, and its source counts.
        self._visits[declared] += 1
        return self._visits[declared] > _MOST_VISITS[declared]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.tolist() if value.dtype.kind in "biu" else str(value)
    if not _is_table(value):
        raise TypeError
    return dict(value) if isinstance(value, Mapping) else list(value.items())


def _joined(entries: _Entries) -> Digest:
    return Digest.of(repr([(n, getattr(x.value, "sha256", x.value)) for n, x in entries]))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = float(str(value)) if value.dtype.kind == "f" else value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | Digest):
        return value
    return Digest.of(repr(value) if isinstance(value, bytes) else str(value))


def _unsalted(value: Any) -> Any:
    if isinstance(value, enum.Enum) and isinstance(value, int | str):
        return _plain(value.value)
    return value.item() if isinstance(value, np.floating) and np.isfinite(value) else None


def _kind(value: Any) -> str:
    """Names a value's type, or the code itself. That tells a list from None, for example."""
    if isinstance(value, types.FunctionType) and not _is_users(value):
        return value.__qualname__.partition(".")[0]  # All of optax's closures have the same names.
    if isinstance(value, gymnasium.Env):
        return type(value.unwrapped).__name__  # Its wrappers have an entry of their own.
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    return "list" if isinstance(value, list | tuple) else type(value).__name__


def _is_bulk(value: Any) -> bool:
    """Returns whether it gets one digest, and no entry for each part."""
    if isinstance(value, _SEQUENCES):
        return len(value) > _MOST_LISTED
    is_table = _is_table(value) and not isinstance(value, Keywords)
    return is_table or isinstance(value, set | frozenset)


def _is_table(value: Any) -> bool:
    """Returns whether it acts as a dict, as a DataFrame and a ConfigDict do."""
    is_alike = all(hasattr(type(value), x) for x in ("keys", "items", "__getitem__"))
    return is_alike and not dataclasses.is_dataclass(value)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") or _is_key(value)


def _is_key(value: Any) -> bool:
    jax: Any = sys.modules.get("jax")  # An env worker does not load it.
    return (
        bool(jax)
        and isinstance(value, jax.Array)
        and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    )


def _is_users(function: types.FunctionType) -> bool:
    """Returns whether a user wrote it. `__module__` may be a wrapped function's."""
    return not is_installed(function.__globals__.get("__name__"))


def _is_immutable(value: Any) -> bool:
    """Rules out what changes in place: it may be a log, a cache or all of a script's flags."""
    return not isinstance(
        value, (list, dict, set, collections.deque, types.ModuleType, *_NAMESPACES)
    )


def _parts(value: Any) -> Parts:
    if isinstance(value, Keywords):
        yield "names", " ".join(sorted(map(str, value))), True
        yield from ((name, x, True) for name, x in value.items())
    elif _is_table(value):
        for index, key in enumerate(sorted(_spread(list(value.keys())), key=str)):
            yield from ((f"key{index}", key, True), (f"value{index}", value[key], True))
    elif isinstance(value, (*_SEQUENCES, set, frozenset)):
        items = list(value) if isinstance(value, _SEQUENCES) else sorted(value, key=str)
        yield "length", len(value), True
        names = getattr(value, "_fields", map(str, itertools.count()))
        yield from zip(names, _spread(items), itertools.repeat(True))
    elif isinstance(value, functools.partial):
        yield from (("", value.func, True), *_arguments(value))
    elif isinstance(value, types.MethodType):
        yield from (("", value.__self__, True), ("", value.__func__, True))
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, type):
        yield from _members(value)
    elif isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
        yield from gym_envs.parts_of(value, _attributes)
    elif not isinstance(value, types.ModuleType):
        yield from _attributes(value)


def _spread(items: Any, most: int = _MOST_ITEMS) -> Any:
    return items[:: -(-len(items) // most) or 1]


def _numbers(array: Any, declared: bool) -> Parts:
    if _is_key(array):
        array = sys.modules["jax"].random.key_data(array)
    if not array.shape:
        yield "", np.asarray(array)[()], True
        return
    shape, is_large = repr(tuple(array.shape)), math.prod(array.shape) > _MOST_NUMBERS
    # A mapped file may be larger than the memory.
    is_whole = not is_large or (declared and not isinstance(array, np.memmap))
    flat = np.ravel(np.asarray(array if is_whole else _spread(array.reshape(-1), _MOST_NUMBERS)))
    if flat.dtype.hasobject:
        yield "", {shape: flat.tolist()}, True
        return
    values = Digest.of(flat.view(np.uint8).data)
    # Older runs have the first digest of a small argument, and the second of a dataclass's field.
    content = values.sha256.encode() if is_large else flat.tobytes()
    yield "", Digest.of(shape.encode() + content), True
    if is_whole:
        yield "values", values, True


def _arguments(partial: functools.partial) -> Parts:
    """Yields each argument by name, so that it does not matter how it is passed, or if at all."""
    try:
        signature = inspect.signature(partial.func)
        bound = signature.bind_partial(*partial.args, **partial.keywords)
    except (TypeError, ValueError):
        yield from (("arguments", partial.args, True), ("", Keywords(partial.keywords), True))
        return
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            yield "", Keywords(bound.arguments.get(name, {})), True
        else:
            yield name, bound.arguments.get(name, parameter.default), True


def _variables(function: types.FunctionType) -> Parts:
    """Yields what a function reads from its closure and its globals, and its defaults."""
    code, held = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            held[name] = cell.cell_contents
    source = source_of(function) if _is_users(function) else None
    for root, *keys in source.reads if source else ((name,) for name in held):
        if root in held or (root in function.__globals__ and source and root not in source.bound):
            value = held[root] if root in held else function.__globals__[root]
            declared = root in held and _is_immutable(value)
            while keys and keys[0] in (table := _as_table(value)):
                root, value = f"{root}.{keys[0]}", table[keys.pop(0)]
            yield root, value, declared
    if _is_users(function):
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            yield name, value, _is_immutable(value)


def _as_table(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(value):
        return _state(value)
    if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
        return vars(value)
    return value if type(value) is dict else {}


def _members(kind: type) -> Parts:
    """Yields a class's constants and methods. A notebook keeps the source of methods alone."""
    members, constants = Keywords(), {}
    for base in reversed(kind.__mro__):
        for name, member in {} if is_installed(base.__module__) else vars(base).items():
            if isinstance(method := _method(member), types.FunctionType):
                is_written = method.__code__.co_qualname.endswith(f"{base.__name__}.{name}")
                is_generated = name.startswith("__") and not (is_written or source_of(method))
                if _is_users(method) and not is_generated:
                    # One that is overridden may still be called through `super`.
                    members |= {f"{base.__name__}.{name}": members[name]} if name in members else {}
                    members[name] = method
            elif not name.startswith("_") and isinstance(member, (*_PLAIN, tuple, list, dict, set)):
                constants[name] = member
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    hidden = {x.name for x in fields if not (x.repr and x.compare)}
    yield from ((name, x, _is_immutable(x)) for name, x in constants.items() if name not in hidden)
    if not is_installed(kind.__module__):
        yield "methods", members, True


def _method(member: Any) -> Any:
    """Looks through decorators, such as `property`, `jax.jit` and `functools.cache`."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property | functools.partialmethod):
        member = member.func
    return inspect.unwrap(member) if hasattr(type(member), "__get__") else member


def _attributes(value: Any, declared: bool = True) -> Parts:
    """Yields an object's attributes. Those that its constructor takes count as declared."""
    kind = type(value)
    yield "", kind, True
    if issubclass(kind, HasWeights):
        yield "weights", value._compared_weights(), declared
    elif dataclasses.is_dataclass(value):
        for name, field in compared_fields(value).items():
            if not field.metadata.get("free_on_resume"):
                yield name, getattr(value, field.name), declared
    elif (
        not (state := _state(value))
        and not callable(value)
        and kind.__module__ in sys.stdlib_module_names
    ):
        reduce = copyreg.dispatch_table.get(kind, lambda x: x.__reduce_ex__(2))
        yield "value", reduce(value)[1:3], declared  # A date or a pattern, say.
    elif not is_in_package(kind.__module__):  # jaxppo's own objects follow from the config.
        # Pydantic declares its fields in `__signature__`.
        signature = getattr(kind, "__signature__", None) or inspect.signature(kind.__init__)
        taken = {*signature.parameters, "wrapped__"}
        for name, part in state.items():
            if name.lstrip("_") in taken:
                yield name, part, declared
            elif _is_array(part) or not is_installed(kind.__module__):
                yield name, part, False


def _state(value: Any) -> dict[str, Any]:
    slots = (x for base in type(value).__mro__ for x in vars(base).get("__slots__", ()))
    held = {x: getattr(value, x) for x in slots if not x.startswith("__") and hasattr(value, x)}
    return held | dict(getattr(value, "__dict__", {}))
