"""One compiled program that advances many runs: `vmap` on each device, `shard_map` over them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxppo._backends import backend, control_flow
from jaxppo._devices import program_bytes, sharding
from jaxppo._python_envs import worker_count
from jaxppo._store.checkpoint import is_key, keys_as_bits
from jaxppo._tools.sweeps.grid import MAX_MEMBERS
from jaxppo.run import compilation
from jaxppo.task import ResetPoolSize, Task, TrainState
from jaxppo.types import Array, Metrics, Tree

# A core gains no speed from more, and smaller chunks give finished members sooner.
_MAX_PER_CORE = 4
# Small packed members fill this much, so that they share each operation and each save.
_BYTES_PER_CORE = 128 << 20
_CPU_BYTES = 2 << 30
_FILES_PER_MEMBER = 4  # It holds three open, and the rest of the process needs some.


class Inputs(NamedTuple):
    """All that differs between two members. Their coefficients are in the state."""

    state: TrainState
    frozen: Tree


class Stack:
    """Holds a chunk of `width` members on the devices. Every chunk uses the same program."""

    def __init__(
        self,
        task: Task,
        example: Inputs,
        members: int,
        devices: int,
        chunk_size: int | None,
        packed: bool,
    ) -> None:
        """`example` is one member's, as arrays or shapes. `packed` members hold no files open."""
        self._like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)
        self._task, self._pool = task, task.hooks.compilation.reset_pool
        # Traced once, for its size and for the program.
        self._one = jax.jit(functools.partial(advance_member, task, self._pool))
        most = min(chunk_size or MAX_MEMBERS, MAX_MEMBERS if packed else most_with_folders())
        self.devices = min(devices, members, most)
        # XLA cannot spread such small operations over a CPU's cores, but threads can each run the
        # program on a share of the chunk.
        on_one_cpu = self.devices == 1 and backend.on_cpu()
        self._lanes = min(worker_count.cores(), members, most) if on_one_cpu else 1
        if chunk_size is None:
            # A bound: the true figure is known only after compiling, which needs the chunk's size.
            each = program_bytes.program_bytes(
                self._one.trace(self._like, np.int32(0), np.int32(0)).jaxpr.jaxpr, frees=False
            )
            fitting = _fitting(each, self.devices * self._lanes, packed)
            self._lanes, most = min(self._lanes, fitting), min(most, max(fitting, self.devices))
        # Equal chunks, so that the last is not mostly padding.
        places = self.devices * self._lanes
        chunks = math.ceil(members / (most // places * places))
        self.width = math.ceil(members / (chunks * places)) * places

        self.share = self.width // places
        """How many members each device, or each core, has."""

        self._mesh = mesh = sharding.make_mesh(self.devices)
        self._placement = sharding.by_row(mesh) if self.devices > 1 else mesh.devices.item()
        self._options = dict(task.hooks.compilation.options(task, example.state.params, self.share))
        self._compiled: Any = None

    def _compile(self, one: Callable[..., Any]) -> jax.stages.Compiled:
        counts = np.zeros(self.width // self._lanes, np.int32)
        return for_all(one, self._mesh).lower(self._inputs[0], counts).compile(self._options)

    def load(self, blocks: Sequence[Inputs]) -> None:
        """Puts a chunk on the devices, padded with copies whose results are never read.

        Each block has a member axis, and is on the host with its keys as bits.
        """

        def padded(*arrays: np.ndarray) -> np.ndarray:
            missing = self.width - sum(map(len, arrays))
            padding = [np.repeat(arrays[0][:1], missing, axis=0)] * bool(missing)
            return _joined(*arrays, *padding)

        chunk, size = jax.tree.map(padded, *blocks), self.width // self._lanes
        lanes = [take(chunk, slice(first, first + size)) for first in range(0, self.width, size)]
        self._inputs = jax.device_put([_with_keys(x, self._like) for x in lanes], self._placement)
        self._compiled = self._compiled or self._compile(self._one)

    def advance(self, counts: Sequence[int]) -> tuple[Callable[[], TrainState], compilation.Table]:
        """Runs each member for its own number of iterations, and returns their states and metrics.

        The states come to the host only if they are asked for. Their keys are then bits, which is
        how a checkpoint holds them.
        """
        padded = np.pad(np.array(counts, np.int32), (0, self.width - len(counts)))
        most = max(counts)

        def run(inputs: Inputs, own: np.ndarray) -> tuple[Inputs, compilation.Table]:
            states, table = compilation.queue(
                lambda state, left: self._compiled(inputs._replace(state=state), left),
                inputs.state,
                own,
            )
            values = np.asarray(table.values[:, :most])  # A lane may have had fewer to run.
            values = np.pad(values, ((0, 0), (0, most - values.shape[1]), (0, 0)))
            return inputs._replace(state=states), dataclasses.replace(table, values=values)

        with ThreadPoolExecutor(self._lanes) as threads:
            lanes = threads.map(run, self._inputs, np.split(padded, self._lanes))
            inputs, tables = zip(*lanes, strict=True)
        names, values = tables[0].names, _joined(*(table.values for table in tables))
        if self._pool and self._pool.metric in names:
            place = names.index(self._pool.metric)
            needed = values[..., place][np.arange(most) < padded[:, None]].max()
            names, values = names[:place] + names[place + 1 :], np.delete(values, place, axis=-1)
            need, runs = {self._pool.metric: needed}, self.width // self.devices
            if (pool := compilation.sufficient_pool(self._pool, [need], runs)) is not self._pool:
                self._pool = pool
                self._compiled = self._compile(functools.partial(advance_member, self._task, pool))
                return self.advance(counts)
        self._inputs = list(inputs)

        @functools.cache
        def states() -> TrainState:
            return jax.tree.map(_joined, *to_host([lane.state for lane in inputs]))

        return states, compilation.Table(names, values)


def for_all(one: Callable[..., Any], mesh: Mesh) -> Any:
    """Returns `advance_member`, for a chunk of members, under `jit`."""

    def advance_members(inputs: Inputs, counts: Array) -> tuple[Tree, compilation.Table]:
        return jax.vmap(one, (0, 0, None))(inputs, counts, counts.max())

    if mesh.size == 1:
        return jax.jit(advance_members)
    split = PartitionSpec(sharding.ROWS)
    many = jax.shard_map(
        advance_members, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )
    # Unless told, XLA returns an empty array, as MJX's states have, as a copy on each device.
    return jax.jit(many, out_shardings=sharding.by_row(mesh))


def advance_member(
    task: Task, pool: ResetPoolSize | None, inputs: Inputs, count: Array, most: Array
) -> tuple[Tree, compilation.Table]:
    """Keeps `count` of `most` iterations. A loop of its own length would copy its whole table."""

    def iterate(carry: tuple[TrainState, Array], frozen: Tree) -> tuple[Tree, Metrics]:
        state, left = carry
        after, metrics = compilation.iterate(task, pool, state, frozen)
        return (control_flow.select(left > 0, after, state), left - 1), metrics

    (state, _), table = compilation.repeat(iterate, (inputs.state, count), inputs.frozen, most)
    return state, table


def to_host(tree: Tree) -> Tree:
    """Keys become their bits. As keys, each member's would cost a call to the device."""
    return jax.device_get(keys_as_bits(tree))


def take(tree: Tree, members: int | slice) -> Tree:
    return jax.tree.map(lambda x: x[members, ...], tree)


def most_with_folders() -> int:
    """How many members may have their logs open at once."""
    return _open_file_limit() // _FILES_PER_MEMBER


def _joined(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _with_keys(tree: Tree, like: Tree) -> Tree:
    def wrap(x: Any, old: Any) -> Any:
        return jax.random.wrap_key_data(x, dtype=old.dtype) if is_key(old) else x

    return jax.tree.map(wrap, tree, like)


def _fitting(bytes_each: int, places: int, packed: bool) -> int:
    """How many members to hold at once on some accelerators, or on some cores of the CPU."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        per_core = max(_MAX_PER_CORE, packed * _BYTES_PER_CORE // bytes_each)
        return max(1, min(_CPU_BYTES // bytes_each, per_core * places))
    memory = (device.memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    return max(1, memory // bytes_each) * places


def _open_file_limit() -> int:
    return os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
