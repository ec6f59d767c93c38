"""Saves and restores arrays. This is the only file that knows orbax."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxppo import _processes
from jaxppo.run import _checksums, _compact
from jaxppo.types import Tree

_DRAFT = ".draft"


class Checkpoints:
    """A folder with a checkpoint for each of the last few saves, named by iteration."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder.absolute(), keep

    def iterations(self) -> list[int]:
        """Oldest first. A checkpoint gets its final name only once it is whole."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(
        self,
        iteration: int,
        parts: Mapping[str, Tree],
        notes: Mapping[str, Any],
        compact: bool = False,
    ) -> None:
        """Returns once the checkpoint is on disk, and only then removes others.

        Those are the oldest, and any from here on, which a killed run may have left.
        """
        draft = self.folder / f"{iteration}{_DRAFT}"
        arrays = {name: _flatten(tree) for name, tree in parts.items()}
        try:
            _processes.by_first(self._clear_drafts)
            (_compact.save if compact else _save_with_orbax)(draft, arrays, notes)
            _processes.by_first(lambda: self._commit(draft, iteration))
        except (OSError, ValueError) as error:  # orbax reports a full disk as either.
            if _processes.is_first():
                with contextlib.suppress(OSError):
                    self._clear_drafts()
            raise OSError(
                f"The checkpoint {self._path(iteration)} could not be written, and earlier ones "
                f"are unharmed: {_cause(error)}"
            ) from error

    def damage(self, iteration: int, unneeded: tuple[str, ...] = ()) -> str | None:
        """Says what is wrong with a checkpoint, outside the parts that are `unneeded`."""
        problem = _checksums.damage(self._path(iteration), unneeded)
        return problem and f"The checkpoint {self._path(iteration)} is damaged: {problem}"

    def _clear_drafts(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for leftover in self.folder.glob(f"*{_DRAFT}*"):
            shutil.rmtree(leftover)

    def _commit(self, draft: Path, iteration: int) -> None:
        _checksums.write(draft)
        saved = self.iterations()
        earlier = [old for old in saved if old < iteration]
        self._retire(saved[len(earlier) :])
        draft.rename(self._path(iteration))
        self._retire([*earlier, iteration][: -self._keep])
        self._clear_drafts()

    def _retire(self, iterations: list[int]) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
        for old in iterations:
            self._path(old).rename(self.folder / f"{old}{_DRAFT}-old")

    def notes(self, iteration: int) -> dict[str, Any]:
        if _compact.holds(self._path(iteration)):
            return self._read(iteration, _compact.notes)
        return self._read(iteration, _orbax().checkpointables_metadata).custom_metadata

    def restore(self, iteration: int, part: str, like: Tree, prefix: str = "") -> Tree:
        """Reads one part into the structure, shapes, types and shardings of `like`.

        With a `prefix`, only the arrays whose names start with it are read.
        """
        targets = jax.tree.map(_stored_form, like)
        wanted = _flatten(targets)
        if compact := _compact.holds(self._path(iteration)):
            found = self._read(iteration, _compact.arrays, part)
        else:
            found = self._read(iteration, _orbax().metadata, checkpointable_name=part).metadata
        found = {name: array for name, array in found.items() if name.startswith(prefix)}
        # orbax would cast a wrong type without a word.
        for name in sorted(wanted.keys() | found.keys()):
            ours, theirs = _describe(wanted.get(name)), _describe(found.get(name))
            if ours != theirs:
                raise ValueError(
                    f"The checkpoint {self._path(iteration)} does not fit: {name} is {theirs} "
                    f"there, and {ours} here."
                )
        if compact:
            arrays = {name: _compact.place(found[name], wanted[name]) for name in wanted}
        else:
            arrays = self._read(iteration, _load_with_orbax, part, wanted, partial=bool(prefix))

        def rebuild(path: Any, old: Any) -> Any:
            if not old.size:
                return jax.numpy.zeros(old.shape, old.dtype, device=old.sharding)
            array = arrays[_name(path)]
            return jax.random.wrap_key_data(array, dtype=old.dtype) if is_key(old) else array

        return jax.tree.map_with_path(rebuild, like)

    def _path(self, iteration: int) -> Path:
        return self.folder / str(iteration)

    def _read(self, iteration: int, reader: Any, *arguments: Any, **options: Any) -> Any:
        try:
            with _name_for_orbax(self._path(iteration)) as name:
                return reader(name, *arguments, **options)
        except Exception as error:  # orbax reports damage under many types.
            message = f"The checkpoint {self._path(iteration)} is damaged: {_cause(error)}"
            raise OSError(message) from error


def _orbax() -> Any:
    """Imported on first use, so that a new run reaches its first iteration sooner."""
    from orbax.checkpoint import v1

    return v1


def _save_with_orbax(
    folder: Path, parts: Mapping[str, Mapping[str, Any]], notes: Mapping[str, Any]
) -> None:
    context = _orbax().Context()
    # Floats shrink by a tenth at most, for ten times the work and a second copy in memory.
    context.array.saving.use_compression = False
    _level_operation_ids()
    with context, _name_for_orbax(folder) as name:
        _orbax().save_checkpointables(name, parts, custom_metadata=dict(notes))


def _load_with_orbax(folder: Path, part: str, wanted: Tree, partial: bool) -> dict[str, Any]:
    context = _orbax().Context()
    context.pytree.loading.partial_load = partial
    if _processes.count() > 1:
        # Each process reads its own shards and waits for no other, so one may `load` alone.
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        return _orbax().load(folder, wanted, checkpointable_name=part)


@contextlib.contextmanager
def _name_for_orbax(path: Path) -> Iterator[Path]:
    """orbax turns "gs:/" into "gs://" anywhere in a path, so such a folder goes by a link."""
    if "gs:/" not in str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoints")
        link.symlink_to(path.parent)
        yield link / path.name


def _level_operation_ids() -> None:
    """orbax names its barriers by a count of operations, which a lone `load` puts out of step."""
    if _processes.count() > 1:
        from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator

        own = int(OperationIdGenerator.get_current_operation_id())
        for _ in range(own, max(_processes.gather(own))):
            OperationIdGenerator.next_operation_id()


def _cause(error: Exception) -> str:
    """orbax's messages can run to pages, with the system's reason deep inside."""
    reason = re.search(r"No space left on device|Disk quota exceeded|File too large", str(error))
    return reason[0] if reason else (str(error) or type(error).__name__).splitlines()[0][:200]


def _flatten(tree: Tree) -> dict[str, Any]:
    """Names each array by its path. orbax refuses empty arrays, and they hold nothing anyway."""
    return {
        _name(path): jax.random.key_data(x) if is_key(x) else x
        for path, x in jax.tree.leaves_with_path(tree)
        if x.size
    }


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").replace("/", ".")


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _stored_form(x: Any) -> jax.ShapeDtypeStruct:
    stored = jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
    sharding = x.sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)


def _describe(x: Any) -> str:
    return "absent" if x is None else f"{x.dtype}{list(x.shape)}"
