"""Holds each group of a small network's parameters as one vector while it descends.

A small network's gradient step is mostly the overhead of its many tiny operations, and so is its
compile time. The result is the same for any optimiser that treats each number on its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from jax.flatten_util import ravel_pytree

from jaxppo._backends import backend
from jaxppo.types import Tree

# Past this, copying the parameters costs more than the operations saved.
_MAX_PACKED = 300_000
# With so many multiplications in a forward pass, a GPU's passes over memory outweigh its launches.
_BOUND_BY_MEMORY = 500_000_000


class Elementwise(optax.GradientTransformation):
    """Marks an optimiser that ignores shapes, and whose state's dicts are all like the params."""


class Packing(NamedTuple):
    """Each takes any tree, and converts the dicts in it, which are parameters or their moments.

    What is already in that form stays as it is.
    """

    pack: Callable[[Tree], Tree]
    unpack: Callable[[Tree], Tree]


def packing_for(optimizer: optax.GradientTransformation, params: Tree) -> Packing:
    size = sum(x.size for x in jax.tree.leaves(params))
    if not isinstance(optimizer, Elementwise) or size > _MAX_PACKED:
        return Packing(lambda tree: tree, lambda tree: tree)
    unravel = {name: ravel_pytree(group)[1] for name, group in params.items()}
    return Packing(
        _for_each_group(lambda _, group: ravel_pytree(group)[0]),
        _for_each_group(lambda name, x: unravel[name](x) if getattr(x, "ndim", 0) == 1 else x),
    )


def stays_packed(params: Tree, batch: int) -> bool:
    """Whether the weights are better kept as vectors between gradient steps on `batch` rows.

    XLA fuses a bias into a GPU's product only if the loop carries it as an array of its own. That
    spares a pass over each layer's outputs, and costs a kernel for each array.
    """
    size = sum(x.size for x in jax.tree.leaves(params))
    return backend.on_cpu() or batch * size < _BOUND_BY_MEMORY


def _for_each_group(convert: Callable[[str, Tree], Tree]) -> Callable[[Tree], Tree]:
    def of_node(node: Tree) -> Tree:
        if not isinstance(node, dict):
            return node
        return {name: convert(name, group) for name, group in node.items()}

    return lambda tree: jax.tree.map(of_node, tree, is_leaf=lambda node: isinstance(node, dict))
