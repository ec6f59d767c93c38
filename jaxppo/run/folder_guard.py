"""Checks a folder before a run trains in it, and holds it meanwhile."""

import contextlib
import functools
import json
import os
import shutil
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, program_bytes
from jaxppo._store.declarations import Entry
from jaxppo._store.folder import RunFolder
from jaxppo._utils import files
from jaxppo._utils.messages import TrainingWarning
from jaxppo.run.logs import gap, read_history
from jaxppo.run.record import stored_agent
from jaxppo.run.sameness import changed_content, compare, declared_in, listed
from jaxppo.task import Task, TrainState

_WAYS_OUT = "to resume, or choose another run_dir; init_from carries the weights over."
# The last two, the one that is being written, and the weights alone of the best two.
_CHECKPOINTS_AT_ONCE = 4


class FolderGuard(contextlib.ExitStack):
    """Locks a config's folder: at once if it holds a run, and otherwise on first use.

    Of several processes the first holds the lock, and its `run_dir` counts.
    """

    def __init__(self, config: RunSettings, declared: Mapping[str, Entry]) -> None:
        super().__init__()
        self._named = RunFolder(config.run_dir) if config.run_dir else None
        found = processes.by_first(lambda: self._lock_existing(config, declared))
        self.existing = RunFolder(found) if found else None

    @functools.cached_property
    def folder(self) -> RunFolder:
        folder = self.existing or RunFolder(processes.by_first(self._lock_new))
        with processes.sharing_failures():
            if not folder.path.is_dir():
                raise FileNotFoundError(
                    f"{folder.path.absolute()} does not exist on this host. All processes need "
                    "run_dir on a file system that they share."
                )
        return folder

    def check_room(self, state: TrainState) -> None:
        """Refuses a disk that cannot take one checkpoint, and warns of one that will fill up."""
        size = program_bytes.tree_bytes(state)
        path = (self._named or RunFolder("runs")).latest.folder
        disk = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists()))
        message = (
            f"A checkpoint takes {size / 1e6:,.1f} MB, and {disk.free / 1e6:,.1f} MB are free for "
            f"{path}. A run holds up to {_CHECKPOINTS_AT_ONCE}: make room, or move run_dir."
        )
        if disk.total and disk.free < size:  # Some mounts give 0 for all sizes.
            raise OSError(message)
        if disk.total and not self.existing and disk.free < _CHECKPOINTS_AT_ONCE * size:
            warnings.warn(message, TrainingWarning, stacklevel=2)

    def _lock_existing(self, config: RunSettings, declared: Mapping[str, Entry]) -> str | None:
        if not self._named:
            files.check_writable(RunFolder("runs").path)
            return None
        check_usable(self._named, config, declared=declared)
        if not self._named.record.exists():
            return None
        if _is_outdated_pretraining(self._named, config, declared):
            with self._named.locked():
                _set_aside_pretraining(self._named)
            return None
        self.enter_context(self._named.locked())
        return str(self._named.path)

    def _lock_new(self) -> str:
        folder = self._named or RunFolder.new()
        self.enter_context(folder.locked())
        if folder.record.exists() or folder.holds_a_sweep():
            raise RuntimeError(f"Another run has just started in {folder.path}.")
        return str(folder.path)


def check_usable(
    folder: RunFolder,
    config: RunSettings,
    kept: Collection[str] = (),
    declared: Mapping[str, Entry] | None = None,
) -> None:
    """Refuses a folder in which training would destroy something, or could not be saved.

    A resume may change coefficients, except those in `kept`.
    """
    if folder.record.exists():
        declared = declared_in(config) if declared is None else declared
        if not _is_outdated_pretraining(folder, config, declared):
            _check_resumable(folder, config, declared, kept)
    elif folder.holds_a_sweep():
        raise FileExistsError(
            f"{folder.path} holds a sweep. Resume it with sweep, name the folder of one of its "
            "members, or choose another run_dir."
        )
    elif any(map(os.path.lexists, (folder.record, folder.metrics, folder.latest.folder.parent))):
        raise FileExistsError(
            f"{folder.path} holds metrics or checkpoints, but no run.json. Choose another run_dir."
        )
    inner = (folder.latest.folder, folder.best.folder, folder.tensorboard)
    for path in (folder.path, *(inner if folder.path.exists() else ())):
        files.check_writable(path)
    if folder.metrics.exists():
        folder.metrics.open("ab").close()


def check_same_task(
    folder: RunFolder, config: RunSettings, task: Task, declared: Mapping[str, Entry]
) -> dict[str, str]:
    """Also compares what only shows once the task is open. Returns the changes that it takes."""
    record = folder.read()
    found = compare(record, config, declared)
    refused = changed_content(record["agent"], stored_agent(task)) | found.refused
    if max(folder.latest.iterations(), default=0) >= task.iterations:
        refused |= found.coefficients  # Or the old result would pass for the new values'.
    _refuse(folder, config, refused)
    if found.doubtful and not config.accept_changes and processes.is_first():
        message = f"The run in {folder.path} resumes, though {listed(found.doubtful)}."
        warnings.warn(message, TrainingWarning, stacklevel=2)
    return refused | found.coefficients


def check_built_for(folder: RunFolder, task: Task) -> None:
    """A task that was built without this run's record may read its data in another way."""
    record = folder.read()  # An older run has some entries in its config alone.
    before, now = (
        record["config"] | record["agent"],
        json.loads(json.dumps(task.hooks.storage.record())),
    )
    for name in task.hooks.storage.pinned:
        if before.get(name) != now.get(name):
            raise ValueError(
                f"{folder.path} began with other {name} than this task has. Set run_dir in the "
                "config before it builds the task."
            )


def warn_of_a_gap(folder: RunFolder, iteration: int) -> None:
    if message := gap(folder.metrics, read_history(folder.metrics, iteration), iteration):
        warnings.warn(message, TrainingWarning, stacklevel=2)


def _is_outdated_pretraining(
    folder: RunFolder, config: RunSettings, declared: Mapping[str, Entry]
) -> bool:
    """Whether a run with other settings ended before its first iteration, perhaps by a fault."""
    began = folder.metrics.exists() or folder.latest.folder.exists()
    if began or not folder.pretraining.record.exists():
        return False
    found = compare(folder.read(), config, declared)
    return bool(found.refused or found.coefficients)


def _set_aside_pretraining(folder: RunFolder) -> None:
    for path in (folder.pretraining.path, folder.pretrained.folder.parent, folder.record):
        if path.exists():
            files.set_aside(path, warn=False)
    warnings.warn(
        f"{folder.path} holds only the pretraining of a run with other settings. Its files are "
        "kept under names with .kept, and this run starts anew.",
        TrainingWarning,
        stacklevel=2,
    )


def _check_resumable(
    folder: RunFolder, config: RunSettings, declared: Mapping[str, Entry], kept: Collection[str]
) -> None:
    record = folder.read()
    refused = compare(record, config, declared, kept).refused
    if "type" in refused:
        raise ValueError(
            f"{folder.path} holds a run with other settings: {listed(refused)}. Choose another "
            "run_dir."
        )
    _refuse(folder, config, refused)
    if conflict := config._conflict_with(record["config"]):
        raise ValueError(f"{folder.path} holds {conflict}. Restore it {_WAYS_OUT}")
    if saved := folder.latest.iterations():
        read_history(folder.metrics, saved[-1])
    elif _has_saved(folder, record, config):
        raise FileNotFoundError(
            f"The checkpoints in {folder.latest.folder} are gone, and starting again would replace "
            "the rest of that run. Put them back, or choose another run_dir."
        )


def _refuse(folder: RunFolder, config: RunSettings, changes: Mapping[str, str]) -> None:
    if changes and not config.accept_changes:
        raise ValueError(
            f"{folder.path} holds a run on another task or with other settings: {listed(changes)}. "
            f"Restore them {_WAYS_OUT} To go on with the changes, set accept_changes=True."
        )


def _has_saved(folder: RunFolder, record: Mapping[str, Any], config: RunSettings) -> bool:
    """Tells a run that has lost its checkpoints from one that was killed before the first."""
    if "checkpointed" in record:
        return bool(record["checkpointed"])
    # An older record does not say, but a run saves at its end, and with an unevaluated best.
    if folder.latest.was_cut_short() or folder.best.was_cut_short():
        return False
    logged = read_history(folder.metrics, config.planned_iterations)["iteration"]
    unevaluated = not record["config"].get("eval_every")
    return len(logged) >= config.planned_iterations or (
        unevaluated and bool(folder.best.iterations())
    )
