"""Tells a user's code from a library's, and reads its source without comments and layout."""

import ast
import functools
import linecache
import os
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import jaxppo

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    text: str
    reads: tuple[tuple[Any, ...], ...]
    """Each name with the attributes and constant keys that follow it, as ("args", "size")."""
    literals: frozenset[str]
    bound: frozenset[str]
    """Its own variables, those of its comprehensions and inner functions included."""


def is_installed(module: str | None) -> bool:
    """Returns whether a module is a library's, whose source changes with its version."""
    if (module or "").partition(".")[0] in sys.stdlib_module_names:
        return True
    folders = _file_of(module).replace(os.sep, "/").split("/")
    return is_in_package(module) or "site-packages" in folders or "dist-packages" in folders


def is_in_package(module: str | None) -> bool:
    """Returns whether a module's file is one of jaxppo's."""
    return _file_of(module).startswith(_PACKAGE)


def is_exported(kind: type, module: Any = jaxppo) -> bool:
    """Returns whether one of jaxppo's public modules lists this very class in its `__all__`.

    It searches the modules that have been imported, so that an env worker loads no JAX.
    """
    members, prefix = dict(vars(module)), f"{module.__name__}."
    listed = members.get("__all__") or [x for x in members if not x.startswith("_")]
    if kind.__name__ in listed and getattr(module, kind.__name__) is kind:
        return True
    for alias, inner in members.items():
        path = inner.__name__ if isinstance(inner, types.ModuleType) else ""
        # A module from deeper down, such as `lm.arithmetic`, was put here for users.
        is_public = path.startswith(prefix) and (alias in listed or path != prefix + alias)
        if is_public and is_exported(kind, inner):
            return True
    return False


def _file_of(module: str | None) -> str:
    return str(getattr(sys.modules.get(module or ""), "__file__", None) or "")


def source_of(function: types.FunctionType) -> Source | None:
    """Returns a function's source, or None if Python has kept none, as for `python -c`."""
    file = function.__code__.co_filename
    if file == "<dynamic-code>":  # What cloudpickle calls it, on its way to a worker.
        file = function.__globals__.get("__file__", file)
    return _source(function.__code__, file)


# Read once, because the file may be edited while its code runs.
@functools.lru_cache(4096)
def _source(code: types.CodeType, file: str) -> Source | None:
    linecache.checkcache(file)
    starting_there = _functions("".join(linecache.getlines(file))).get(code.co_firstlineno, [])
    nodes = [x for x in starting_there if getattr(x, "name", "<lambda>") == code.co_name]
    # Lambdas may share a line with each other, and with settings such as the budget.
    places = [(line, start) for line, _, start, end in code.co_positions() if end and line]
    nodes = [x for x in nodes if not isinstance(x, ast.Lambda) or _holds(x.body, places)] or nodes
    if not nodes:
        return None
    inner = list(ast.walk(node := nodes[-1]))
    owners = {
        id(x.value) for x in inner if isinstance(x, ast.Attribute | ast.Subscript) and _chain(x)
    }
    reads = dict.fromkeys(_chain(x) for x in inner if id(x) not in owners)
    constants = (x.value for x in inner if isinstance(x, ast.Constant))
    literals = frozenset(x for x in constants if isinstance(x, str))
    bound = {x.arg for x in inner if isinstance(x, ast.arg)}
    bound |= {x.id for x in inner if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return Source(repr(_canonical(node)), tuple(filter(None, reads)), literals, frozenset(bound))


@functools.lru_cache(16)
def _functions(text: str) -> dict[int, list[_Function]]:
    """Returns a file's functions by their first line, outer ones first."""
    found: dict[int, list[_Function]] = {}
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return found
    for node in nodes:
        if isinstance(node, _Function):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _canonical(node: Any) -> Any:
    """Returns a syntax tree as plain data, without the empty fields that newer Pythons add."""
    if isinstance(node, ast.AST) and not isinstance(node, ast.Constant):
        return type(node).__name__, {n: _canonical(x) for n, x in ast.iter_fields(node) if x}
    return list(map(_canonical, node)) if isinstance(node, list) else getattr(node, "value", node)


def _holds(body: ast.expr, places: list[Any]) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(start <= place < end for place in places)


def _chain(node: ast.AST) -> tuple[Any, ...]:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)) if _chain(owner):
            return (*_chain(owner), key)
    return ()
