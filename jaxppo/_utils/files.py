"""Checks the paths that users give, and writes among their files without harm to them."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_SCRATCH = ".jaxppo-draft-"
_PLAIN = re.compile(r"([A-Za-z]:)?[\w/.,=+@~ -]*")
# etils takes the first four for buckets, and tensorstore keeps the last for its own locks.
_RESERVED = re.compile(r"^/(gs|s3|az|hf)(/|$)|\.__lock")
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.EACCES)
_thread = threading.local()
_FEW = 8
JOBS_AT_ONCE = 32


def sync(*paths: Path) -> None:
    """Waits until files' contents, and folders' entries, are on the disk."""
    if turn := getattr(_thread, "turn", None):  # See `with_shared_syncs`.
        turn.release()
        try:
            list(map(_sync, paths))
        finally:
            turn.acquire()
    elif len(paths) > _FEW:
        with ThreadPoolExecutor(_FEW) as threads:
            list(threads.map(_sync, paths))
    else:
        list(map(_sync, paths))


def _sync(path: Path) -> None:
    try:
        file = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(file)
        finally:
            os.close(file)
    except OSError as error:  # Windows and some mounts cannot, above all for a folder.
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_tree(folder: Path) -> None:
    """Syncs a folder and all that is in it."""
    sync(*folder.rglob("*"), folder)


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, and syncs the entries that name the new ones."""
    new = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    sync(*(path.parent for path in new))


def with_shared_syncs(jobs: Sequence[Callable[[], None]]) -> list[Future]:
    """Runs jobs that write files, and returns their outcomes once all have ended.

    While one waits in `sync` the next goes on, and a file system serves waiting syncs together.
    Otherwise only one runs at a time, so they need not be safe for threads. None may hold a lock
    while it syncs, and on Python 3.11 `cached_property` holds one.
    """
    turn = threading.Lock()

    def take_turn(job: Callable[[], None]) -> None:
        _thread.turn = turn
        with turn:
            job()

    with ThreadPoolExecutor(JOBS_AT_ONCE) as threads:
        return [threads.submit(take_turn, job) for job in jobs]


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Makes a temporary folder, from which a finished file can be renamed into `folder`."""
    make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        yield Path(scratch).absolute()


def remove_drafts(folder: Path) -> None:
    """Removes what kills have left in a folder to which no one else writes."""
    for draft in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(draft, ignore_errors=True)


def replace(path: Path, *content: bytes | memoryview) -> None:
    """Writes a file atomically: a reader, a kill or a power cut finds the old or the new."""
    target = path.resolve()
    with scratch_in(target.parent) as scratch:
        with (scratch / "draft").open("wb") as draft:
            draft.writelines(content)
        move_into_place(scratch / "draft", target)


def move_into_place(draft: Path, target: Path) -> None:
    """Renames a finished file once it is on the disk, and returns once its new name is too."""
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def write_json(path: Path, content: Any) -> None:
    replace(path, json.dumps(content, indent=2).encode() + b"\n")


def json_keys(path: Path) -> set[str]:
    """Returns the keys of the object in a JSON file, or none if the file is anything else."""
    try:
        return set(json.loads(path.read_bytes()).keys())
    except (OSError, ValueError, AttributeError, RecursionError):
        return set()


def other_names(path: Path, word: str = "") -> Iterator[Path]:
    """Yields numbered names: for `a.png` and the word "kept", `a.kept-1.png` and so on."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    stem = f"{stem}.{word}" if word else stem
    return (path.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(1))


def set_aside(path: Path, *, warn: bool = True) -> Path:
    """Frees a name that jaxppo needs, by renaming what has it, and returns the new path."""
    kept = next(name for name in other_names(path, "kept") if not os.path.lexists(name))
    path.rename(kept)
    if warn:
        message = f"{path} is not known to be jaxppo's own work, so it is kept as {kept.name}."
        warnings.warn(message, stacklevel=2)
    return kept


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
    """Makes a temporary folder with a plain name, whatever TMPDIR is."""
    parent = None if _is_plain(Path(tempfile.gettempdir())) or os.name != "posix" else "/tmp"
    with tempfile.TemporaryDirectory(prefix="jaxppo-", dir=parent) as scratch:
        yield Path(scratch)


def _is_plain(path: Path) -> bool:
    return bool(_PLAIN.fullmatch(path.as_posix())) and not _RESERVED.search(path.as_posix())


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
    """Returns a path as text. A cloud library's path may download itself for `fspath`."""
    return str(path) if _URL.match(str(path)) else os.fsdecode(path)


MAX_DEPTH = 100
TOO_DEEP = f"lists and tables are nested more than {MAX_DEPTH} deep, which is the limit."


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True
