"""A function's source, without its comments and layout, and the outside names that it reads."""

import ast
import functools
import linecache
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parents[1]
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    text: str
    reads: tuple[tuple[Any, ...], ...]
    """Each name with the attributes and constant keys that follow it, as ("args", "size")."""
    literals: frozenset[str]
    bound: frozenset[str]
    """Its own variables, those of its comprehensions and inner functions included."""


def is_installed(module: str | None) -> bool:
    """Whether a module is a library's, whose source changes with its version."""
    if (module or "").partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return bool(file) and _is_library_file(str(file))


@functools.cache
def _is_library_file(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(_PACKAGE) or bool({"site-packages", "dist-packages"} & {*path.parts})


def source_of(function: types.FunctionType) -> Source | None:
    """None if Python has kept none, as for `python -c`."""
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
    """A file's functions by their first line, outer ones first."""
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
    """Without empty fields, which newer Pythons add."""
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
