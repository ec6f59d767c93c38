"""Keeps two runs out of one folder."""

import contextlib
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_NAME = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks a folder by `flock`, which the system frees however its process ends.

    Where there is none, as on some Lustre and NFS mounts, the lock is a file that names its holder,
    and a kill leaves it behind. A host that does have `flock` must respect such a file too.
    """
    path = folder / _NAME
    record = _holder(path)
    if path.is_symlink() or path.is_dir() or (record and not record[0].isdecimal()):
        raise FileExistsError(f"{path} is not jaxppo's lock. Move it, or choose another run_dir.")
    by_file = bool(record) or not _has_flock(folder)
    try:
        lock = (filelock.SoftFileLock if by_file else filelock.FileLock)(path).acquire(timeout=0)
    except filelock.Timeout:
        if by_file:
            raise RuntimeError(_locked_message(path)) from None
        raise RuntimeError(f"Another run is already training in {folder}.") from None
    with lock:
        if by_file and not _holder(path):  # Before 3.22, filelock does not write this itself.
            path.write_text(f"{os.getpid()}\n{socket.gethostname()}\n", encoding="utf-8")
        yield


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Waits for the holders of `shared_if_free`, and keeps new ones out."""
    with path.open("ab") as file:
        if sys.platform != "win32" and _has_flock(path.parent):
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def shared_if_free(path: Path) -> Iterator[bool]:
    """Yields False at once if `exclusive` is held. Without `flock`, the folder's own lock tells."""
    if sys.platform == "win32" or not _has_flock(path.parent):
        yield not (path.parent / _NAME).exists()
        return
    import fcntl

    with path.open("a+b") as file:
        is_free = True
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            is_free = False
        yield is_free


def _has_flock(folder: Path) -> bool:
    if sys.platform == "win32":
        return True  # filelock uses its equal there.
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # ENOSYS, ENOLCK or ENOTSUP, by file system.
            return False
    return True


def _holder(path: Path) -> list[str]:
    """Returns the holder's process id and host. The file of a `flock` is empty."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").split()[:2]
    except OSError:
        return []


def _locked_message(path: Path) -> str:
    folder, holder = path.parent, "a run that left no name"
    if len(record := _holder(path)) == 2:
        # filelock marks a container's host name with a suffix.
        holder = f"process {record[0]} on {record[1].partition('?')[0]}"
    with contextlib.suppress(OSError):
        holder += time.strftime(", since %Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
    files = str(path.absolute())
    if any(map(_holder, folder.glob(f"*/{_NAME}"))):
        files += f" and the members' {folder.absolute() / '*' / _NAME}"
    return (
        f"{folder} is locked by {holder}. It is already training there, or it was killed: a lock "
        f"taken without flock outlives its process. If that run has ended, delete {files}, and "
        "start again."
    )
