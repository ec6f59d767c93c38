"""The shapes of a model's parameters, and putting them on their devices."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jaxppo._devices import sharding as _sharding
from jaxppo.lm.hub import model_files
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.attention import Dense
from jaxppo.lm.models.classifier import EncoderLayer
from jaxppo.lm.models.decoder import DecoderLayer
from jaxppo.lm.models.layers import norm
from jaxppo.lm.models.weight_files import Weights, open_weights

_NEW_HEAD_STD = 0.02

Loader = Callable[[model_files.Source, Architecture], Params]


def parameter_shapes(model: Architecture, dtype: str = "float32") -> Params:
    """The tree that `load_params` returns, as `jax.ShapeDtypeStruct`s. Allocates nothing."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), _traced_shapes(model))


@functools.cache
def _traced_shapes(model: Architecture) -> Params:
    def zeros() -> Params:
        width, key = model.width, jax.random.key(0)
        x = jnp.zeros((1, 1, width))
        inputs = x, jnp.zeros((1, 1), int), Dense(jnp.ones((1, 1, 1), bool))
        if model.is_decoder:
            layer = DecoderLayer(model).init(key, *inputs, 0, slice(None))
        else:
            layer = EncoderLayer(model).init(key, *inputs, slice(None))
        params: Params = {
            "embedding": jnp.zeros((model.vocab_size, width)),
            "layers": {str(index): layer["params"] for index in range(model.layers)},
            "norm": norm(model).init(key, x)["params"],
        }
        if model.rope is None:
            params["positions"] = jnp.zeros((model.first_position + model.max_length, width))
        if model.token_types:
            params["token_types"] = jnp.zeros((model.token_types, width))
        if model.head == "language" and not model.tied_head:
            params["unembedding"] = jnp.zeros((model.vocab_size, width))
        if model.head == "score":
            params["score"] = {"kernel": jnp.zeros((len(model.labels), width))}
        if not model.is_decoder:
            params["pooler"] = {"kernel": jnp.zeros((width, width)), "bias": jnp.zeros(width)}
            params["score"]["bias"] = jnp.zeros(len(model.labels))
        return params

    return jax.eval_shape(zeros)


def load_params(
    source: model_files.Source,
    model: Architecture,
    *,
    dtype: str = "float32",
    sharding: jax.sharding.Sharding | Params | None = None,
) -> Params:
    """Reads the weights one tensor at a time, each straight onto its devices.

    Args:
        source: a hub name or a folder.
        model: from `read_architecture(source)`.
        dtype: the type to hold them in. Weights that are trained need float32.
        sharding: one for all, or a tree like `parameter_shapes(model)`; None is the default device.
    """
    shapes = flatten_dict(parameter_shapes(model, dtype))
    shardings = (
        flatten_dict(sharding) if isinstance(sharding, dict) else dict.fromkeys(shapes, sharding)
    )
    params = {}
    with contextlib.ExitStack() as open_files:
        weights = open_weights(model_files.snapshot(source), model, open_files)
        if model.tied_head:
            _check_tied(source, model, weights)
        for path, shape in shapes.items():
            array = np.ascontiguousarray(_read(weights, model, path, shape.shape), shape.dtype)
            if (target := shardings[path]) is None:
                placed = jax.device_put(array, may_alias=False)
            else:
                placed = jax.make_array_from_callback(array.shape, target, array.__getitem__)
            # Waiting keeps host copies from piling up behind the transfers.
            params[path] = placed.block_until_ready()
    return unflatten_dict(params)


def load_sharded(
    source: model_files.Source, model: Architecture, mesh: Mesh, dtype: str = "float32"
) -> Params:
    sharding = _sharding.by_parameter(parameter_shapes(model, dtype), mesh)
    return load_params(source, model, dtype=dtype, sharding=sharding)


def narrowed(params: Params) -> Params:
    """With its matrices in bfloat16, if that changes no number, as for files of that type."""
    matrices = [x for x in jax.tree.leaves(params) if x.ndim == 2]
    if not all(map(_is_bfloat16, matrices)):
        return params
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim == 2 else x, params)


@jax.jit
def _is_bfloat16(x: jax.Array) -> jax.Array:
    # XLA may leave out a cast there and back.
    return ~(jax.lax.bitcast_convert_type(x, jnp.uint32) & 0xFFFF).any()


def blank_params(source: model_files.Source, model: Architecture) -> Params:
    """Stands in for a loader under `jax.eval_shape`."""
    return jax.tree.map(jnp.zeros_like, parameter_shapes(model))


def _read(
    weights: Weights, model: Architecture, path: tuple[str, ...], shape: tuple[int, ...]
) -> np.ndarray:
    """A new head is drawn as in transformers, but always alike. From 0 it would learn slowly."""
    if model.new_head and path[0] == "score":
        return np.random.RandomState(0).normal(0, _NEW_HEAD_STD * (path[1] == "kernel"), shape)
    if model.new_head and path[0] == "pooler" and not weights.has(path):
        return np.eye(*shape, dtype=np.float32) if len(shape) == 2 else np.zeros(shape, np.float32)
    return weights.read(path, shape)


def _check_tied(source: model_files.Source, model: Architecture, weights: Weights) -> None:
    shape, head = (model.vocab_size, model.width), ("unembedding",)
    if weights.has(head) and not np.array_equal(
        weights.read(head, shape), weights.read(("embedding",), shape)
    ):
        raise ValueError(
            f"The model '{source}' has tie_word_embeddings=True but stores an lm_head "
            "that differs from its embedding. Set it to false in config.json."
        )
