"""Writing among a user's own files, without harm to them or to an earlier version."""

import contextlib
import itertools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SCRATCH = ".jaxppo-draft-"
_PLAIN = re.compile(r"([A-Za-z]:)?[\w/.,=+@~ -]*")
# etils takes the first four for buckets, and tensorstore keeps the last for its own locks.
_RESERVED = re.compile(r"^/(gs|s3|az|hf)(/|$)|\.__lock")


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A new folder, from which a finished file can be renamed into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        yield Path(scratch).absolute()


def replace(path: Path, content: bytes) -> None:
    """A reader, or a kill, finds the old content or the new."""
    target = path.resolve()
    with scratch_in(target.parent) as scratch:
        (scratch / "draft").write_bytes(content)
        (scratch / "draft").replace(target)


def write_json(path: Path, content: Any) -> None:
    replace(path, json.dumps(content, indent=2).encode() + b"\n")


def other_names(path: Path, word: str = "") -> Iterator[Path]:
    """For `a.png` and the word "kept": `a.kept-1.png`, `a.kept-2.png` and so on."""
    stem = f"{path.stem}.{word}" if word else path.stem
    return (path.with_name(f"{stem}-{number}{path.suffix}") for number in itertools.count(1))


def set_aside(path: Path, *, warn: bool = True) -> None:
    """Frees a name that jaxppo needs, by renaming what has it."""
    kept = next(name for name in other_names(path, "kept") if not os.path.lexists(name))
    path.rename(kept)
    if warn:
        message = f"{path} is not known to be jaxppo's own work, so it is kept as {kept.name}."
        warnings.warn(message, stacklevel=2)


def check_writable(folder: Path) -> None:
    """Tries a write where the folder is, or will be. Permissions alone miss a full disk."""
    nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise NotADirectoryError(f"Nothing can be saved in {folder}: {nearest} is not a folder.")
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise type(error)(
            f"Nothing can be saved in {folder}: {error.strerror}. Make it writable, or work in "
            "another folder."
        ) from None


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Gives a library a name for a folder that it cannot misread: a link, if need be.

    orbax reads brackets and stars as patterns, "gs:/" as a bucket and ".." without regard to links.
    tensorstore splits at backslashes, and neither it nor tokenizers takes bytes that are not UTF-8.
    """
    folder = folder.resolve() if ".." in folder.parts else folder.absolute()
    if _is_plain(folder):
        yield folder
        return
    with plain_scratch() as scratch:
        (scratch / "link").symlink_to(folder, target_is_directory=True)
        yield scratch / "link"


@contextlib.contextmanager
def plain_scratch() -> Iterator[Path]:
    """A temporary folder with a plain name, whatever TMPDIR is."""
    parent = None if _is_plain(Path(tempfile.gettempdir())) or os.name != "posix" else "/tmp"
    with tempfile.TemporaryDirectory(prefix="jaxppo-", dir=parent) as scratch:
        yield Path(scratch)


def _is_plain(path: Path) -> bool:
    return bool(_PLAIN.fullmatch(path.as_posix())) and not _RESERVED.search(path.as_posix())
