"""The plain data inside code: a partial's arguments, a closure's values, an object's attributes.

Nothing here calls that code. Texts and arrays are kept as digests, and what a name marks as a
secret or a place is not kept at all.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import math
import os
import re
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

_MAX_DEPTH, _MAX_DETAILS, _MAX_ITEMS, _MAX_NUMBERS = 8, 256, 32, 1 << 22
_SECONDS_IN_A_DAY = 86_400


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({choices})(?![a-z])", re.IGNORECASE)


_SECRET_OR_PLACE = _words(
    "(api)?key|token|secrets?|passw(or)?d|passphrase|pwd|pin|auth|authorization|credentials?"
    "|cookies?|headers|user(name)?|session|ur[li]|host(name)?|port|addr(ess)?|endpoint|server"
    "|pid|(log|out|tmp)?dir(ectory)?|folder|cache|device"
)
_INCIDENTAL = _words(
    "render|video|verbose|debug|quiet|logger|log_(every|interval|file|path|level)"
    "|vectorization_mode|disable_env_checker|run_(name|id)|started|created|timestamp|start_time|t0"
)
_OFTEN_CHANGED = _words("seed|total|budget|timeout|retries|rank|idx|index|workers?|threads")
_ADDRESS = re.compile(r"://|^[\w.-]+:\d+$|0x[0-9a-f]{6}")
_CHOICE = re.compile(r"[A-Za-z_ -]{0,24}|[\w/:.-]+-v\d+")
_ONLOOKERS = ("Record", "Render", "HumanRendering", "PassiveEnvChecker", "OrderEnforcing")


class Source(enum.IntEnum):
    """How sure it is that a value was chosen to define the task."""

    NEARBY = 0
    HELD = 1
    """By a closure or an object, which may as well have measured it or drawn it at random."""
    ARGUMENT = 2


class Detail(NamedTuple):
    value: Any
    """JSON."""
    decisive: bool
    """Whether another value means another task, and not only that it may."""


_Found = Iterator[tuple[str, Detail]]


def details(path: str, value: Any, source: Source = Source.ARGUMENT) -> dict[str, Detail]:
    """Returns the details of a function or an object, by dotted name."""
    found: dict[str, Detail] = {}
    with contextlib.suppress(Exception):  # An object that cannot be looked into can still train.
        found.update(itertools.islice(_walk(path, value, source, ()), _MAX_DETAILS))
    return found


def shared_details(first: gymnasium.Env, last: gymnasium.Env) -> dict[str, Detail]:
    """Takes two new copies of an env. What differs between them is drawn at random, or counted."""
    others = details("env.made", last)
    return {name: x for name, x in details("env.made", first).items() if others.get(name) == x}


def _walk(path: str, value: Any, source: Source, parents: tuple[int, ...]) -> _Found:
    if _is_leaf(value):
        if detail := _leaf(value, source):
            yield path, detail
    elif len(parents) < _MAX_DEPTH and id(value) not in parents:
        for name, part, limit in _parts(value, source, outermost=not parents):
            if not _is_left_out(name, part):
                limit = Source.NEARBY if _OFTEN_CHANGED.search(name) else min(source, limit)
                yield from _walk(f"{path}.{name}", part, limit, (*parents, id(value)))


def _is_left_out(name: str, value: Any) -> bool:
    """A `key_reward` of 0.5 is no secret."""
    secret = _SECRET_OR_PLACE.search(name) and not isinstance(value, bool | float)
    return bool(secret or _INCIDENTAL.search(name))


class _Names(tuple):
    """The keys of a table, so that one that is added or dropped is a change too."""


def _is_leaf(value: Any) -> bool:
    plain = (types.NoneType, int, float, str, bytes, os.PathLike, enum.Enum, np.generic, _Names)
    return isinstance(value, plain) or hasattr(type(value), "__dlpack__")


def _leaf(value: Any, source: Source) -> Detail | None:
    given, held = source == Source.ARGUMENT, source >= Source.HELD
    if isinstance(value, _Names):
        return Detail(list(value), held)
    if isinstance(value, enum.Enum):
        return Detail(value.name, held)
    if isinstance(value, str | bytes | os.PathLike):
        text = repr(value) if isinstance(value, bytes) else str(value)
        if _ADDRESS.search(text):
            return None
        chosen = held and isinstance(value, str) and bool(_CHOICE.fullmatch(text))
        return Detail(_digest(text.encode(errors="backslashreplace")), chosen)
    if value is None or isinstance(value, bool):
        return Detail(value, held)
    if isinstance(value, int | float):
        if any(abs(value - time.time() * n) < _SECONDS_IN_A_DAY * n for n in (1, 1e3, 1e9)):
            return None
        typed = abs(value) < 1e9 and float(f"{value:.6g}") == value
        return Detail(value if math.isfinite(value) else str(value), given or (held and typed))
    with contextlib.suppress(TypeError, RuntimeError):  # A PRNG key, or an array on other hosts.
        if math.prod(value.shape) <= _MAX_NUMBERS and (array := np.asarray(value)).dtype != object:
            if array.ndim:
                return Detail(_digest(repr(array.shape).encode() + array.tobytes()), given)
            number = float(str(array)) if array.dtype.kind == "f" else array.item()
            return _leaf(number, source) if isinstance(number, int | float | str) else None
    return None


def _digest(data: bytes) -> dict[str, str]:
    """Too short to prove a guess at a secret that its name did not give away."""
    return {"digest": hashlib.sha256(data).hexdigest()[:6]}


_Parts = Iterator[tuple[str, Any, Source]]


def _parts(value: Any, source: Source, outermost: bool) -> _Parts:
    # What can be changed in place may be a log or a cache.
    mutable = Source.ARGUMENT if source == Source.ARGUMENT else Source.NEARBY
    if isinstance(value, Mapping):
        yield from _items(value, mutable)
    elif isinstance(value, list | tuple):
        limit = source if isinstance(value, tuple) else mutable
        yield "length", len(value), limit
        if len(value) <= _MAX_ITEMS:
            names = getattr(value, "_fields", map(str, range(len(value))))
            yield from ((name, item, limit) for name, item in zip(names, value, strict=True))
        elif all(isinstance(item, int | float | str) for item in value):
            yield "items", np.frombuffer(ascii(value).encode(), np.uint8), limit
    elif isinstance(value, functools.partial):
        yield from _arguments(value)
    elif isinstance(value, types.MethodType):
        yield from _parts(value.__self__, source, outermost)
    elif isinstance(value, types.FunctionType | type):
        if not outermost and source >= Source.HELD:
            yield "__name__", _Names([value.__name__]), mutable
        if isinstance(value, types.FunctionType):
            yield from _variables(value)
    elif isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
        if outermost:
            yield from _layers(value)
    elif dataclasses.is_dataclass(value):
        kind: Any = type(value)
        changing = assigned_later(kind)
        for field in dataclasses.fields(value):
            if field.init and field.repr and field.compare and field.name not in changing:
                yield field.name, getattr(value, field.name), source
    elif outermost or hasattr(type(value), "step") or isinstance(value, types.SimpleNamespace):
        yield from _attributes(value, Source.HELD)
    elif source == Source.ARGUMENT:  # Such as a script's flags, the budget among them.
        yield from _attributes(value, Source.NEARBY)


def _items(table: Mapping[Any, Any], limit: Source) -> _Parts:
    if len(table) <= _MAX_ITEMS and all(isinstance(key, str | int) for key in table):
        names = {key: str(key) for key in table if re.fullmatch(r"[\w-]{1,24}", str(key))}
        shown = (n for key, n in names.items() if not _is_left_out(n, table[key]))
        yield "keys", _Names(sorted(n for n in shown if not _OFTEN_CHANGED.search(n))), limit
        yield from ((name, table[key], limit) for key, name in names.items())


def _arguments(partial: functools.partial) -> _Parts:
    """By name, so that it does not matter how an argument is passed, or if a default is."""
    function, others = partial.func, dict(partial.keywords)
    yield from _parts(function, Source.HELD, outermost=True)
    try:
        signature = inspect.signature(function)
        bound = signature.bind_partial(*partial.args, **partial.keywords)
    except (TypeError, ValueError):
        named: dict[str, Any] = {"arguments": partial.args}
    else:
        bound.apply_defaults()
        named, others = dict(bound.arguments), {}
        for parameter in signature.parameters.values():
            if parameter.kind == parameter.VAR_KEYWORD:
                others = named.pop(parameter.name)
    yield from ((name, value, Source.ARGUMENT) for name, value in named.items())
    yield from _items(others, Source.ARGUMENT)


def _variables(function: types.FunctionType) -> _Parts:
    code = function.__code__
    changing = _operands(code, "STORE_DEREF", "STORE_GLOBAL")
    for name in sorted(_operands(code, "LOAD_GLOBAL") - changing):
        if name in function.__globals__ and _is_leaf(value := function.__globals__[name]):
            yield name, value, Source.NEARBY
    names = reversed(code.co_varnames[: code.co_argcount])
    held = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    held |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            held[name] = cell.cell_contents
    for name, value in held.items():
        # A table of settings may hold much that the function does not read.
        whole = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
        if name not in changing:
            yield name, value, Source.NEARBY if whole else Source.HELD


def _attributes(value: Any, limit: Source) -> _Parts:
    kind: Any = type(value)
    changing = assigned_later(kind)
    if not kind.__module__.startswith("jaxppo.") and not isinstance(value, types.ModuleType):
        shared = {n: x for n, x in vars(kind).items() if _is_leaf(x) and not n.startswith("__")}
        for name, part in (shared | getattr(value, "__dict__", {})).items():
            if name not in changing and (name == "__wrapped__" or not name.startswith("__")):
                yield name, part, limit


def _layers(env: Any) -> _Parts:
    """Gymnasium records what an env and its wrappers were made with."""
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if not (name := type(env).__name__).startswith(_ONLOOKERS):
            wrappers.append(name)
            if arguments := vars(env).get("_saved_kwargs"):
                yield from _inside(name, _items(arguments, Source.HELD))
            else:
                yield from _inside(name, _attributes(env, Source.NEARBY))
        env = env.env
    yield "wrappers", _Names(wrappers), Source.NEARBY
    if spec := vars(env).get("spec"):
        yield "spec.id", _Names([spec.id]), Source.ARGUMENT
        yield from _inside("spec", _items(spec.kwargs, Source.HELD))
    for name, part, limit in _attributes(env, Source.NEARBY):
        if name == "envs" and isinstance(part, list):
            yield from _inside("first", _layers(part[0]))
        elif name == "env_fns":
            yield "make", part[0], Source.ARGUMENT
        elif name not in ("spec", "metadata"):
            yield f"unwrapped.{name}", part, limit


def _inside(owner: str, parts: _Parts) -> _Parts:
    return ((f"{owner}.{name}", part, limit) for name, part, limit in parts)


@functools.lru_cache(256)
def assigned_later(kind: Any) -> frozenset[str]:
    """The attributes that a class's own methods change, such as counters and an episode's state."""
    methods = (
        method
        for base in kind.__mro__
        for name, method in vars(base).items()
        if isinstance(method, types.FunctionType) and name not in ("__init__", "__post_init__")
    )
    return frozenset().union(*(_operands(method.__code__, "STORE_ATTR") for method in methods))


@functools.lru_cache(1024)
def _operands(code: types.CodeType, *operations: str) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return own.union(*(_operands(x, *operations) for x in inner))
