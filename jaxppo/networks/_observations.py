"""Turns raw observations into a network's inputs: normalised, one-hot, or scaled images."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._python_envs import map_leaves, storage_dtype
from jaxppo.masked import Moments
from jaxppo.networks import normalizer
from jaxppo.types import Array, Tree

_SMALLEST_IMAGE_SIDE = 5
# Without channels, or without the bounds of pixels, a small grid is more often a table.
_SMALLEST_PLAIN_IMAGE_SIDE = 16
_MAX_PIXEL = 255


def is_normalizable(leaf: spaces.Space) -> bool:
    return isinstance(leaf, spaces.Box) and not (image_axes(leaf) and _pixel_scale(leaf))


def blank(space: spaces.Space, *batch: int) -> Tree:
    """Returns a batch of all-zero observations."""
    return map_leaves(lambda leaf: np.zeros(batch + leaf.shape, storage_dtype(leaf)), space)


def init_stats(space: spaces.Space, normalize: bool, except_keys: Sequence[str] = ()) -> Tree:
    """Returns the space's structure, with `Moments` for each part that is normalised."""
    if isinstance(space, spaces.Dict):
        return {
            key: init_stats(x, normalize and key not in except_keys) for key, x in space.items()
        }
    return map_leaves(
        lambda leaf: Moments.empty(leaf.shape) if normalize and is_normalizable(leaf) else None,
        space,
    )


def update_stats(space: spaces.Space, stats: Tree, observation: Tree, mask: Array) -> Tree:
    return map_leaves(
        lambda _, old, x: old and normalizer.update(old, x, mask), space, stats, observation
    )


def encode(
    space: spaces.Space,
    stats: Tree,
    observation: Tree,
    clip: float = normalizer.MAX_STANDARD_DEVIATIONS,
) -> Tree:
    """Makes each part float32: `[batch, n]`, or `[batch, height, width, channels]` for an image."""
    return map_leaves(functools.partial(_encode_leaf, clip), space, stats, observation)


def _encode_leaf(clip: float, leaf: Any, moments: Moments | None, x: Array) -> Array:
    x = jnp.asarray(x)
    if x.shape[1:] != leaf.shape:
        raise ValueError(f"An observation has the shape {x.shape[1:]}, but its space is {leaf}.")
    rows = x.shape[0]
    if isinstance(leaf, spaces.Discrete):
        return jax.nn.one_hot(x - int(leaf.start), int(leaf.n), dtype=jnp.float32)
    if isinstance(leaf, spaces.MultiDiscrete):
        sizes = leaf.nvec.ravel()
        values = np.concatenate([np.arange(n) for n in sizes]) + leaf.start.ravel().repeat(sizes)
        owners = np.arange(len(sizes)).repeat(sizes)
        return (x.reshape(rows, -1)[:, owners] == values).astype(jnp.float32)
    x = x.astype(jnp.float32)
    if moments is not None:
        x = normalizer.normalize(moments, x, clip)
    if isinstance(leaf, spaces.Box) and (axes := image_axes(leaf)):
        x = jnp.moveaxis(x, (axes[0] + 1, axes[1] + 1), (1, 2))
        return x.reshape(*x.shape[:3], -1) / (_pixel_scale(leaf) or 1.0)
    return x.reshape(rows, -1)


def image_axes(box: spaces.Box) -> tuple[int, int] | None:
    """Returns the axes of height and width if the box is an image, or a stack of frames."""
    shape = box.shape
    if len(shape) == 2:
        is_picture = box.dtype == np.uint8 and min(shape) >= _SMALLEST_PLAIN_IMAGE_SIDE
        return (0, 1) if is_picture else None
    if len(shape) not in (3, 4):
        return None
    first, middle, last = shape[-3:]
    # Two equal sides are the height and width, as on a board with more planes than rows.
    channels_first = first != middle and (middle == last or first < last)
    height = len(shape) - (2 if channels_first else 3)
    smallest = _SMALLEST_IMAGE_SIDE if _pixel_scale(box) else _SMALLEST_PLAIN_IMAGE_SIDE
    return (height, height + 1) if min(shape[height : height + 2]) >= smallest else None


def _pixel_scale(box: spaces.Box) -> float | None:
    """Returns what scales pixels to at most 1, or None if the bounds are too wide to tell."""
    largest = max(-float(box.low.min()), float(box.high.max()), 1.0)
    return largest if largest <= _MAX_PIXEL else None
