"""Tracks a tool's SQLite connection, which may be tied to a thread or need interrupting."""

import contextlib
import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from jaxppo._utils.messages import causes

try:
    import sqlite3
except ImportError:  # Python may be built without it.
    sqlite3 = None  # type: ignore[assignment]

# A profile hook slows Python down, so it leaves a call that runs this long without SQLite.
_MAX_EVENTS = 50_000
_DEPTH, _WIDTH = 5, 200


class WrongThread(BaseException):
    """The connection belongs to another thread. A tool's `except Exception` lets this through."""


class TrackedCall:
    """Calls a function, and learns from `sys.setprofile` which connection it used last.

    No exception and no signal ends a query. Only the connection's `interrupt` does.
    """

    def __init__(self, function: Callable[[], Any], *, check_thread: bool) -> None:
        self._function, self._check_thread = function, check_thread
        self._connection: sqlite3.Connection | None = None
        self._events = 0

    def __call__(self) -> Any:
        if not sqlite3 or sys.getprofile():  # A user's profiler could not be put back.
            return self._function()
        try:
            sys.setprofile(self._on_event)
            return self._function()
        finally:
            sys.setprofile(None)
            self._connection = None

    def interrupt_query(self) -> None:
        if (connection := self._connection) is not None:
            with contextlib.suppress(sqlite3.Error):  # It is closed.
                connection.interrupt()

    def _on_event(self, _: Any, event: str, called: Any) -> None:
        self._events += 1
        if self._events > _MAX_EVENTS and self._connection is None:
            sys.setprofile(None)
        elif event == "c_call":
            kind = type(owner := called.__self__)  # isinstance would run a proxy's own code.
            if issubclass(kind, sqlite3.Connection | sqlite3.Cursor):
                self._connection = owner.connection if issubclass(kind, sqlite3.Cursor) else owner
                if self._check_thread and _refuses_this_thread(self._connection):
                    raise WrongThread


def holds_another_threads(function: Any) -> bool:
    """Looks for such a connection before the call, so that no side effect has to be repeated."""
    level = [function]
    for _ in range(_DEPTH if sqlite3 else 0):
        if any(_refuses_this_thread(x) for x in level if issubclass(type(x), sqlite3.Connection)):
            return True
        level = list({id(x): x for owner in level for x in _held_by(owner)}.values())[:_WIDTH]
    return False


def _held_by(value: Any) -> list[Any]:
    if issubclass(type(value), types.FunctionType):
        with contextlib.suppress(ValueError):  # A cell is empty.
            held = inspect.getclosurevars(value)
            return [*held.nonlocals.values(), *held.globals.values(), value.__defaults__]
    is_code = issubclass(type(value), types.ModuleType | types.FunctionType | type)
    return [] if is_code else gc.get_referents(value)[: _WIDTH // 4]


def may_be_wrong_thread(error: BaseException) -> bool:
    """Returns whether it or a cause has the type that another thread's connection raises."""
    return bool(sqlite3) and any(isinstance(x, sqlite3.ProgrammingError) for x in causes(error))


def _refuses_this_thread(connection: Any) -> bool:
    is_open = False
    try:
        is_open = connection.total_changes >= 0  # Any thread may read this of an open one.
        sqlite3.Connection.cursor(connection)
    except (sqlite3.ProgrammingError, AttributeError):
        return is_open
    return False
