"""Finds a tool's SQLite connections, which may refuse other threads and heed no interrupt."""

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Iterable
from typing import Any

from jaxppo._utils.messages import causes

_DEPTH, _WIDTH = 4, 200


def is_refusal(error: BaseException | None) -> bool:
    """Whether it, or what led to it, is of the type that a connection raises in another thread."""
    sqlite3 = sys.modules.get("sqlite3")
    return bool(sqlite3 and any(isinstance(x, sqlite3.ProgrammingError) for x in causes(error)))


def refuse_this_thread(function: Any) -> bool:
    """Whether a connection that it holds does. It may catch the error, and so hide it."""
    for connection in _held_by([function]):
        try:
            connection.cursor()
        except Exception as error:
            return is_refusal(error)
    return False


def interrupt(thread: int) -> None:
    """Ends the queries of the connections that the thread's innermost function holds."""
    if frame := sys._current_frames().get(thread):
        names = frame.f_globals | frame.f_locals
        used = {*frame.f_code.co_names, *frame.f_locals}
        _interrupt(_held_by(names[x] for x in used if x in names))


def interrupt_unnamed() -> None:
    """As in `connect(path).execute(query)`, where nothing tells whose the connection is."""
    if sqlite3 := sys.modules.get("sqlite3"):
        found = tuple(x for x in gc.get_objects() if issubclass(type(x), sqlite3.Connection))
        own = sqlite3.Cursor, type(functools.cache(id))  # Each has a cache of statements.
        holders = [x for x in gc.get_referrers(*found) if x is not found and type(x) not in own]
        named = gc.get_referents(
            *(x for x in holders if type(x) is not dict or "__wrapped__" not in x)
        )
        for top in sys._current_frames().values():
            named += [x for frame, _ in traceback.walk_stack(top) for x in _locals(frame)]
        kept = set(map(id, _held_by(named, depth=1)))
        _interrupt(x for x in found if id(x) not in kept)


def _locals(frame: types.FrameType) -> list[Any]:
    return [] if frame.f_globals is globals() else list(frame.f_locals.values())


def _interrupt(connections: Iterable[Any]) -> None:
    for connection in connections:
        with contextlib.suppress(sys.modules["sqlite3"].Error):  # It is closed.
            connection.interrupt()


def _held_by(values: Iterable[Any], depth: int = _DEPTH) -> list[Any]:
    if not (sqlite3 := sys.modules.get("sqlite3")):
        return []
    found, level = [], list(values)
    for left in reversed(range(depth)):
        found += [x for x in level if issubclass(type(x), sqlite3.Connection)]
        found += [x.connection for x in level if issubclass(type(x), sqlite3.Cursor)]
        parts = (part for x in level if left for part in _parts(x))
        level = list({id(x): x for x in itertools.islice(parts, _WIDTH)}.values())
    return found


def _parts(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        with contextlib.suppress(ValueError):  # A cell is empty.
            held = inspect.getclosurevars(value)
            return [*held.nonlocals.values(), *held.globals.values(), value.__defaults__]
    is_code = issubclass(type(value), types.ModuleType | types.FunctionType | type)
    return [] if is_code else gc.get_referents(value)[: _WIDTH // 4]
