"""One compiled program that advances many runs: `vmap` on each device, `shard_map` over them."""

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
from jaxppo._store.checkpoint import is_key
from jaxppo._tools.sweeps.grid import MAX_MEMBERS
from jaxppo.run import compilation
from jaxppo.task import ResetPoolSize, Task, TrainState
from jaxppo.types import Array, Metrics, Tree

# A core gains no speed from more, and smaller chunks give finished members sooner.
_MAX_PER_CORE = 4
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
    ) -> None:
        self._task, self._pool = task, task.hooks.compilation.reset_pool
        # Traced once, for its size and for the program.
        one = jax.jit(functools.partial(advance_member, task, self._pool))
        most = min(chunk_size or MAX_MEMBERS, _open_file_limit() // _FILES_PER_MEMBER)
        self.devices = min(devices, members, most)
        # XLA cannot spread such small operations over a CPU's cores, but threads can each run the
        # program on a share of the chunk.
        on_one_cpu = self.devices == 1 and backend.on_cpu()
        self._lanes = min(worker_count.cores(), members, most) if on_one_cpu else 1
        if chunk_size is None:
            unplaced = _with_keys(_to_host(example), example)
            # A bound: the true figure is known only after compiling, which needs the chunk's size.
            each = program_bytes.program_bytes(
                one.trace(unplaced, np.int32(0)).jaxpr.jaxpr, frees=False
            )
            fitting = _fitting(each, self.devices * self._lanes)
            self._lanes, most = min(self._lanes, fitting), min(most, max(fitting, self.devices))
        # Equal chunks, so that the last is not mostly padding.
        places = self.devices * self._lanes
        chunks = math.ceil(members / (most // places * places))
        self.width = math.ceil(members / (chunks * places)) * places

        self._mesh = mesh = sharding.make_mesh(self.devices)
        self._placement = sharding.by_row(mesh) if self.devices > 1 else mesh.devices.item()
        self.load([example])
        self._options = dict(
            task.hooks.compilation.options(task, example.state.params, self.width // places)
        )
        self._compiled = self._compile(one)

    def _compile(self, one: Callable[..., Any]) -> jax.stages.Compiled:
        counts = np.zeros(self.width // self._lanes, np.int32)
        return for_all(one, self._mesh).lower(self._inputs[0], counts).compile(self._options)

    def load(self, members: Sequence[Inputs]) -> None:
        """Puts a chunk on the devices, padded with copies whose results are never read."""
        padded = _to_host(list(members))
        padded += padded[:1] * (self.width - len(members))
        lanes = [_stack(padded[lane :: self._lanes]) for lane in range(self._lanes)]
        self._inputs = jax.device_put([_with_keys(x, members[0]) for x in lanes], self._placement)

    def advance(self, counts: Sequence[int]) -> list[tuple[TrainState, list[Metrics]]]:
        """Runs each member for its own number of iterations, and returns its state and metrics.

        The state is on the host, with its keys as bits, which is how a checkpoint holds them.
        """
        padded = np.pad(np.array(counts, np.int32), (0, self.width - len(counts)))

        def run(lane: int) -> tuple[Inputs, Tree]:
            inputs = self._inputs[lane]
            states, tables = compilation.queue(
                lambda state, left: self._compiled(inputs._replace(state=state), left),
                inputs.state,
                padded[lane :: self._lanes],
            )
            return inputs._replace(state=states), _to_host((states, tables))

        with ThreadPoolExecutor(self._lanes) as threads:
            inputs, lanes = zip(*threads.map(run, range(self._lanes)), strict=True)
        results = []
        for index, count in enumerate(counts):
            state, table = _take(lanes[index % self._lanes], index // self._lanes)
            results.append((state, table.rows(count)))
        metrics = [row for _, rows in results for row in rows]
        pool = compilation.sufficient_pool(self._pool, metrics, self.width // self.devices)
        if pool is not self._pool:
            self._pool = pool
            self._compiled = self._compile(functools.partial(advance_member, self._task, pool))
            return self.advance(counts)
        self._inputs = list(inputs)
        return results


def for_all(one: Callable[..., Any], mesh: Mesh) -> Any:
    """Returns `advance_member`, for a chunk of members, under `jit`."""
    many, split = jax.vmap(one), PartitionSpec(sharding.ROWS)
    if mesh.size == 1:
        return jax.jit(many)
    many = jax.shard_map(many, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    # Unless told, XLA returns an empty array, as MJX's states have, as a copy on each device.
    return jax.jit(many, out_shardings=sharding.by_row(mesh))


def advance_member(
    task: Task, pool: ResetPoolSize | None, inputs: Inputs, count: Array
) -> tuple[Tree, compilation.Table]:
    iterate = functools.partial(compilation.iterate, task, pool)
    state, table = compilation.repeat(iterate, inputs.state, inputs.frozen, count)
    if backend.branches_on_host():
        # The program is then one iteration, which a member with none left must not keep.
        state = control_flow.select(count > 0, state, inputs.state)
    return state, table


def _to_host(tree: Tree) -> Tree:
    """Keys become their bits. As keys, each member's would cost a call to the device."""
    return jax.device_get(jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree))


def _with_keys(tree: Tree, like: Tree) -> Tree:
    def wrap(x: Any, old: Any) -> Any:
        return jax.random.wrap_key_data(x, dtype=old.dtype) if is_key(old) else x

    return jax.tree.map(wrap, tree, like)


def _stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def _take(tree: Tree, index: int) -> Tree:
    return jax.tree.map(lambda x: x[index, ...], tree)


def _fitting(bytes_each: int, places: int) -> int:
    """How many members to hold at once on some accelerators, or on some cores of the CPU."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return max(1, min(_CPU_BYTES // bytes_each, _MAX_PER_CORE * places))
    memory = (device.memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    return max(1, memory // bytes_each) * places


def _open_file_limit() -> int:
    return os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
