"""A policy's memory as one float32 array, in which zeros start an episode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.networks import used_inputs
from jaxppo.types import Array, Tree

_HALF = 1 << 16  # A float32 cannot hold all of a 32-bit integer, so each half gets a column.


class FlatMemory:
    """Packs and unpacks those arrays of a recurrent state that can reach an action."""

    def __init__(
        self,
        blank: Callable[[Any], Tree],
        act: Callable[..., tuple[Tree, Tree]],
        inputs: Sequence[jax.ShapeDtypeStruct],
    ) -> None:
        """`act` takes a memory and arrays like `inputs`, and returns an action and a memory."""
        self._blank, rows = blank, inputs[0].shape[0]
        like = jax.eval_shape(lambda x: blank(x.shape[0]), inputs[0])
        self._like = jax.tree.leaves(like)
        self._structure: Any = jax.tree.structure(like)
        self._kept = np.flatnonzero(jax.tree.leaves(used_inputs(act, like, *inputs)[0])).tolist()
        if any(self._like[i].shape[:1] != (rows,) for i in self._kept):
            raise ValueError("Each array of the memory must have the batch as its first axis.")
        first = jax.tree.leaves(blank(1))
        # A last column then tells a memory that has begun from the zeros that stand for a blank.
        self._has_started_flag = any(np.any(first[i]) for i in self._kept)
        self._widths = [
            math.prod(self._like[i].shape[1:]) * (1 + _is_split(self._like[i])) for i in self._kept
        ]
        self.size = sum(self._widths) + self._has_started_flag

    def pack(self, memory: Tree) -> Array:
        leaves, columns = jax.tree.leaves(memory), list[Array]()
        for x in (leaves[i].reshape(leaves[i].shape[0], -1) for i in self._kept):
            columns += jnp.divmod(x, _HALF) if _is_split(x) else [x]
        columns += [jnp.ones((columns[0].shape[0], 1))] * self._has_started_flag
        return jnp.concatenate([x.astype("f4") for x in columns], axis=1)

    def unpack(self, flat: Array) -> Tree:
        leaves = jax.tree.leaves(self._blank(flat.shape[0]))
        *parts, begun = jnp.split(flat, np.cumsum(self._widths), axis=1)
        for i, part in zip(self._kept, parts, strict=True):
            blank = leaves[i]
            x = part.astype(blank.dtype)
            if _is_split(x):
                high, low = jnp.split(x, 2, axis=1)
                x = high * _HALF + low
            if self._has_started_flag:
                x = jnp.where(begun > 0, x, blank.reshape(x.shape))
            leaves[i] = x.reshape(blank.shape)
        return self._structure.unflatten(leaves)


def _is_split(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize > 2
