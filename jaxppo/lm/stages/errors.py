"""Keeps terminal escapes out of errors, which quote files, models and templates by name."""

import contextlib
from collections.abc import Iterator

from jaxppo._common import printable


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Goes around each public call, also as a decorator, so that no message can forget it."""
    try:
        yield
    except (ValueError, TypeError, OSError) as raised:
        error: BaseException | None = raised
        seen = set[int]()
        while error and id(error) not in seen:  # A traceback prints the causes too.
            seen.add(id(error))
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (printable(error.args[0]),)
            error = error.__cause__ or error.__context__
        raise
