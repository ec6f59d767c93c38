"""Finds damage in a checkpoint's files. orbax would read a changed byte as a changed weight."""

import contextlib
import json
import os
import zlib
from pathlib import Path

_NAME = "checksums.json"
_BLOCK = 1 << 22


def write(folder: Path) -> None:
    (folder / _NAME).write_text(json.dumps(computed(folder), indent=2) + "\n", encoding="utf-8")


def computed(folder: Path) -> dict[str, int]:
    """Computes each file's checksum from its bytes as they are now."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _NAME)
    return {path.relative_to(folder).as_posix(): _crc(path) for path in files}


def listed(folder: Path, unneeded: tuple[str, ...] = ()) -> dict[str, int]:
    """Reads the stored checksums, outside the `unneeded` parts. A damaged list gives none."""
    try:
        sums = json.loads((folder / _NAME).read_bytes()).items()
    except (FileNotFoundError, ValueError, AttributeError):
        return {}
    if any(Path(name).anchor or ".." in Path(name).parts for name, _ in sums):
        return {}
    return {name: x for name, x in sums if Path(name.partition("/")[0]).stem not in unneeded}


def mismatch(folder: Path, sums: dict[str, int]) -> str | None:
    """Names the first file that does not have its checksum, or returns None."""
    for name, expected in sums.items():
        if not (path := folder / name).is_file() or _crc(path) != expected:
            return f"{name} is {'changed' if path.exists() else 'missing'}"
    return None


def remove_listed(folder: Path) -> None:
    """Removes the files that were written with the checksums, and the folders that this empties."""
    own = listed(folder)
    # By a walk, so that no link leads outside.
    for parent, _, files in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in files):
            if path.relative_to(folder).as_posix() in own:
                path.unlink()
        if own and parent == str(folder):
            (folder / _NAME).unlink()
        with contextlib.suppress(OSError):
            Path(parent).rmdir()


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc
