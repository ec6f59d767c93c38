"""Packs: files that each hold many members of a sweep whole, as arrays with a member axis.

A pack has a line with its header's CRC-32, a line of JSON, and then a row of bytes for each member.
It is never changed. A member is in the newest pack that lists it, until it has a folder of its own.
"""

import collections
import contextlib
import functools
import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxppo._utils import files
from jaxppo._utils.messages import TrainingWarning, printable

FOLDER = "packs"
_FORMAT_VERSION = 1
_NAME = re.compile(r"([1-9][0-9]*)\.pack")
_COPIES = 2  # As of a run's latest checkpoints.


class Listing(NamedTuple):
    """What a pack's header says of one member."""

    name: str
    seed: int
    shared_record: dict[str, Any]
    """The `run.json` of one of the members that differ from it only in their seeds."""

    @property
    def record(self) -> dict[str, Any]:
        config = self.shared_record["config"]
        own = {"seed": self.seed, "run_dir": str(Path(config["run_dir"]).with_name(self.name))}
        return self.shared_record | {"config": config | own}


class PackedRun(NamedTuple):
    listing: Listing
    row: np.ndarray
    """Its arrays, as the fields of one structured value. `log` is `[metrics, iterations]`."""
    metrics: Sequence[str]
    best_metric: str

    @property
    def iteration(self) -> int:
        return int(self.row["counts.iteration"])

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Returns those under a prefix, by the rest of their dotted names."""
        names = (name for name in self.row.dtype.names or () if name.startswith(prefix))
        return {name.removeprefix(prefix): self.row[name] for name in names}

    def counts(self) -> dict[str, Any]:
        """Returns them as a checkpoint's notes have them."""
        counts = {name: x.item() for name, x in self.arrays("counts.").items()}
        return {name: None if math.isnan(x) else x for name, x in counts.items()}

    def history(self) -> dict[str, np.ndarray]:
        """Equals the history that is read from the same run's `metrics.jsonl`."""
        log = self.row["log"][:, : self.iteration].copy()
        logged = ~np.isnan(log).all(1)
        columns = zip(self.metrics, log, logged.tolist(), strict=True)
        history = {name: x for name, x, kept in columns if kept or name == "episode/return"}
        return history | {name: history[name].astype(np.int64) for name in ("iteration", "steps")}


class _Pack(NamedTuple):
    header: dict[str, Any]
    dtype: np.dtype
    start: int
    """Where its rows begin."""


class Packs:
    """A sweep's packs. Only the holder of the sweep's lock may save, and anyone may read."""

    def __init__(self, sweep: Path, quiet: bool = False) -> None:
        self.sweep, self.folder, self.lock = sweep, sweep / FOLDER, sweep / ".packs.lock"
        self._quiet, self._warned = quiet, set[str]()
        self.refresh()

    def __contains__(self, name: str) -> bool:
        return bool(self._homes.get(name))

    def __bool__(self) -> bool:
        return bool(self._packs)

    def refresh(self) -> None:
        self._packs: dict[int, _Pack] = {}
        self._homes = collections.defaultdict[str, list[int]](list)
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        numbers = sorted(int(found[1]) for name in names if (found := _NAME.fullmatch(name)))
        self._last = max(numbers, default=0)
        for number in numbers:
            try:
                self._add(number)
            except FileNotFoundError:
                if not os.path.lexists(self._path(number)):  # A newer one has replaced it.
                    return self.refresh()
        return None

    def listing(self, name: str) -> Listing:
        """Reads no arrays."""
        return _listing(self._packs[self._homes[name][-1]], name)

    def salt(self) -> str | None:
        return next((x.header["records"][0]["salt"] for x in self._packs.values()), None)

    def read(self, name: str) -> PackedRun | None:
        """Returns a member's newest undamaged copy, if it has one."""
        for number in reversed(self._homes.get(name, ())):
            pack, path = self._packs[number], self._path(number)
            index, *_, checksum = pack.header["members"][name]
            try:
                with path.open("rb", buffering=0) as file:
                    file.seek(pack.start + index * pack.dtype.itemsize)
                    data = file.read(pack.dtype.itemsize)
            except FileNotFoundError:
                self.refresh()
                return self.read(name)
            if zlib.crc32(data) == checksum:
                row, header = np.frombuffer(data, pack.dtype).reshape(()), pack.header
                return PackedRun(_listing(pack, name), row, header["metrics"], header["best"])
            self._warn(
                f"The member {name} is damaged in {path}, and goes back to what came before."
            )
        return None

    def save(
        self,
        members: Sequence[Listing],
        arrays: Mapping[str, np.ndarray],
        metrics: Sequence[str],
        best_metric: str,
    ) -> None:
        """Writes and syncs a pack, and only then removes those that no member needs."""
        layout = [(name, x.dtype.name, x.shape[1:]) for name, x in arrays.items()]
        rows = np.empty(len(members), _row_type(layout))
        for name, x in arrays.items():
            rows[name] = x
        data = rows.view(np.uint8).reshape(len(members), -1)
        records = {id(x.shared_record): x.shared_record for x in members}
        places = {identity: place for place, identity in enumerate(records)}
        header = {
            "format_version": _FORMAT_VERSION,
            "layout": layout,
            "metrics": metrics,
            "best": best_metric,
            "records": list(records.values()),
            "members": {
                x.name: [index, x.seed, places[id(x.shared_record)], zlib.crc32(data[index].data)]
                for index, x in enumerate(members)
            },
        }
        line, path = json.dumps(header).encode() + b"\n", self._path(self._last + 1)
        try:
            files.remove_drafts(self.folder)
            files.replace(path, b"%d\n" % zlib.crc32(line), line, data.data)
        except OSError as error:
            raise OSError(
                f"The pack {path} could not be written, and earlier ones are unharmed: {error}"
            ) from error
        self._last += 1
        self._add(self._last)
        for number in {number for x in members for number in self._homes[x.name][:-1]}:
            self._remove_if_unneeded(number)

    def _remove_if_unneeded(self, number: int) -> None:
        names = self._packs[number].header["members"]
        if all(number not in self._homes[x][-_COPIES:] or self._has_folder(x) for x in names):
            self._path(number).unlink(missing_ok=True)
            del self._packs[number]
            for name in names:
                self._homes[name].remove(number)

    def _has_folder(self, name: str) -> bool:
        return (self.sweep / name / "run.json").exists()

    def _add(self, number: int) -> None:
        status = (path := self._path(number)).stat()
        pack = _opened(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))
        if pack is None:
            self._warn(f"{path} is damaged, and its members go back to what came before.")
            return
        self._packs[number] = pack
        for name in pack.header["members"]:
            self._homes[name].append(number)

    def _warn(self, message: str) -> None:
        if not self._quiet and message not in self._warned:
            self._warned.add(message)
            warnings.warn(printable(message), TrainingWarning, stacklevel=3)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.pack"


@functools.lru_cache(4096)  # Each member that is opened needs all the headers.
def _opened(path: Path, _version: tuple[int, ...]) -> _Pack | None:
    """Returns None for a damaged header."""
    with contextlib.suppress(IsADirectoryError), path.open("rb") as file:
        if file.readline(16) == b"%d\n" % zlib.crc32(line := file.readline()) and line:
            header = json.loads(line)
            if header["format_version"] > _FORMAT_VERSION:
                raise ValueError(f"{path} has a newer format than this reads. Upgrade jaxppo.")
            return _Pack(header, _row_type(header["layout"]), file.tell())
    return None


def _listing(pack: _Pack, name: str) -> Listing:
    _, seed, place, _ = pack.header["members"][name]
    return Listing(name, seed, pack.header["records"][place])


def _row_type(layout: Sequence[Sequence[Any]]) -> np.dtype:
    fields = [(name, jnp.dtype(kind), tuple(shape)) for name, kind, shape in layout]
    if any(kind.hasobject for _, kind, _ in fields):
        raise ValueError("A pack holds only numbers.")
    return np.dtype(fields)
