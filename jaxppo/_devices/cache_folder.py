"""A private folder of cache entries, of bounded size, that any number of processes may share."""

import contextlib
import gzip
import math
import os
import tempfile
import zlib
from pathlib import Path

# JAX's own entries end so too, and those that an earlier release left age out with ours.
_SUFFIX = "-cache"
# Each entry counts as at least this share of the limit, which keeps the folder quick to list.
_SMALLEST_SHARE = 1 / 8192
_SHARE_BETWEEN_EVICTIONS = 1 / 16
_GZIP = 16 + zlib.MAX_WBITS


def default_path() -> Path | None:
    """Returns `$XDG_CACHE_HOME/jaxppo` or `~/.cache/jaxppo`, or None if there is no home."""
    with contextlib.suppress(RuntimeError, OSError):
        if root := os.environ.get("XDG_CACHE_HOME"):
            return Path(root).expanduser().absolute() / "jaxppo"
        if Path.home().is_absolute() and Path.home().is_dir():
            return Path.home() / ".cache" / "jaxppo"
    return None


class CacheFolder:
    """A fault of the disk is a miss, or a write that is dropped. Nothing here raises for one."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path, most_bytes
        self._bytes_since_eviction = math.inf

    def make_private(self) -> bool:
        """Makes the folder if need be, and returns whether it is this user's alone.

        An entry may hold constants from the user's data, and reading one runs its code.
        """
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            if _is_own(self._path) and not _is_private(self._path):
                self._path.chmod(0o700)
            return _is_private(self._path)
        except OSError:
            return False

    def read(self, key: str) -> bytes | None:
        path = self._path / f"{key}{_SUFFIX}"
        try:
            if not _is_private(path):  # It may be from a time when the folder was open.
                return None
            data = zlib.decompress(path.read_bytes(), _GZIP)  # It checks the length and a CRC.
        except (OSError, zlib.error):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def write(self, key: str, data: bytes) -> None:
        """A reader sees the whole entry or none. What a kill leaves is evicted like an entry."""
        if len(data) > self._most_bytes:
            return
        data = gzip.compress(data, compresslevel=1)
        with contextlib.suppress(OSError):
            descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", self._path)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(data)
                Path(partial).replace(self._path / f"{key}{_SUFFIX}")
            finally:
                Path(partial).unlink(missing_ok=True)
        self._bytes_since_eviction += self._counted(len(data))
        if self._bytes_since_eviction > _SHARE_BETWEEN_EVICTIONS * self._most_bytes:
            self._evict()

    def _evict(self) -> None:
        """Removes the entries that were used longest ago, and leaves room until the next time."""
        self._bytes_since_eviction, entries = 0, []
        with contextlib.suppress(OSError):
            for path in self._path.glob(f"*{_SUFFIX}"):
                with contextlib.suppress(OSError):  # Another process has removed it.
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        room = (1 - _SHARE_BETWEEN_EVICTIONS) * self._most_bytes
        for _, size, path in sorted(entries, reverse=True):
            room -= self._counted(size)
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _counted(self, size: int) -> float:
        return max(size, _SMALLEST_SHARE * self._most_bytes)


def _is_own(path: Path) -> bool:
    return os.name != "posix" or path.stat().st_uid == os.geteuid()


def _is_private(path: Path) -> bool:
    """Windows has no such modes, and keeps a home private itself."""
    return os.name != "posix" or (_is_own(path) and not path.stat().st_mode & 0o077)
