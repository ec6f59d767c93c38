"""Users' text on its way to a terminal."""

import contextlib
import numbers
import os
import re
from collections.abc import Iterator
from typing import Any

_MOST_SHOWN = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Escapes control characters, so that a user's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def causes(error: BaseException | None) -> list[BaseException]:
    """An error, and each that led to it."""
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
    """A wrong value, for its error. Code and dicts may hold secrets, and so show only a type."""
    if isinstance(value, list | tuple):
        items = ", ".join([*map(shown, value[:_MOST_SHOWN]), *["..."] * (len(value) > _MOST_SHOWN)])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, numbers.Number | str | range | os.PathLike):
        return f"{value!r:.200}"
    if hasattr(value, "dtype") and value.dtype.kind in "biuf":
        return f"{value!r:.200}"
    return getattr(value, "__name__", f"a {type(value).__name__}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
