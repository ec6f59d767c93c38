"""The one check on a path that a user gives."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

# `Path` leaves one slash of a URL's two. A single letter is a drive, and fsspec chains with "::".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*:[/\\]")


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and bool(_URL.match(_text(path)))


def check_local(given: Any, name: str) -> None:
    """Refuses a URL, which would otherwise be taken for a local name. All else passes."""
    if is_url(given):
        text = _text(given)
        local = Path(text)
        advice = "Give a local path, or one where that storage is mounted."
        if os.path.lexists(local):
            advice += f" For the local path of that name, write './{local}', as text."
        raise ValueError(f"{name} is {text!r}, but jaxppo cannot read or write a URL. {advice}")


def local_path(given: str | os.PathLike[str], name: str) -> Path:
    """Checks a path, and expands its `~`."""
    check_local(given, name)
    path = Path(given)
    with contextlib.suppress(RuntimeError):  # "~old" is a folder's name, if it is no user's.
        path = path.expanduser()
    # `Path` drops the "./" of "./gs:/bucket", and what is left must pass this check again.
    return path.absolute() if is_url(path / "child") else path


def _text(path: str | os.PathLike[str]) -> str:
    """A cloud library's path object prints as its URL, and may download itself for `fspath`."""
    return str(path) if _URL.match(str(path)) else os.fsdecode(path)
