"""Passes arrays between two processes that take turns, through memory that both see."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

_CACHE_LINE = 64


def new_file() -> int | None:
    """Returns the descriptor of a file without a name, or None where a child cannot inherit one."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jaxppo")
    if os.name != "posix":
        return None
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Mailbox:
    """One end of the shared memory. `put` returns a short note for the other end's `take`."""

    def __init__(self, file: int | None) -> None:
        self.file = file
        self._memory: Any = b""
        self._layout: list[tuple[np.dtype, tuple[int, ...]]] = []
        self._outgoing: list[np.ndarray] = []
        self._incoming: list[np.ndarray] = []

    def put(self, arrays: Sequence[np.ndarray]) -> Any:
        note, layout = None, [(x.dtype, x.shape) for x in arrays]
        if layout != self._layout:
            if self.file is None or any(x.dtype.hasobject for x in arrays):
                return {"arrays": arrays}
            self._layout, self._outgoing, note = layout, self._places(layout), {"layout": layout}
        for place, x in zip(self._outgoing, arrays, strict=True):
            place[...] = x
        return note

    def take(self, note: Any) -> Sequence[np.ndarray]:
        """Returns the other end's arrays, which are valid only until this end's next `put`."""
        if note is not None:
            if "arrays" in note:
                return note["arrays"]
            self._incoming = self._places(note["layout"])
        return self._incoming

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file)
        self.file, self._memory, self._outgoing, self._incoming = None, b"", [], []

    def _places(self, layout: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> list[np.ndarray]:
        assert self.file is not None
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layout]
        *starts, end = np.cumsum([0, *((n // _CACHE_LINE + 1) * _CACHE_LINE for n in sizes)])
        if end > len(self._memory):
            os.ftruncate(self.file, max(end, os.fstat(self.file).st_size))
            self._memory = mmap.mmap(self.file, end)
        return [
            np.ndarray(shape, dtype, self._memory, start)
            for (dtype, shape), start in zip(layout, starts, strict=True)
        ]
