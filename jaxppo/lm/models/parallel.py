"""How a model runs on several devices, and when its weights are gathered.

Left to itself, the compiler splits activations as the weights are split, which cuDNN's attention
refuses, and gathers inside loops. So a pass over many tokens brings the weights to the rows, a
layer at a time, and a pass over few brings the rows to the weights.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxppo._devices import sharding
from jaxppo.types import Tree


def mesh_of(*trees: Tree) -> AbstractMesh | None:
    """Returns the mesh that any of the trees lies on, even as tracers; None on a single device."""
    meshes = (jax.typeof(x).sharding.mesh for tree in trees for x in jax.tree.leaves(tree)[:1])
    return next((x for x in meshes if x.auto_axes == sharding.ROWS and x.size > 1), None)


def are_split(weights: Tree) -> bool:
    mesh = mesh_of(weights)
    return mesh is not None and mesh.shape[sharding.MODEL] > 1


def device_count(mesh: AbstractMesh | None) -> int:
    return mesh.size if mesh else 1


def with_equal_shares(rows: Tree, mesh: AbstractMesh | None) -> Tree:
    """Adds rows of zeros until each device has as many."""

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -len(x) % device_count(mesh)), *[(0, 0)] * (x.ndim - 1)])

    return jax.tree.map(padded, rows)


def on_each_device(function: Callable[..., Tree], mesh: AbstractMesh | None) -> Callable[..., Tree]:
    """Makes each device call `function` on its share of every array's first axis."""
    if mesh is None:
        return function
    by_row = PartitionSpec(sharding.ROWS)

    def spread(*rows: Tree) -> Tree:
        places = jax.tree.map(lambda x: by_row if x.ndim else PartitionSpec(), rows)
        return _on_each(function, mesh, places, by_row)(*rows)

    return spread


def cast_matrices(weights: Tree, dtype: str) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, weights)


def in_place(weights: Tree) -> Tree:
    """Splits computed weights as stored ones are, so that no loop has to move them."""
    if not are_split(weights):
        return weights
    mesh: Any = mesh_of(weights)
    return jax.lax.with_sharding_constraint(weights, sharding.by_parameter(weights, mesh))


def with_whole_weights(function: Callable[..., Tree], dtype: str) -> Callable[..., Tree]:
    """Makes each device call `function(weights, *rows)` on its own rows, after one gather.

    Matrices travel as `dtype`. Rows lie along the first axis of all other arrays but scalars.
    """

    def spread(weights: Tree, *rows: Tree) -> Tree:
        mesh: Any = mesh_of(weights, *rows)  # Rows that were packed for devices need them.
        if mesh is None:
            return function(weights, *rows)
        splits = jax.tree.map(lambda x: x.spec, sharding.by_parameter(weights, mesh))
        by_row = _row_spec(len(jax.tree.leaves(rows)[0]), mesh)
        places = jax.tree.map(lambda x: by_row if x.ndim else PartitionSpec(), rows)

        def on_device(shards: Tree, *rows: Tree) -> Tree:
            return function(jax.tree.map(_gather, cast_matrices(shards, dtype), splits), *rows)

        return _on_each(on_device, mesh, (splits, *places), by_row)(weights, *rows)

    return spread


def product_in_place(x: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Multiplies x [rows, inputs] by the transpose of a split matrix, which stays put."""
    mesh: Any = mesh_of(matrix)
    rows, split = _group_axis(len(x), mesh), sharding.by_parameter(matrix, mesh).spec
    outputs, inputs = (*split, None, None)[:2]

    def on_device(x: jax.Array, shard: jax.Array) -> jax.Array:
        y = jnp.einsum("ni,oi->no", x, shard, preferred_element_type=jnp.float32)
        return (_add_up(y, rows) if inputs else y).astype(dtype)

    result = _row_spec(len(x), mesh) if inputs else PartitionSpec(rows, outputs)
    return _on_each(on_device, mesh, (PartitionSpec(rows, inputs), split), result)(x, matrix)


def look_up_in_place(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Looks `ids` [rows, time] up in a split table [entries, width], which stays put."""
    mesh: Any = mesh_of(table)
    rows, split = _group_axis(len(ids), mesh), sharding.by_parameter(table, mesh).spec
    entries, width = (*split, None, None)[:2]

    def on_device(shard: jax.Array, ids: jax.Array) -> jax.Array:
        if not entries:
            return shard[ids]
        ids -= jax.lax.axis_index(entries) * len(shard)
        found = shard.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return _add_up(found, rows)

    result = _row_spec(len(ids), mesh) if entries else PartitionSpec(rows, None, width)
    return _on_each(on_device, mesh, (split, PartitionSpec(rows)), result)(table, ids)


def on_own_rows(tree: Tree, weights: Tree) -> Tree:
    """Puts the rows back on their own devices, after work on weights that stayed put."""
    if not are_split(weights):
        return tree
    mesh: Any = mesh_of(weights)
    spec = _row_spec(len(jax.tree.leaves(tree)[0]), mesh)
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


def _on_each(function: Callable, mesh: AbstractMesh, inputs: Tree, outputs: Tree) -> Callable:
    # cuDNN's primitives do not say along which axes their results vary.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _row_spec(rows: int, mesh: AbstractMesh) -> PartitionSpec:
    """Splits the rows among the devices, or replicates them if they do not divide equally."""
    return PartitionSpec() if rows % mesh.size else PartitionSpec(sharding.ROWS)


def _group_axis(rows: int, mesh: AbstractMesh) -> str | None:
    """Shares the rows among the groups of devices that each hold one copy of the weights."""
    return None if rows % mesh.size else sharding.ROWS[0]


def _add_up(partial: jax.Array, group_axis: str | None) -> jax.Array:
    """Sums the shards' partial results, and leaves each device the rows of `_row_spec`."""
    if group_axis is None:
        return jax.lax.psum(partial, sharding.MODEL)
    return jax.lax.psum_scatter(partial, sharding.MODEL, tiled=True)


def _gather(shard: jax.Array, split: PartitionSpec) -> jax.Array:
    if sharding.MODEL not in split:
        return shard
    axis = tuple(split).index(sharding.MODEL)
    return jax.lax.all_gather(shard, sharding.MODEL, axis=axis, tiled=True)
