"""`completions.jsonl`: the lines that a task hands over among its metrics."""

import re
import shutil
from pathlib import Path

from jaxppo._utils import files
from jaxppo.types import Metrics

_NAMES = ("episode/completions", "eval/completions")
_START_OF_A_ROW = re.compile(rb'{"steps": \d+, "iteration": (\d+), "phase": ')


def take_lines(metrics: Metrics) -> list[str]:
    """Removes them from the metrics. Each is a JSON object."""
    texts = [metrics.pop(name) for name in _NAMES if isinstance(metrics.get(name), str)]
    return [line for text in texts for line in text.splitlines()]


class CompletionLog:
    def __init__(self, path: Path, iteration: int) -> None:
        """Drops the rows after `iteration`, which are about to be made again."""
        self._path, self._iteration, self._is_ready = path, iteration, False
        if path.is_file() and (kept := self._bytes_to_keep()) is not None:
            self._shorten(kept)

    def write(self, steps: int, iteration: int, lines: list[str]) -> None:
        if lines and not self._is_ready and self._path.exists():
            files.set_aside(self._path)
        if lines:
            self._is_ready, start = True, f'{{"steps": {steps}, "iteration": {iteration}, '
            with self._path.open("a", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{start}{line[1:]}\n" for line in lines)

    def _bytes_to_keep(self) -> int | None:
        """None if the file has lines that no run wrote. A kill may have cut the last one short."""
        kept = 0
        with self._path.open("rb") as file:
            for line in file:
                found = _START_OF_A_ROW.match(line)
                if not found and (
                    line.endswith(b"\n") or not line.startswith(b'{"steps": '[: len(line)])
                ):
                    return None
                if found and line.endswith(b"\n") and int(found[1]) <= self._iteration:
                    kept += len(line)
        return kept

    def _shorten(self, size: int) -> None:
        self._is_ready = True
        if not self._iteration:  # They are another run's, which this one will not make again.
            files.set_aside(self._path, warn=False)
            return
        if self._path.stat().st_nlink > 1:  # A copy of the run must not change too.
            with files.scratch_in(self._path.parent) as scratch:
                files.move_into_place(Path(shutil.copy(self._path, scratch)), self._path)
        with self._path.open("r+b") as file:
            file.truncate(size)
