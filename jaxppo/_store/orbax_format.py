"""Checkpoints as orbax writes them. This is the only file that knows orbax."""

import asyncio
import contextlib
import shutil
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxppo._devices import processes
from jaxppo._utils import files

_INDEX = "manifest.ocdbt"
# orbax keeps one count of operations for a process, so a load in one thread breaks another's save.
_ONE_AT_A_TIME = threading.RLock()


def save(folder: Path, parts: Mapping[str, Mapping[str, Any]], notes: Mapping[str, Any]) -> None:
    context = _v1().Context()
    # Floats shrink by a tenth at most, for ten times the work and a second copy in memory.
    context.array.saving.use_compression = False
    with _ONE_AT_A_TIME:
        _align_operation_ids()
        with context, _same_path_on_all_hosts(folder.parent) as parent:
            _v1().save_checkpointables(parent / folder.name, parts, custom_metadata=dict(notes))


def notes(folder: Path) -> dict[str, Any]:
    with _ONE_AT_A_TIME, _readable(folder) as name:
        return _v1().checkpointables_metadata(name).custom_metadata


def shapes(folder: Path, part: str) -> Mapping[str, Any]:
    """Opens each array, through the index that a load uses."""
    with _ONE_AT_A_TIME, _readable(folder) as name:
        found = _v1().metadata(name, checkpointable_name=part).metadata
    if found is None:  # orbax only logs the reason.
        raise OSError(f"the arrays of {part} cannot be opened")
    return found


def load(folder: Path, part: str, wanted: Mapping[str, Any], partial: bool) -> dict[str, Any]:
    context = _v1().Context()
    context.pytree.loading.partial_load = partial
    if processes.count() > 1:
        # Each process reads its own shards and waits for no other, so one may `load` alone.
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with _ONE_AT_A_TIME, context, _readable(folder) as name:
        return _v1().load(name, wanted, checkpointable_name=part)


def _v1() -> Any:
    """Imports orbax on first use, so that a new run reaches its first iteration sooner."""
    from orbax.checkpoint import v1

    return v1


@contextlib.contextmanager
def _same_path_on_all_hosts(folder: Path) -> Iterator[Path]:
    """Gives a folder one path on all hosts, as orbax requires, by copying process 0's link."""
    with files.plainly_named(folder) as own, contextlib.ExitStack() as cleanup:
        first, is_link = processes.gather((str(own), own != folder))[0]
        name = Path(first) if is_link else own
        if name != own:
            with contextlib.suppress(FileExistsError):
                name.parent.mkdir(mode=0o700, parents=True)
                cleanup.callback(shutil.rmtree, name.parent)
                name.symlink_to(folder.resolve())
        processes.gather(None)  # Another process on this host may be making it.
        yield name
        processes.gather(None)  # Or still using it.


@contextlib.contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """Gives a path from which orbax can read a checkpoint.

    Given a path with brackets, orbax stored the arrays but no index of them. Such a checkpoint is
    read through a folder of links, in which the index is made.
    """
    stores = {path.parent for path in folder.glob("*/ocdbt.process_*")}
    unindexed = {part for part in stores if not (part / _INDEX).exists()}
    if not unindexed:
        with files.plainly_named(folder.parent) as parent:
            yield parent / folder.name
        return
    with files.plain_scratch() as scratch:
        for path in folder.iterdir():
            if path in unindexed:
                (scratch / path.name).mkdir()
                for inner in path.iterdir():
                    (scratch / path.name / inner.name).symlink_to(inner)
                _make_index(scratch / path.name)
            else:
                (scratch / path.name).symlink_to(path)
        yield scratch


def _make_index(part: Path) -> None:
    from etils import epath
    from orbax.checkpoint import type_handlers

    merging = type_handlers.merge_ocdbt_per_process_files(
        epath.Path(part), type_handlers.get_ts_context(), use_zarr3=True
    )
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
        thread.submit(asyncio.run, merging).result()


def _align_operation_ids() -> None:
    """Aligns the counts that name orbax's barriers, which a lone `load` puts out of step."""
    if processes.count() > 1:
        from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator

        own = int(OperationIdGenerator.get_current_operation_id())
        for _ in range(own, max(processes.gather(own))):
            OperationIdGenerator.next_operation_id()
