"""Users' text on its way to a terminal."""

import numbers
import os

_MOST_SHOWN = 8


def printable(text: object) -> str:
    """Escapes control characters, so that a user's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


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
