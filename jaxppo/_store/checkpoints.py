"""A folder of checkpoints, which one run writes while anyone may read it or put files in it."""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxppo._devices import processes
from jaxppo._store import checksums
from jaxppo._store.checkpoint import Checkpoint, cause
from jaxppo._utils import files
from jaxppo._utils.messages import TrainingWarning
from jaxppo.types import Tree

_DRAFT, _RETIRED, _ORBAX_DRAFT = ".draft", ".draft-old", ".draft.orbax-checkpoint-tmp"
_NAME = re.compile(r"(0|[1-9][0-9]*)(\..+)?")
_MARKERS = ("_CHECKPOINT_METADATA", "weights/_METADATA", "weights.msgpack")


class Checkpoints:
    """Holds a checkpoint for each of the last few saves, named by iteration."""

    def __init__(self, folder: Path, keep: int, only: int | None = None) -> None:
        """Keeps the newest `keep` checkpoints, or all if that is 0."""
        self.folder, self._keep, self._only = folder.absolute(), keep, only
        self._last_saved: int | None = None

    def only(self, iteration: int) -> "Checkpoints":
        """Returns a view of one iteration, with no other to fall back to."""
        return Checkpoints(self.folder, self._keep, iteration)

    def iterations(self) -> list[int]:
        """Lists the iterations, oldest first. A checkpoint gets its name only once it is whole."""
        return sorted(self._saved())

    def was_cut_short(self) -> bool:
        """Returns whether a save began and has not ended."""
        return any(map(self._own, (_DRAFT, _ORBAX_DRAFT)))

    def at(self, iteration: int) -> Checkpoint:
        path = self._path(iteration)
        return Checkpoint(path if _is_checkpoint(path) else self._saved().get(iteration, path))

    def newest(self, *, whole: bool = False) -> int:
        """Finds the newest undamaged checkpoint: in its weights, or in all of it if `whole`."""
        iteration, warning = self._search(self._saved(), whole)
        _warn(warning)
        return iteration

    def damage(self) -> str | None:
        """Says what is wrong if there are checkpoints, and a run can resume from none of them."""
        saved = self._saved()
        problems = (Checkpoint(saved[n]).damage() for n in sorted(saved, reverse=True))
        first = next(problems, None)
        return first if first and all(problems) else None

    def read_weights(self, like: Tree, without: tuple[str, ...] = ()) -> tuple[int, Tree]:
        """Returns the newest undamaged weights and their iteration, also beside a training run.

        That run may remove a checkpoint at any moment, and then the reading starts again.
        """
        while True:
            with contextlib.suppress(_StaleRead), contextlib.ExitStack() as stack:
                with _unchanged(saved := self._saved()) as relied_on:
                    iteration, warning = self._search(saved, whole=False)
                    relied_on.intersection_update(n for n in saved if n >= iteration)
                    original = Checkpoint(saved[iteration])
                    if not (copy := stack.enter_context(original.private_copy())):
                        weights = original.restore("weights", like, without)
                _warn(warning)
                return iteration, copy.restore("weights", like, without) if copy else weights

    def save(
        self,
        iteration: int,
        parts: Mapping[str, Tree],
        notes: Mapping[str, Any],
        compact: bool = False,
    ) -> None:
        """Writes a checkpoint, opens it again and syncs it, and only then removes others.

        Those are the oldest, and any from here on, which a killed run may have left.
        """
        draft = Checkpoint(self._path(iteration, _DRAFT))
        last, self._last_saved = self._last_saved, None
        # Where all are kept, only the first save looks at the others, which may be thousands.
        appends = not self._keep and last is not None and last < iteration
        appends = appends and not os.path.lexists(self._path(iteration))
        try:
            processes.by_first(lambda: self._prepare(iteration, appends))
            draft.write(parts, notes, compact)
            processes.by_first(lambda: draft.seal(parts))
            processes.by_first(lambda: self._commit(iteration, appends))
        except (OSError, ValueError) as error:  # orbax reports a full disk as either.
            if processes.is_first():
                with contextlib.suppress(OSError):
                    self._tidy()
            raise OSError(
                f"The checkpoint {self._path(iteration)} could not be written, and earlier ones "
                f"are unharmed: {cause(error)}"
            ) from error
        self._last_saved = iteration

    def _prepare(self, iteration: int, appends: bool) -> None:
        files.make_folder(self.folder)
        if not appends:
            self._tidy()
        for suffix in ("", _DRAFT, _RETIRED, _ORBAX_DRAFT):
            path = self._path(iteration, suffix)
            if os.path.lexists(path) and (suffix or not _is_checkpoint(path)):
                files.set_aside(path)

    def _commit(self, iteration: int, appends: bool) -> None:
        if iteration in (saved := [] if appends else self.iterations()):
            self._retire(iteration)
        self._path(iteration, _DRAFT).rename(self._path(iteration))
        files.sync(self.folder)
        kept = [*(old for old in saved if old < iteration), iteration][-self._keep :]
        for old in sorted(set(saved).difference(kept)):
            self._retire(old)
        if saved:
            self._tidy()

    def _retire(self, iteration: int) -> None:
        """Renames a checkpoint before its removal, so that no valid name holds half of one."""
        if os.path.lexists(retired := self._path(iteration, _RETIRED)):
            files.set_aside(retired)
        self._path(iteration).rename(retired)

    def _tidy(self) -> None:
        """Removes drafts and retired checkpoints, but not what a user has put inside those."""
        for iteration, path in self._saved().items():
            if path != self._path(iteration):
                path.rename(self._path(iteration))
        for path in [*self._own(_DRAFT).values(), *self._own(_ORBAX_DRAFT).values()]:
            shutil.rmtree(path)
        for iteration, path in self._own(_RETIRED).items():
            if not path.is_symlink():
                checksums.remove_listed(path)
            if _is_checkpoint(path) or (path.exists() and os.path.lexists(self._path(iteration))):
                files.set_aside(path, warn=False)
            elif path.exists():
                path.rename(self._path(iteration))

    def _saved(self) -> dict[int, Path]:
        """Returns the checkpoints by iteration. One that is being replaced still counts."""
        while True:
            names = self._names()
            saved = self._own("", names)
            for iteration, path in self._own(_RETIRED, names).items():
                if f"{iteration}{_DRAFT}" in names and str(iteration) not in names:
                    saved[iteration] = path
            if names == self._names():
                return {n: path for n, path in saved.items() if self._only in (None, n)}

    def _own(self, suffix: str, names: set[str] | None = None) -> dict[int, Path]:
        """Returns the folders of jaxppo's making that are named by an iteration and this suffix."""
        found = {}
        for name in self._names() if names is None else names:
            if (match := _NAME.fullmatch(name)) and (match[2] or "") == suffix:
                path = self.folder / name
                if _is_checkpoint(path) or (suffix in (_ORBAX_DRAFT, _RETIRED) and path.is_dir()):
                    found[int(match[1])] = path
        return found

    def _names(self) -> set[str]:
        try:
            return set(os.listdir(self.folder))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def _search(self, saved: Mapping[int, Path], whole: bool) -> tuple[int, str]:
        """Returns the newest undamaged iteration, and what a reader should be warned of."""
        problems = list[str]()
        for iteration in sorted(saved, reverse=True):
            checkpoint = Checkpoint(saved[iteration])
            if not (problem := checkpoint.damage(() if whole else ("training",))):
                notes = [f"{x}. Falling back to iteration {iteration}." for x in problems[:1]]
                if not checkpoint.has_checksums():
                    notes.append(
                        f"The checkpoint {checkpoint.path} has lost its checksums.json. Its arrays "
                        "can all be read, and are used, but a changed byte would go unnoticed."
                    )
                return iteration, " ".join(notes)
            problems.append(problem)
        if problems:
            raise OSError(f"{'. '.join(problems)}. There is no other to fall back to.")
        raise FileNotFoundError(f"{self.folder} holds no checkpoint.")

    def _path(self, iteration: int, suffix: str = "") -> Path:
        return self.folder / f"{iteration}{suffix}"


def _warn(warning: str) -> None:
    if warning:
        warnings.warn(warning, TrainingWarning, stacklevel=4)


def _is_checkpoint(path: Path) -> bool:
    """Returns whether it is a checkpoint, whole or damaged. An empty folder counts as one."""
    try:
        return any((path / name).exists() for name in _MARKERS) or not os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return False


class _StaleRead(Exception):
    """A checkpoint was removed or replaced while it was read."""


@contextlib.contextmanager
def _unchanged(saved: Mapping[int, Path]) -> Iterator[set[int]]:
    """Raises `_StaleRead`, in place of any error, if a checkpoint that was read has changed."""

    def identity(iteration: int) -> tuple[int, int]:
        try:
            status = saved[iteration].stat()
        except FileNotFoundError:
            return 0, 0
        return status.st_ino, status.st_mtime_ns

    def check() -> None:
        if any(before[n] == (0, 0) or before[n] != identity(n) for n in relied_on):
            raise _StaleRead

    before, relied_on = {n: identity(n) for n in saved}, set(saved)
    try:
        yield relied_on
    except (OSError, ValueError):
        check()
        raise
    check()
