"""Finds the code that a user names in a config file. A stored run is never read with this."""

import importlib
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


def import_from_here(module: str) -> Any:
    """Imports an installed module, or one in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # Last, so that a user's file hides no library.
    importlib.invalidate_caches()
    return importlib.import_module(module)


def import_named(text: Any) -> Callable[..., Any]:
    """Imports the function or class `module:name`, also from the working directory.

    Code that is given as itself is returned, so that a list may hold both.
    """
    if callable(text):
        return text
    found = _NAME.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found or found[1].endswith(".py"):
        raise ValueError(
            f"{text!r:.100} names no code. Write module:function, as in 'checks:is_right' for "
            "is_right in checks.py."
        )
    try:
        module = import_from_here(found[1])
    except Exception as error:  # A module is a program, and may raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{text!r} cannot be imported, from {Path.cwd()} either: {cause}"
        ) from error
    try:
        code = operator.attrgetter(found[2])(module)
    except AttributeError:
        place = getattr(module, "__file__", None) or f"the module {found[1]}"
        raise ValueError(f"{text!r} cannot be imported: {place} has no {found[2]!r}.") from None
    if not callable(code):
        raise ValueError(f"{text!r} is a {type(code).__name__}, and no function or class.")
    return code
