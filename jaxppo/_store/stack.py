"""Layers that a program holds stacked, and a checkpoint one by one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxppo.types import Tree, pytree

Path = tuple[str, ...]
Members = tuple[tuple[str, int], ...]
"""The modules that are joined into one, in order, each with its number of outputs."""


@pytree
class Stack:
    arrays: dict[str, Any]
    """One layer's nested dict, in which each array is `[layers, outputs, ...]`."""
    joined: tuple[tuple[str, Members], ...] = dataclasses.field(metadata={"static": True})
    """The modules that stand for several, by name."""

    @property
    def depth(self) -> int:
        return jax.tree.leaves(self.arrays)[0].shape[0]

    def pieces(self, path: Path) -> Iterator[tuple[Path, tuple[int, slice]]]:
        """Yields each tensor in the array at `path`: its path, from its layer on, and its index."""
        *outer, module, kind = path
        outputs = flatten_dict(self.arrays)[path].shape[1]
        for layer in range(self.depth):
            end = 0
            for name, size in dict(self.joined).get(module, [(module, outputs)]):
                start, end = end, end + size
                yield (str(layer), *outer, name, kind), (layer, slice(start, end))

    def apart(self) -> dict[str, Any]:
        """Returns a dict of layers, by their numbers, with a tensor for each module."""
        arrays = flatten_dict(self.arrays)
        return unflatten_dict({x: arrays[p][at] for p in arrays for x, at in self.pieces(p)})

    def like(self, make: Callable[[Path, Any], Any]) -> "Stack":
        """Returns a stack with `make(path, array)` in place of each array."""
        arrays = {path: make(path, x) for path, x in flatten_dict(self.arrays).items()}
        return Stack(unflatten_dict(arrays), self.joined)


def is_stack(node: Any) -> bool:
    """Returns whether it is a stack of weights, and not of other leaves, such as their norms."""
    if not isinstance(node, Stack):
        return False
    outputs = {name: sum(size for _, size in members) for name, members in node.joined}
    return all(
        len(shape := np.shape(x)) > 1 and shape[1] == outputs.get(path[-2], shape[1])
        for path, x in flatten_dict(node.arrays).items()
    )


def unstacked(tree: Tree, convert: Callable[[Any], Any] = lambda x: x) -> Tree:
    """Takes each stack apart, after `convert` has been applied to its arrays."""
    return jax.tree.map(
        lambda x: jax.tree.map(convert, x).apart() if is_stack(x) else x, tree, is_leaf=is_stack
    )


def restacked(like: Tree, tree: Tree) -> Tree:
    """Undoes `unstacked`."""

    def of_stack(stack: Stack, layers: Tree) -> Stack:
        tensors = flatten_dict(layers)

        def joined(path: Path, old: Any) -> Any:
            pieces = [tensors[x] for x, _ in stack.pieces(path)]
            return pieces[0].__array_namespace__().concat(pieces).reshape(old.shape)

        return stack.like(joined)

    return jax.tree.map(
        lambda old, new: of_stack(old, new) if is_stack(old) else new, like, tree, is_leaf=is_stack
    )


def stand_in(x: Any) -> np.ndarray:
    """Returns an array of this shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)
