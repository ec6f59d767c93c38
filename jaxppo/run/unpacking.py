"""Makes the ordinary folder of a sweep's member that is so far only in a pack."""

import collections
import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxppo._store import checksums, lock
from jaxppo._store.checkpoint import Checkpoint
from jaxppo._store.folder import RunFolder
from jaxppo._store.packs import PackedRun, Packs
from jaxppo._utils import files
from jaxppo.run.changes import changed_coefficients
from jaxppo.run.journal import loggable
from jaxppo.run.logs import JsonLines

_copied = collections.deque[RunFolder](maxlen=16)
"""Keeps the latest temporary copies, so that a path outlives the `RunFolder` that gave it."""


def home_of(folder: RunFolder) -> Path:
    """Unpacks a member, and returns where its files are.

    While its sweep trains, or if nothing can be written there, they are in a temporary folder that
    lasts at least as long as `folder`.
    """
    packs, name = Packs(folder.path.parent), folder.path.name
    if name not in packs:
        return folder.path
    with contextlib.suppress(OSError), lock.shared_if_free(packs.lock) as is_free:
        if is_free:
            packs.refresh()
            _unpack(packs, name)
            return folder.path
    if not (run := packs.read(name)):
        return folder.path
    scratch = Path(tempfile.mkdtemp(prefix="jaxppo-"))
    weakref.finalize(folder, shutil.rmtree, scratch, ignore_errors=True)
    _copied.append(folder)
    _write(run, RunFolder(scratch / name))
    return scratch / name


def unpack(packs: Packs, names: Iterable[str]) -> None:
    """Gives folders to those of some members that are packed. It is for the sweep itself."""
    wanted = [x for x in names if x in packs and RunFolder.is_vacant(packs.sweep / x)]
    for outcome in files.with_shared_syncs([functools.partial(_unpack, packs, x) for x in wanted]):
        outcome.result()


def _unpack(packs: Packs, name: str) -> None:
    if not (run := packs.read(name)):
        return
    target = packs.sweep / name
    with files.scratch_in(packs.sweep) as scratch:
        _write(run, draft := RunFolder(scratch / name))
        files.sync_tree(draft.path)
        try:
            files.move_into_place(draft.path, target)
        except OSError:
            if not target.is_dir():
                raise
            # Another process has been quicker, or the folder has a user's files.
            if RunFolder.is_vacant(target):
                for path in sorted(draft.path.iterdir(), key=lambda x: x == draft.record):
                    if not os.path.lexists(target / path.name):
                        files.move_into_place(path, target / path.name)


def _write(run: PackedRun, folder: RunFolder) -> None:
    """Of several processes, any may do this alone, and so it uses no `Journal`."""
    files.write_json(folder.record, run.listing.record)
    _write_logs(run, folder)
    notes = run.counts()
    if changed := changed_coefficients(run.arrays("coefficients."), run.arrays("first.")):
        notes["coefficients"] = changed
    parts = {name: run.arrays(f"{name}.") for name in ("weights", "training")}
    _write_checkpoint(folder.latest.at(run.iteration), parts, notes)
    if best := int(run.row["best.iteration"]):
        score, steps = (run.row[f"best.{name}"].item() for name in ("score", "steps"))
        notes = {"metric": run.best_metric, "score": score, "steps": steps}
        _write_checkpoint(folder.best.at(best), {"weights": run.arrays("best.weights.")}, notes)


def _write_logs(run: PackedRun, folder: RunFolder) -> None:
    from jaxppo.run.tensorboard_logger import TensorBoard  # Slow, and few sweeps need it.

    history = {name: column.tolist() for name, column in run.history().items()}
    steps, history = history.pop("steps"), {"iteration": history.pop("iteration")} | history
    with (
        contextlib.closing(JsonLines(folder.metrics, 0, {})) as lines,
        contextlib.closing(TensorBoard(folder.tensorboard, 0)) as events,
    ):
        for total, *values in zip(steps, *history.values(), strict=True):
            row = loggable(dict(zip(history, values, strict=True)))
            lines.log(total, row)
            events.log(total, row)


def _write_checkpoint(checkpoint: Checkpoint, parts: dict[str, Any], notes: dict[str, Any]) -> None:
    checkpoint.path.parent.mkdir(parents=True)
    checkpoint.write(parts, notes, compact=True)
    checksums.write(checkpoint.path)
