"""Keeps observations on the accelerator that acts on them, so that each crosses to it once."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._devices import programs, sharding
from jaxppo.types import Array, Tree


class Frames(NamedTuple):
    observations: Tree
    """Of one group of envs, `[rows, time, ...]`, in the types that they were sent in."""
    filled: Array
    """The number of steps so far."""


class Successor(NamedTuple):
    """A next observation that the following step does not show."""

    row: int
    time: int
    observation: Tree


def appended(frames: Frames, observation: Tree) -> Frames:
    def write(kept: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(kept, new, frames.filled, 1)

    return Frames(jax.tree.map(write, frames.observations, observation), frames.filled + 1)


class FrameStore:
    """Makes the groups' `Frames`, and joins them. `order` puts their rows in the batch's order."""

    def __init__(self, mesh: Mesh, time: int, order: np.ndarray) -> None:
        self._rows = len(order)
        here = sharding.replicated(sharding.local_mesh(mesh))
        jit = functools.partial(programs.Shared, out_shardings=here)
        self._blank = jit(functools.partial(_blank, time))
        self._join = jit(functools.partial(_join, order))
        self._shift, self._patch = jit(_shift), jit(_patch, donate_argnums=0)

    def blank(self, observation: Tree) -> Frames:
        """For a group that shows such batches. Only their shapes are read."""
        return self._blank(observation)

    def observations(self, groups: list[Frames], ends: Sequence[Successor]) -> tuple[Tree, Tree]:
        """Returns the observations and the next ones. It empties `groups`, to free their memory."""
        observations = self._join([x.observations for x in groups])
        groups.clear()
        following = self._shift(observations)
        size = self._rows
        for first in range(0, len(ends), size):
            # The last is repeated, so that one program serves any number.
            chunk = [ends[min(index, len(ends) - 1)] for index in range(first, first + size)]
            following = self._patch(following, jax.tree.map(lambda *xs: np.stack(xs), *chunk))
        return observations, following


def _blank(time: int, observation: Tree) -> Frames:
    zeros = jax.tree.map(lambda x: jnp.zeros((len(x), time, *x.shape[1:]), x.dtype), observation)
    return Frames(zeros, jnp.zeros((), jnp.int32))


def _join(order: np.ndarray, groups: list[Tree]) -> Tree:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs)[order], *groups)


def _shift(observations: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.roll(x, -1, axis=1), observations)


def _patch(following: Tree, ends: Successor) -> Tree:
    return jax.tree.map(lambda x, y: x.at[ends.row, ends.time].set(y), following, ends.observation)
