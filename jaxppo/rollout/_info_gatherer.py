"""Gathers Python envs' `info`: every name in the first rollout, and then those that were read."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxppo._devices import processes, sharding
from jaxppo._python_envs import MOST_NAMES, Columns
from jaxppo.rollout._info import SPARE_COLUMNS, Info, Reads


class InfoGatherer:
    def __init__(self, mesh: Mesh, warn: Callable[[str, str], None]) -> None:
        self._mesh, self._warn = mesh, warn
        self._reads: Reads | None = None
        self._zeros: Any = None

    def start_rollout(self) -> Collection[str] | None:
        """Returns the names that the envs must give in it. None: all."""
        if self._reads is None:
            return None
        self._reads.closed = True
        return frozenset(self._reads.read)

    def info(self, steps: Sequence[Columns], mask: np.ndarray) -> Info:
        """Joins each step's columns. All processes must call it together."""
        spare_shape = (*mask.shape, SPARE_COLUMNS)
        if self._reads is None:
            self._reads = self._first_reads(steps)
            zeros = np.zeros(mask.shape, np.float32), np.zeros(spare_shape, np.float32)
            self._zeros = sharding.join_rows(zeros, self._mesh)
        reads, (unread, spare) = self._reads, self._zeros
        gathered = [x for x in reads.names if x in reads.read or not reads.closed]
        tables = {name: _table(reads, name, steps, mask) for name in gathered}
        if reads.spares:
            late = np.zeros(spare_shape, np.float32)
            for column, name in enumerate(reads.spares):
                late[..., column] = _table(reads, name, steps, mask)
            spare = sharding.join_rows(late, self._mesh)
        arrays = sharding.join_rows(tables, self._mesh) if tables else {}
        return Info({name: arrays.get(name, unread) for name in reads.names}, spare, reads)

    def _first_reads(self, steps: Sequence[Columns]) -> Reads:
        own = list(dict.fromkeys(name for step in steps for name in step))
        shares = processes.gather(own[: MOST_NAMES + 1])
        names = list(dict.fromkeys(name for share in shares for name in share))
        return Reads(sorted(names[:MOST_NAMES]), len(names) > MOST_NAMES, self._warn)


def _table(reads: Reads, name: str, steps: Sequence[Columns], mask: np.ndarray) -> np.ndarray:
    absent = np.full(len(mask), np.nan)
    table = np.array([step.get(name, absent) for step in steps], np.float32).T
    gaps = np.isnan(table)
    if (gaps & mask).any():
        reads.note_gaps(name)
    return np.where(gaps, np.float32(0), table)
