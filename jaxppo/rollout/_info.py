"""The envs' `info` in a trajectory. Of a Python env's, only names that are read are gathered."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._devices import processes, sharding
from jaxppo._python_envs import MOST_NAMES, Columns
from jaxppo._utils.messages import suggest
from jaxppo.types import Array

_LATE_COLUMNS = 8
_MOST_LISTED = 20


class Reads:
    """Records which names are read from any `Info` that one collector of Python envs makes.

    It lies in the pytree's static part, so that reads count while a program is traced. Two are
    never equal, because a program that came from JAX's cache would note nothing in the second.
    """

    def __init__(self, names: Iterable[str], has_more: bool, warn: Callable[[str, str], None]):
        self.names, self.has_more, self._warn = tuple(names), has_more, warn
        self.read: set[str] = set()
        self.closed = False
        """True once rollouts hold only the names in `read`."""
        self.late_names: list[str] = []
        """The names in the reserved columns: those that `get` read before any env gave them."""
        self._with_gaps: set[str] = set()

    def note(self, name: str) -> None:
        if self.closed and name not in self.read:
            raise ValueError(
                f"info[{name!r}] is no longer gathered, because nothing read it between the first "
                "rollout and the second. Read it once in the first iteration."
            )
        self.read.add(name)
        self._warn_of_gaps(name)

    def note_gaps(self, name: str) -> None:
        self._with_gaps.add(name)
        self._warn_of_gaps(name)

    def late_column(self, name: str) -> int:
        if name not in self.late_names:
            if len(self.late_names) == _LATE_COLUMNS:
                raise ValueError(
                    f"info.get({name!r}) is one too many: {_LATE_COLUMNS} names may be missing "
                    "from the whole first rollout. Have the env give it at every step."
                )
            self.note(name)
            self.late_names.append(name)
            self.note_gaps(name)
        return self.late_names.index(name)

    def _warn_of_gaps(self, name: str) -> None:
        if name in self.read and name in self._with_gaps:
            unseen = "" if name in self.names else f" {_what_was_given(name, self.names)}"
            self._warn(
                f"gaps in info {name}",
                f"info[{name!r}] is missing or not finite at some steps, and counts as 0 there. "
                f"Give it at every step to say what is meant.{unseen}",
            )


@jax.tree_util.register_pytree_with_keys_class
class Info(Mapping[str, Array]):
    """The numbers in the envs' `info` after each step, each as float32 `[rows, time]`.

    Args:
        arrays: the numbers, by name.
        late: `[rows, time, _LATE_COLUMNS]`. A name that comes late takes a column, so that the
            pytree keeps its structure and nothing compiles again.
        reads: None for a JAX env, where the compiler drops what is not read.
    """

    def __init__(
        self, arrays: Mapping[str, Array], late: Any = None, reads: Reads | None = None
    ) -> None:
        self._arrays, self._late, self._reads = arrays, late, reads

    def __getitem__(self, name: str) -> Array:
        reads = self._reads
        if name in self._arrays:
            if reads:
                reads.note(name)
            return self._arrays[name]
        if reads and name in reads.late_names:
            return self.get(name)
        advice = ""
        if reads and reads.has_more:
            advice = f" Only the first {MOST_NAMES} names are kept; give this one earlier."
        elif reads:
            advice = f" If it comes only at some steps, read it as info.get({name!r})."
        given = _what_was_given(name, self._arrays)
        raise KeyError(f"The env's info has no number {name!r}. {given}{advice}")

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a name's numbers. One that a Python env has not given yet is 0 until it does."""
        if self._reads is None:
            return self._arrays.get(name, default)
        if not (default is None or (isinstance(default, int | float) and default == 0)):
            raise ValueError(
                f"The default of info.get({name!r}) is {default!r}, but a step that lacks a name "
                "counts as 0. Give 0.0, or have the env give the name at every step."
            )
        if name in self._arrays or self._reads.has_more:
            return self[name]
        return self._late[..., self._reads.late_column(name)]

    def __iter__(self) -> Iterator[str]:
        if self._reads and not self._reads.closed:
            self._reads.read.update(self._arrays)
        return iter(self._arrays)

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Info({list(self._arrays)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (*self._arrays.values(), self._late), (tuple(self._arrays), self._reads)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = self.tree_flatten()
        keys = [*map(jax.tree_util.DictKey, self._arrays), jax.tree_util.GetAttrKey("_late")]
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Info":
        (names, reads), (*arrays, late) = static, children
        return cls(dict(zip(names, arrays, strict=True)), late, reads)


def _what_was_given(name: str, given: Iterable[str]) -> str:
    names = sorted(map(str, given))
    if not names:
        return "It has given none."
    rest = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    nearest = suggest(str(name), names)
    hint = f" {nearest}" * nearest.endswith("?")
    return f"It has given {', '.join(names[:_MOST_LISTED])}{rest}.{hint}"


class InfoGatherer:
    """Gathers every name in the first rollout, and then those that were read."""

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
        late_shape = (*mask.shape, _LATE_COLUMNS)
        if self._reads is None:
            self._reads = self._first_reads(steps)
            zeros = np.zeros(mask.shape, np.float32), np.zeros(late_shape, np.float32)
            self._zeros = sharding.join_rows(zeros, self._mesh)
        reads, (unread, late) = self._reads, self._zeros
        gathered = [x for x in reads.names if x in reads.read or not reads.closed]
        tables = {name: _table(reads, name, steps, mask) for name in gathered}
        if reads.late_names:
            table = np.zeros(late_shape, np.float32)
            for column, name in enumerate(reads.late_names):
                table[..., column] = _table(reads, name, steps, mask)
            late = sharding.join_rows(table, self._mesh)
        arrays = sharding.join_rows(tables, self._mesh) if tables else {}
        return Info({name: arrays.get(name, unread) for name in reads.names}, late, reads)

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
