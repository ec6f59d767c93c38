"""What a logger is; `metrics.jsonl`, the run's full record; and the history read back from it."""

import array
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxppo._utils import files
from jaxppo.types import Metrics

_START_OF_A_ROW = re.compile(rb'{"steps": \d+, "iteration": (\d+),')


class Logger(Protocol):
    def log(self, steps: int, metrics: Metrics) -> None:
        """Takes one iteration's finite numbers and texts."""

    def flush(self) -> None:
        """Is called every few seconds, and before each checkpoint."""

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, path: Path, iteration: int, late: Metrics) -> None:
        """Keeps the rows up to `iteration`, and adds `late` to that one's.

        Any others are from after the checkpoint, and are about to be made again.
        """
        if path.exists():
            lines, status = _lines_up_to(path, iteration) if iteration else [], path.stat()
            reached = bool(lines) and _iteration_of(lines[-1]) == iteration
            if reached and late:
                lines[-1] = _line(json.loads(lines[-1]) | late)
            kept = b"".join(lines)
            if not reached and len(kept) < status.st_size:  # The rest may not be made again.
                files.set_aside(path, warn=False)
            elif len(kept) < status.st_size and _has_a_stranger(path):
                files.set_aside(path)
            # A copy of the run that was made of hard links must not grow too.
            if len(kept) != status.st_size or late or status.st_nlink > 1:
                files.replace(path, kept)
        self._file = path.open("ab")

    def log(self, steps: int, metrics: Metrics) -> None:
        self._file.write(_line({"steps": steps} | metrics))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_history(path: Path, up_to: int | None = None) -> dict[str, np.ndarray]:
    """Returns each number's values, with NaN for the iterations that logged none."""
    if not path.exists():
        return _columns(path, [])
    if up_to is not None:
        return _columns(path, _lines_up_to(path, up_to))
    with path.open("rb") as file:
        return _columns(path, filter(_is_whole, file))


def gap(path: Path, history: dict[str, np.ndarray], iterations: int) -> str | None:
    """Says which of a run's iterations its history lacks."""
    missing = np.setdiff1d(np.arange(1, iterations + 1), history["iteration"])
    if not missing.size:
        return None
    return (
        f"{path} lacks {missing.size:,} of the {iterations:,} saved iterations, from iteration "
        f"{missing[0]:,}. The weights are whole, but the history and plots have that gap."
    )


def _lines_up_to(path: Path, iteration: int) -> list[bytes]:
    lines = []
    with path.open("rb") as file:
        for line in filter(_is_whole, file):
            if (logged := _iteration_of(line) or 0) <= iteration:
                lines.append(line if line.endswith(b"\n") else line + b"\n")
            if logged >= iteration:
                break
    return lines


def _has_a_stranger(path: Path) -> bool:
    """Whether a line is no row of a run, and no kill's leftover either."""
    with path.open("rb") as file:
        lines = filter(_is_whole, file)
        return any(line.strip(b"\0\r\n\t ") and _iteration_of(line) is None for line in lines)


def _is_whole(line: bytes) -> bool:
    """A run may still be writing the last line, or have been killed while it did."""
    return line.endswith(b"\n") or _iteration_of(line) is not None


def _iteration_of(line: bytes) -> int | None:
    if line.endswith(b"\n") and (start := _START_OF_A_ROW.match(line)):
        return int(start[1])  # Much quicker than parsing.
    try:
        return int(json.loads(line)["iteration"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _line(row: Metrics) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _columns(path: Path, lines: Iterable[bytes]) -> dict[str, np.ndarray]:
    whole = ("steps", "iteration")
    columns = {name: array.array("d") for name in (*whole, "episode/return")}
    count = 0
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
            for name in row.keys() - columns.keys():
                if not isinstance(row[name], str):
                    columns[name] = array.array("d", [math.nan]) * count
            for name, column in columns.items():
                column.append(int(row[name]) if name in whole else row.get(name, math.nan))
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError):
            raise ValueError(
                f"{path}, line {number}, is not a JSON row of metrics. Mend or delete that line."
            ) from None
        count += 1
    return {n: np.array(c, np.int64 if n in whole else None) for n, c in sorted(columns.items())}
