"""The device mesh, and where arrays live on it.

Rows are spread over both axes, so every device works on rows of its own. Parameters are split over
`model` and copied over `data`, and the compiler gathers each where it is used.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

MODEL = "model"
ROWS = ("data", MODEL)


def make_mesh(devices: int | None, model_shards: int = 1) -> Mesh:
    """Returns a `(data, model)` mesh over the first `devices` devices, or over all of them."""
    visible = jax.devices()
    if devices is not None and devices > len(visible):
        raise ValueError(f"devices is {devices}, but JAX sees {len(visible)}: {visible}.")
    check_equal_processes(visible)
    chosen = visible[:devices]
    if len(chosen) < len(visible) and jax.process_count() > 1:
        raise ValueError(
            f"devices is {devices}, but a run in several processes uses all {len(visible)}. "
            "Leave devices unset, and hide the others, as CUDA_VISIBLE_DEVICES does."
        )
    if len(chosen) % model_shards:
        raise ValueError(
            f"model_shards is {model_shards}, but must divide the number of devices, {len(chosen)}."
        )
    ordered = [device for group in _slices(chosen) for device in _in_order(group, model_shards)]
    return Mesh(np.array(ordered).reshape(-1, model_shards), ROWS, (AxisType.Auto,) * 2)


def check_equal_processes(devices: Sequence[Any]) -> None:
    """Each process makes an equal share of the rows, and JAX's own gathers assume the same."""
    counts = collections.Counter(device.process_index for device in devices)
    fewest, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[fewest] != counts[most]:
        raise ValueError(
            f"Process {most} has {counts[most]} devices and process {fewest} has {counts[fewest]}, "
            "but all need the same number. Start one process for each device, or show each "
            f"process {counts[fewest]}, as CUDA_VISIBLE_DEVICES does."
        )


def _slices(devices: Sequence[Any]) -> list[list[Any]]:
    """Groups the devices that fast links join: a host's GPUs, or a slice of TPUs."""
    groups = collections.defaultdict(list)
    for device in sorted(devices, key=lambda device: (device.process_index, device.id)):
        groups[getattr(device, "slice_index", None)].append(device)
    return list(groups.values())


def _in_order(group: list[Any], model_shards: int) -> list[Any]:
    """A TPU's links join only its neighbours. Other devices stay in their processes' order."""
    if group[0].platform != "tpu":
        return group
    shards = math.gcd(len(group), model_shards)
    # It knows each TPU's topology, but refuses devices of more than one slice.
    mesh = jax.make_mesh((len(group) // shards, shards), ROWS, (AxisType.Auto,) * 2, devices=group)
    return list(mesh.devices.flat)


def local_mesh(mesh: Mesh) -> Mesh:
    """This process's devices, as many as parameters are split over, for work that it does alone."""
    return Mesh(np.array([mesh.local_devices[: mesh.shape[MODEL]]]), ROWS)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def by_parameter(tree: Any, mesh: Mesh) -> Any:
    """Returns a sharding for each array, along its longest axis that the shards divide."""
    shards = mesh.shape[MODEL]

    def sharding(x: Any) -> NamedSharding:
        sizes = [size if size % shards == 0 else 0 for size in x.shape]
        if shards == 1 or not any(sizes):
            return replicated(mesh)
        return NamedSharding(mesh, PartitionSpec(*[None] * sizes.index(max(sizes)), MODEL))

    return jax.tree.map(sharding, tree)


def bytes_per_device(tree: Any, mesh: Mesh) -> int:
    """Of parameters, or their shapes, when placed `by_parameter`."""
    return sum(
        math.prod(by_parameter(x, mesh).shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )


def check_rows(field: str, rows: int, mesh: Mesh) -> None:
    if rows % mesh.size:
        raise ValueError(
            f"{field} is {rows}, which cannot be shared equally among {mesh.size} devices. "
            f"Use a multiple of {mesh.size}, or set devices to a divisor of {rows}."
        )


def split_rows(tree: Any, mesh: Mesh) -> Any:
    """Spreads the first axis of each array over the devices, inside `jit` or outside."""
    return tree if mesh.size == 1 else jax.lax.with_sharding_constraint(tree, by_row(mesh))


def split_parameters(tree: Any, mesh: Mesh) -> Any:
    """Like `split_rows`, for `by_parameter`."""
    if mesh.size == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, by_parameter(tree, mesh))


def join_rows(tree: Any, mesh: Mesh) -> Any:
    """Makes whole arrays of the rows that each process holds, which stay on its own devices."""
    if jax.process_count() == 1:
        return jax.device_put(tree, by_row(mesh))
    return jax.make_array_from_process_local_data(by_row(mesh), tree)


def local_copy(tree: Any) -> Any:
    """Returns whole arrays on one device of this process. All processes must call it together."""

    def whole(x: jax.Array) -> jax.Array:
        if not x.is_fully_replicated:
            assert isinstance(x.sharding, NamedSharding)
            x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))
        return x.addressable_data(0)

    return jax.tree.map(whole, tree)


def to_host(tree: Any) -> Any:
    """Like `local_copy`, to NumPy and an array at a time, so that no device holds them all."""
    return jax.tree.map(
        lambda x: np.array(x if getattr(x, "is_fully_addressable", True) else local_copy(x)), tree
    )


def from_all_devices(rows: Any, axis_name: str | None) -> Any:
    """Under `pmap`, joins every device's rows."""
    return rows if axis_name is None else jax.lax.all_gather(rows, axis_name, tiled=True)


def of_this_device(rows: jax.Array, axis_name: str | None) -> jax.Array:
    """Undoes `from_all_devices`."""
    if axis_name is None:
        return rows
    shares = rows.reshape(jax.lax.axis_size(axis_name), -1, *rows.shape[1:])
    return shares[jax.lax.axis_index(axis_name)]
