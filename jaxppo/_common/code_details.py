"""The plain data inside code: a partial's arguments, a closure's values, an object's attributes.

Nothing here calls that code. Texts and arrays are kept as digests, and what a name marks as a
secret or a place is not kept at all.
"""

import argparse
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
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

_MAX_DEPTH, _MAX_DETAILS, _MAX_ITEMS, _MAX_NUMBERS = 8, 256, 32, 1 << 22
_SECONDS_IN_A_DAY = 86_400


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({choices})(?![a-z])", re.IGNORECASE)


_SECRET_OR_ADDRESS = _words(
    "apikey|secrets?|passw(or)?d|passphrase|pwd|pin|auth|authorization|credentials?|cookies?"
    "|headers|ur[li]|hostname|port|addr(ess)?|endpoint|pid|device"
)
# These hide only a text: `wind_dir=90` and `key_position=(1, 2)` belong to a task.
_PRIVATE_TEXT = _words("key|token|user(name)?|session|host|server")
_FOLDER = _words("(log|out|tmp|temp|work)?dir(ectory)?|folder|cache|tmp|temp|scratch")
_INPUT = _words("data(set)?|levels?|maps?|tasks?|assets?|models?")
_INCIDENTAL = _words(
    "render|video|verbose|debug|quiet|logger|log_(every|interval|file|path|level)"
    "|vectorization_mode|disable_env_checker|run_(name|id)|started|created|timestamp|start_time|t0"
)
_OFTEN_CHANGED = _words(
    "seed|total|budget|timeout|retries|rank|idx|index|workers?|threads|instance|job|process"
    "|attempt|uid|resumed?|level|stage|phase|curriculum|difficulty"
    "|fail(s|ing)?|flaky|broken|crash(es)?|raises?|exits?|die|kill|hangs?|sleep|delay"
)
# A table with one of these holds a script's settings, most of which the env never reads.
_OF_A_SCRIPT = _words(
    "seed|total|budget|^steps|timesteps|iterations|epochs|lr|learning_rate|resume"
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_ADDRESS = re.compile(r"://|^[\w.-]+:\d+$|0x[0-9a-f]{6}")
_CHOICE = re.compile(r"[A-Za-z_ -]{0,24}|[\w/:.-]+-v\d+")
_ONLOOKERS = ("Record", "Render", "HumanRendering", "PassiveEnvChecker", "OrderEnforcing")


class Source(enum.IntEnum):
    """How sure it is that a value was chosen to define the task."""

    NEARBY = 0
    """In a closure, a global or an attribute, where anything else may be too."""
    RECORDED = 1
    """Given to a constructor, by code that may have measured it or drawn it at random."""
    ARGUMENT = 2
    """Given to a partial."""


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
    if _SECRET_OR_ADDRESS.search(name):
        return not isinstance(value, bool | float)  # A `pin_reward` of 0.5 is no secret.
    if _PRIVATE_TEXT.search(name) or (_FOLDER.search(name) and not _INPUT.search(name)):
        numbers = value if isinstance(value, list | tuple) else [value]
        return not all(isinstance(x, int | float) and abs(x) < 1e6 for x in numbers)
    return bool(_INCIDENTAL.search(name))


class _Names(tuple):
    """The keys of a table, so that one that is added or dropped is a change too."""


def _is_leaf(value: Any) -> bool:
    plain = (types.NoneType, int, float, str, bytes, os.PathLike, enum.Enum, np.generic, _Names)
    return isinstance(value, plain) or hasattr(type(value), "__dlpack__")


def _leaf(value: Any, source: Source) -> Detail | None:
    given, passed = source == Source.ARGUMENT, source >= Source.RECORDED
    if isinstance(value, _Names):
        return Detail(list(value), passed)
    if isinstance(value, enum.Enum):
        return Detail(value.name, passed)
    if isinstance(value, str | bytes | os.PathLike):
        text = repr(value) if isinstance(value, bytes) else str(value)
        if _ADDRESS.search(text):
            return None
        chosen = passed and isinstance(value, str) and bool(_CHOICE.fullmatch(text))
        return Detail(_digest(text.encode(errors="backslashreplace")), chosen)
    if value is None or isinstance(value, bool):
        return Detail(value, passed)
    if isinstance(value, int | float):
        if any(abs(value - time.time() * n) < _SECONDS_IN_A_DAY * n for n in (1, 1e3, 1e9)):
            return None
        typed = abs(value) < 1e9 and float(f"{value:.6g}") == value
        return Detail(value if math.isfinite(value) else str(value), given or (passed and typed))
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
        yield from _items(value, Source.NEARBY if _are_flags(value) else mutable)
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
        if not outermost and not str(value.__module__).startswith(("optax.", "jax.")):
            yield "__name__", _Names([value.__name__]), mutable
        if isinstance(value, types.FunctionType):
            yield from _variables(value)
    elif isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
        if outermost:
            yield from _layers(value)
    elif dataclasses.is_dataclass(value):
        kind: Any = type(value)
        changing = assigned_later(kind)
        names = [x.name for x in dataclasses.fields(value) if x.init and x.repr and x.compare]
        limit = Source.NEARBY if _are_flags(names) else source
        yield from ((name, getattr(value, name), limit) for name in names if name not in changing)
    elif outermost or hasattr(type(value), "step"):
        given = inspect.signature(type(value).__init__).parameters
        for name, part, limit in _attributes(value):
            yield name, part, Source.RECORDED if name.lstrip("_") in given else limit
    elif source == Source.ARGUMENT or isinstance(value, _NAMESPACES):
        yield from _attributes(value)


def _are_flags(names: Iterable[Any]) -> bool:
    some = itertools.islice(names, _MAX_DETAILS)
    return any(isinstance(name, str) and _OF_A_SCRIPT.search(name) for name in some)


def _items(table: Mapping[Any, Any], limit: Source) -> _Parts:
    if len(table) <= _MAX_ITEMS and all(isinstance(key, str | int) for key in table):
        names = {key: str(key) for key in table if re.fullmatch(r"[\w-]{1,24}", str(key))}
        shown = (n for key, n in names.items() if not _is_left_out(n, table[key]))
        yield "keys", _Names(sorted(n for n in shown if not _OFTEN_CHANGED.search(n))), limit
        yield from ((name, table[key], limit) for key, name in names.items())


def _arguments(partial: functools.partial) -> _Parts:
    """By name, so that it does not matter how an argument is passed, or if a default is."""
    function, others = partial.func, dict(partial.keywords)
    yield from _parts(function, Source.RECORDED, outermost=True)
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
    flags = _are_flags(name for name in others if name != "seed")  # As in `**vars(args)`.
    yield from _items(others, Source.NEARBY if flags else Source.ARGUMENT)


def _variables(function: types.FunctionType) -> _Parts:
    code = function.__code__
    held = {}
    for name in sorted(_operands(code, "LOAD_GLOBAL") & function.__globals__.keys()):
        if _is_leaf(value := function.__globals__[name]) or _as_table(value) is not None:
            held[name] = value
    names = reversed(code.co_varnames[: code.co_argcount])
    held |= zip(names, reversed(function.__defaults__ or ()), strict=False)
    held |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            held[name] = cell.cell_contents
    changing = _operands(code, "STORE_DEREF", "STORE_GLOBAL")
    mentioned = _operands(code, "LOAD_ATTR", "LOAD_CONST")
    for name in (name for name in held if name not in changing):
        table = _as_table(held[name]) or {}
        # Of a table of settings, what the function names. If it names none, it hands them all on.
        if read := sorted(key for key in mentioned if isinstance(key, str) and key in table):
            if not _is_left_out(name, table):
                yield from ((f"{name}.{key}", table[key], Source.NEARBY) for key in read)
        else:
            yield name, held[name], Source.NEARBY


def _as_table(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, _NAMESPACES):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: part for name, part, _ in _parts(value, Source.NEARBY, outermost=False)}
    return value if type(value) is dict else None


def _attributes(value: Any) -> _Parts:
    kind: Any = type(value)
    changing = assigned_later(kind)
    if not kind.__module__.startswith("jaxppo.") and not isinstance(value, types.ModuleType):
        shared = {n: x for n, x in vars(kind).items() if _is_leaf(x) and not n.startswith("__")}
        for name, part in (shared | getattr(value, "__dict__", {})).items():
            if name not in changing and (name == "__wrapped__" or not name.startswith("__")):
                yield name, part, Source.NEARBY


def _layers(env: Any) -> _Parts:
    """Gymnasium records what an env and its wrappers were made with."""
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if not (name := type(env).__name__).startswith(_ONLOOKERS):
            wrappers.append(name)
            if arguments := vars(env).get("_saved_kwargs"):
                yield from _inside(name, _items(arguments, Source.RECORDED))
            else:
                yield from _inside(name, _attributes(env))
        env = env.env
    yield "wrappers", _Names(wrappers), Source.NEARBY
    if spec := vars(env).get("spec"):
        yield "spec.id", _Names([spec.id]), Source.ARGUMENT
        yield from _inside("spec", _items(spec.kwargs, Source.RECORDED))
    for name, part, limit in _attributes(env):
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
    """The attributes that a class's own methods change, such as counters and an episode's state.

    What only a setter changes is a setting.
    """
    return frozenset().union(
        *(
            _assigned(method.__code__, method.__code__.co_varnames[0])
            for base in kind.__mro__
            for name, method in vars(base).items()
            if isinstance(method, types.FunctionType) and method.__code__.co_argcount
            if name not in ("__init__", "__post_init__") and not name.startswith("set_")
        )
    )


def _assigned(code: types.CodeType, owner: str) -> set[str]:
    """Leaves out `state.size = ...`, which says nothing about the `size` of `owner`."""
    own = {
        step.argval
        for before, step in itertools.pairwise(dis.get_instructions(code))
        if step.opname == "STORE_ATTR"
        # `+=` swaps its owner into place, and newer Pythons load two names in one step.
        if before.opname == "SWAP" or before.argrepr.split(", ")[-1] == owner
    }
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return own.union(*(_assigned(x, owner) for x in inner))


@functools.lru_cache(1024)
def _operands(code: types.CodeType, *operations: str) -> frozenset[Any]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in operations)
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return own.union(*(_operands(x, *operations) for x in inner))
