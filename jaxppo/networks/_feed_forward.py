"""The built-in MLP and CNN, as functions of a flat dict of parameters."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo._backends.activations import activate
from jaxppo._backends.convolution import convolve
from jaxppo._backends.dense import dense
from jaxppo.networks._orthogonal import Orthogonal
from jaxppo.networks._specs import CNN, MLP
from jaxppo.types import Array, Tree

_GAIN = math.sqrt(2)
_DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
DQN_SMALLEST_SIDE = 36
_LAYER_NORM_EPSILON = 1e-5


class FeedForward:
    def __init__(self, spec: MLP | CNN, example: Tree, dtype: str = "float32") -> None:
        shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(example)]
        images = [shape for shape in shapes if len(shape) == 3]
        if isinstance(spec, CNN) and not images:
            raise ValueError(
                "network is a CNN, but the observation holds no image. Use an MLP, or a Box of "
                "(height, width, channels), at least 5 by 5, with bounds from 0 to 1 or 255."
            )
        self._activation, self._dtype = spec.activation, dtype
        self._normalize = _layer_norm if spec.layer_norm else None
        self._kernels: dict[str, tuple[int, ...]] = {}
        self._strides: list[dict[str, int]] = []
        self._image_features = getattr(spec, "image_features", None)
        size = sum(shape[0] for shape in shapes if len(shape) == 1)
        size += sum(self._add_image(getattr(spec, "convolutions", None), s) for s in images)
        widths = itertools.pairwise((size, *spec.hidden))
        self._layers = {f"layers/{index}": shape for index, shape in enumerate(widths)}

    def init(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for name, shape in (self._kernels | self._layers).items():
            params[f"{name}/kernel"] = Orthogonal(shape, _GAIN)
            params[f"{name}/bias"] = jnp.zeros(shape[-1], jnp.float32)
        return params

    def apply(self, params: dict[str, Array], inputs: Tree) -> Array:
        images = itertools.count()
        parts = [
            self._apply_to_image(params, next(images), x) if x.ndim == 4 else x
            for x in jax.tree.leaves(inputs)
        ]
        x = jnp.concatenate(parts, axis=1)
        for name in self._layers:
            x = dense(x, params[f"{name}/kernel"], params[f"{name}/bias"], self._dtype)
            x = activate(x, self._activation, self._dtype, self._normalize)
        return x

    def _apply_to_image(self, params: dict[str, Array], index: int, x: Array) -> Array:
        for name, stride in self._strides[index].items():
            x = convolve(x, params[f"{name}/kernel"], stride, self._dtype)
            x = activate(x + params[f"{name}/bias"], "relu", self._dtype)
        x, name = x.reshape(x.shape[0], -1), f"images/{index}/features"
        if self._image_features:
            x = dense(x, params[f"{name}/kernel"], params[f"{name}/bias"], self._dtype)
            x = activate(x, "relu", self._dtype)
        return x

    def _add_image(self, layers: Any, shape: tuple[int, ...]) -> int:
        """Plans an image's convolutions, and returns how many features they give."""
        *sides, channels = shape
        if layers is None:
            layers = _DQN_CONVOLUTIONS if min(sides) >= DQN_SMALLEST_SIDE else ((16, 3, 1),)
        strides = {}
        for index, (width, kernel, stride) in enumerate(layers):
            if min(sides) < kernel:
                raise ValueError(f"convolutions {layers} leave nothing of an image of {shape}.")
            name = f"images/{len(self._strides)}/layers/{index}"
            self._kernels[name], strides[name] = (kernel, kernel, channels, width), stride
            sides, channels = [(side - kernel) // stride + 1 for side in sides], width
        size = math.prod(sides) * channels
        if self._image_features:
            self._kernels[f"images/{len(self._strides)}/features"] = size, self._image_features
        self._strides.append(strides)
        return self._image_features or size


def _layer_norm(x: Array) -> Array:
    """Ba et al. 2016, arXiv:1607.06450, without the learned gain and offset."""
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centred * centred, -1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + _LAYER_NORM_EPSILON)
