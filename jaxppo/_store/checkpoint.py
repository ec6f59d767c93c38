"""One checkpoint: named arrays and notes, in either of two formats."""

import collections
import contextlib
import functools
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxppo._devices import sharding as _sharding
from jaxppo._store import checksums, compact_format, orbax_format
from jaxppo._store.stack import Stack, is_stack, stand_in, unstacked
from jaxppo._utils import files
from jaxppo.types import Tree

_MAX_BYTES_TO_COPY = 64 << 20
_BYTES_PER_TRIAL = 256 << 20


class Checkpoint:
    def __init__(self, path: Path, copy_of: Path | None = None) -> None:
        self.path, self._shown = path, copy_of or path

    def write(self, parts: Mapping[str, Tree], notes: Mapping[str, Any], compact: bool) -> None:
        arrays = {name: flatten(unstacked(tree, _on_host)) for name, tree in parts.items()}
        (compact_format.save if compact else orbax_format.save)(self.path, arrays, notes)

    def seal(self, parts: Mapping[str, Tree]) -> None:
        """Makes sure that a reader finds every array, adds the checksums, and syncs it all."""
        for part, tree in parts.items():
            self._check_fit(self._found(part), flatten(unstacked(tree, stand_in)))
        checksums.write(self.path)
        files.sync_tree(self.path)

    def has_checksums(self) -> bool:
        return bool(checksums.listed(self.path))

    def damage(self, unneeded: tuple[str, ...] = ()) -> str | None:
        """Says what is wrong, outside the parts that are `unneeded`.

        One that has lost its checksums counts as whole if its notes and arrays can be read.
        """
        if sums := checksums.listed(self.path, unneeded):
            problem = checksums.mismatch(self.path, sums)
            return problem and f"The checkpoint {self._shown} is damaged: {problem}"
        try:
            for part in (x for x in ("weights", "training") if x not in unneeded):
                self._try_reading(part)
            if not self.notes() and "training" not in unneeded:  # orbax gives none, and no error.
                return f"The checkpoint {self._shown} is damaged: its notes are missing"
        except OSError as error:
            return str(error)
        return None

    def _try_reading(self, part: str) -> None:
        """Reads a part's arrays onto the host, a few at a time."""
        found = self._found(part)
        if not compact_format.holds(self.path):
            batches, size = collections.defaultdict[int, dict[str, Any]](dict), 0
            for name, x in found.items():
                size += math.prod(x.shape) * x.dtype.itemsize
                like = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_host())
                batches[size // _BYTES_PER_TRIAL][name] = _stored_form(like)
            for wanted in batches.values():
                self._read(orbax_format.load, part, wanted, True)

    @contextlib.contextmanager
    def private_copy(self) -> Iterator["Checkpoint | None"]:
        """Copies small weights, which a run may replace more quickly than orbax reads them.

        It gives None if they are large or not listed, or there is no place for a copy.
        """
        with contextlib.ExitStack() as stack:
            copy = None
            with contextlib.suppress(OSError):
                names = checksums.listed(self.path, unneeded=("training",))
                size = sum((self.path / name).stat().st_size for name in names)
                if names and size <= _MAX_BYTES_TO_COPY:
                    scratch = stack.enter_context(files.plain_scratch())
                    for name in names:
                        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(self.path / name, scratch / name)
                    copy = Checkpoint(scratch, copy_of=self.path)
            yield copy

    def link_weights(self, target: Path) -> None:
        """Makes a checkpoint of the weights alone, which shares its files where it can."""

        def link(source: str, copy: str) -> None:
            try:
                os.link(source, copy)
            except OSError:
                shutil.copyfile(source, copy)

        unneeded = shutil.ignore_patterns("training", "training.*")
        with files.scratch_in(target.parent) as scratch:
            shutil.copytree(self.path, scratch / "draft", ignore=unneeded, copy_function=link)
            files.sync_tree(scratch / "draft")
            files.move_into_place(scratch / "draft", target)

    def weight_checksums(self) -> dict[str, int]:
        sums = checksums.listed(self.path) or checksums.computed(self.path)
        return {name: x for name, x in sums.items() if name.startswith("weights")}

    def weights_under(self, prefix: str) -> dict[str, np.ndarray]:
        """Reads the weights under a prefix onto the host, by the rest of their dotted names."""
        found, host = self._found("weights"), _host()
        like = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=host)
            for name, x in found.items()
            if name.startswith(prefix)
        }
        arrays = self.restore("weights", like, tuple(found.keys() - like.keys()))
        return {name.removeprefix(prefix): np.asarray(x) for name, x in arrays.items()}

    def notes(self) -> dict[str, Any]:
        return self._read(
            compact_format.notes if compact_format.holds(self.path) else orbax_format.notes
        )

    def restore(self, part: str, like: Tree, without: tuple[str, ...] = ()) -> Tree:
        """Reads one part into the structure, shapes, types and shardings of `like`.

        The arrays at or under the dotted names in `without` are not read.
        """
        wanted = flatten(jax.tree.map(_stored_form, like, is_leaf=is_stack))
        compact, found = compact_format.holds(self.path), _without(self._found(part), without)
        self._check_fit(found, wanted)
        if compact:
            arrays = {name: compact_format.place(found[name], wanted[name]) for name in wanted}
        else:
            arrays = self._read(orbax_format.load, part, wanted, bool(without))

        def stacked(prefix: str, stack: Stack, path: tuple[str, ...], old: Any) -> jax.Array:
            pieces = (arrays.pop(".".join((prefix, *x))) for x, _ in stack.pieces(path))
            whole = np.concatenate(list(pieces)).reshape(old.shape)
            return compact_format.place(whole, _stored_form(old)).block_until_ready()

        def rebuild(path: Any, old: Any) -> Any:
            if is_stack(old):
                return old.like(functools.partial(stacked, name_of(path), old))
            if not old.size:
                return jax.numpy.zeros(old.shape, old.dtype, device=old.sharding)
            array = arrays[name_of(path)]
            return jax.random.wrap_key_data(array, dtype=old.dtype) if is_key(old) else array

        return jax.tree.map_with_path(rebuild, like, is_leaf=is_stack)

    def _found(self, part: str) -> Mapping[str, Any]:
        return self._read(
            compact_format.arrays if compact_format.holds(self.path) else orbax_format.shapes, part
        )

    def _check_fit(self, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        _check_fit(f"The checkpoint {self._shown}", found, wanted)

    def _read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return reader(self.path, *arguments)
        except Exception as error:  # orbax reports damage under many types.
            raise OSError(f"The checkpoint {self._shown} is damaged: {cause(error)}") from error


def copied_into(tree: Tree, shown: str, like: Tree, without: tuple[str, ...] = ()) -> Tree:
    """Does what `Checkpoint.restore` does, for plain arrays that are in memory."""
    found = _without(flatten(jax.device_get(tree)), without)
    _check_fit(shown, found, flatten(like))

    def place(path: Any, old: Any) -> jax.Array:
        array = found[name_of(path)] if old.size else np.zeros(old.shape, old.dtype)
        return compact_format.place(array, _stored_form(old))

    return jax.tree.map_with_path(place, like)


def _without(arrays: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    left_out = tuple(f"{name}." for name in names)
    return {name: x for name, x in arrays.items() if not f"{name}.".startswith(left_out)}


def _check_fit(shown: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses any other name, shape or type. orbax would cast a wrong type silently."""
    for name in sorted(wanted.keys() | found.keys()):
        ours, theirs = _layout(wanted.get(name)), _layout(found.get(name))
        if ours != theirs:
            raise ValueError(
                f"{shown} does not fit: {name} is {_describe(theirs)} there, and "
                f"{_describe(ours)} here."
            )


def cause(error: Exception) -> str:
    """Shortens an error to one line, for a message. Nothing is decided by it.

    orbax's errors can run to pages, and tensorstore gives a full disk no errno, only a phrase.
    """
    reason = re.search(r"No space left on device|Disk quota exceeded|File too large", str(error))
    return reason[0] if reason else (str(error) or type(error).__name__).splitlines()[0][:200]


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def keys_as_bits(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def flatten(tree: Tree) -> dict[str, Any]:
    """Names each array by its path. orbax refuses empty arrays, and they hold nothing anyway."""
    return {
        name_of(path): jax.random.key_data(x) if is_key(x) else x
        for path, x in jax.tree.leaves_with_path(tree)
        if x.size
    }


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").replace("/", ".")


def _on_host(stacked: Any) -> np.ndarray:
    """Moves stacked layers to the host, where each is a view and not a second copy."""
    if getattr(stacked, "is_fully_addressable", True) or stacked.is_fully_replicated:
        return np.asarray(stacked)
    return np.stack([_sharding.to_host(stacked[layer]) for layer in range(len(stacked))])


def _host() -> Any:
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        return jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    return None


def _stored_form(x: Any) -> Any:
    if is_stack(x):
        on_host = functools.partial(jax.ShapeDtypeStruct, sharding=_host())
        tensors = unstacked(x, stand_in)
        return jax.tree.map(lambda each: _stored_form(on_host(each.shape, each.dtype)), tensors)
    stored = jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
    # A sweep holds its members' arrays on the host.
    sharding = getattr(x, "sharding", None) or jax.sharding.make_single_device_sharding(
        jax.local_devices()[0]
    )
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)


def _layout(x: Any) -> tuple[Any, list[int]] | None:
    return None if x is None else (x.dtype, list(x.shape))


def _describe(layout: tuple[Any, list[int]] | None) -> str:
    return "absent" if layout is None else f"{layout[0]}{layout[1]}"
