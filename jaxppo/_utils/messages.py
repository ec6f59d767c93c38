"""Warnings and errors, and users' text on its way to a terminal."""

import contextlib
import difflib
import importlib
import numbers
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_SHOWN = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Escapes control characters, so that a user's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def causes(error: BaseException | None) -> list[BaseException]:
    """Returns an error, and each that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Escapes control characters in an error and its causes, which may quote any file's name."""

    def escaped(part: Any) -> Any:
        return _CONTROL.sub(lambda x: repr(x[0])[1:-1], part) if type(part) is str else part

    try:
        yield
    except Exception as error:
        for link in causes(error):
            if any(type(x) is str and _CONTROL.search(x) for x in link.args):
                link.args = tuple(map(escaped, link.args))
            if notes := getattr(link, "__notes__", None):
                notes[:] = map(escaped, notes)
        raise


def shown(value: object) -> str:
    """Formats a value for an error. Code and dicts may hold secrets, and show only a type."""
    if isinstance(value, list | tuple):
        items = ", ".join([*map(shown, value[:_MOST_SHOWN]), *["..."] * (len(value) > _MOST_SHOWN)])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, numbers.Number | str | range | os.PathLike):
        return f"{value!r:.200}"
    if holds_numbers(value):
        return f"{value!r:.200}"
    return getattr(value, "__name__", f"a {type(value).__name__}")


def holds_numbers(value: object) -> bool:
    """Whether it is an array of them. A config or a Flax module may have a `dtype` too."""
    return getattr(getattr(value, "dtype", None), "kind", None) in tuple("biuf")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class TrainingWarning(UserWarning):
    """The run goes on, but probably not well. Each kind is given once in a run."""


class Once:
    """Gives each kind of warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __contains__(self, kind: str) -> bool:
        return kind in self._given

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, TrainingWarning, 2)


def require(module: str, extra: str) -> Any:
    """Imports a module, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs the {extra} extra, and {error.name} is not installed. In jaxppo's source "
            f'folder, run: pip install ".[{extra}]"'
        ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.6)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
