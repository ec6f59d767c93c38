"""A model's parameters: their shapes, their layers' own tensors, and loading them."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from jaxppo._devices import sharding as _sharding
from jaxppo._store.stack import Stack, restacked, stand_in, unstacked
from jaxppo.lm.hub import model_files
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.weight_files import Key, Weights, open_weights
from jaxppo.types import Tree

_NEW_HEAD_STD = 0.02
_TABLES = ("embedding", "unembedding")

Loader = Callable[..., Params]
"""Takes a source and an architecture, and `dtype` as `load_params` does."""


def parameter_shapes(model: Architecture, dtype: str = "float32") -> Params:
    """Returns the tree that `load_params` does, as `jax.ShapeDtypeStruct`s."""
    width = model.width
    shapes: Params = {
        "embedding": _shape(model.vocab_size, width),
        "layers": _layer_shapes(model),
        "norm": _norm(model, width),
    }
    if model.rope is None:
        shapes["positions"] = _shape(model.first_position + model.max_length, width)
    if model.token_types:
        shapes["token_types"] = _shape(model.token_types, width)
    if model.head == "language" and not model.tied_head:
        shapes["unembedding"] = _shape(model.vocab_size, width)
    if model.head == "score":
        shapes["score"] = _linear(len(model.labels), width, not model.is_decoder)
    if not model.is_decoder:
        shapes["pooler"] = _linear(width, width, True)
    return map_matrices(lambda x: x.update(dtype=jnp.dtype(dtype)), shapes)


def map_matrices(change: Callable[[Any], Any], params: Params) -> Params:
    """Changes the layers' matrices and the tokens' tables, which are nearly all of a model."""
    layers = jax.tree.map(lambda x: change(x) if x.ndim == 3 else x, params["layers"])
    return params | {"layers": layers} | {x: change(params[x]) for x in _TABLES if x in params}


def tensors(params: Params) -> dict[Key, np.ndarray]:
    """Returns a host array for each layer and module, by the paths under which runs store them."""
    return flatten_dict(jax.tree.map(np.asarray, unstacked(params, np.asarray)))


def tensor_shapes(model: Architecture) -> dict[Key, np.ndarray]:
    """Returns stand-ins for `tensors`."""
    return tensors(jax.tree.map(stand_in, parameter_shapes(model)))


def by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows an optimiser each layer's own matrices, and not the stacks that hold them.

    Muon, Adafactor, LAMB and masks for weight decay all depend on what a tensor is.
    """
    inner = optax.with_extra_args_support(optimizer)

    def update(gradient: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        if value_at := extra.get("value_fn"):
            extra["value_fn"] = lambda apart: value_at(restacked(gradient, apart))
        steps, state = inner.update(
            unstacked(gradient), state, unstacked(params), **unstacked(extra)
        )
        return restacked(gradient, steps), state

    return optax.GradientTransformationExtraArgs(lambda x: inner.init(unstacked(x)), update)


def read_params(
    source: model_files.Source,
    model: Architecture,
    dtype: str | None = "float32",
    place: Callable[[np.ndarray], Any] = lambda array: array,
) -> Params:
    """Reads the weights one array at a time, and hands each to `place`.

    Args:
        source: a hub name or a folder.
        model: from `read_architecture(source)`.
        dtype: of the matrices; the rest is float32. None: bfloat16 if the files have that.
    """
    with contextlib.ExitStack() as open_files:
        weights = open_weights(model_files.snapshot(source), model, open_files)

        def joined(like: Any, pieces: list[tuple[Key, Any]]) -> Any:
            whole, index = None, stand_in(like)
            for path, at in pieces:
                piece = _read(weights, model, path, index[at].shape)
                exact = dtype or piece.dtype == like.dtype
                wanted = like.dtype if exact else np.dtype(np.float32)
                if whole is None:
                    whole = np.empty(like.shape, wanted)
                elif wanted.itemsize > whole.itemsize:  # An adapter changes only some pieces.
                    whole = whole.astype(wanted)
                whole[at] = piece
            return place(whole)  # type: ignore[arg-type]

        def of_layers(path: Key, like: Any) -> Any:
            return joined(like, [(("layers", *x), at) for x, at in layers.pieces(path)])

        def of_other(path: Any, like: Any) -> Any:
            return joined(like, [(tuple(x.key for x in path), ...)])

        shapes = parameter_shapes(model, dtype or "bfloat16")
        layers = shapes.pop("layers")
        return jax.tree.map_with_path(of_other, shapes) | {"layers": layers.like(of_layers)}


def load_params(
    source: model_files.Source,
    model: Architecture,
    *,
    dtype: str | None = "float32",
    mesh: Mesh | None = None,
) -> Params:
    """Reads each array straight onto the default device, or splits it over a mesh."""

    def place(array: np.ndarray) -> jax.Array:
        if mesh is None:
            placed = jax.device_put(array, may_alias=False)
        else:
            target = _sharding.by_parameter(array, mesh)
            placed = jax.make_array_from_callback(array.shape, target, array.__getitem__)
        # Waiting keeps host copies from piling up behind the transfers.
        return placed.block_until_ready()

    return read_params(source, model, dtype, place)


def blank_params(
    source: model_files.Source, model: Architecture, dtype: str | None = "float32"
) -> Params:
    """Stands in for a loader under `jax.eval_shape`."""
    return jax.tree.map(jnp.zeros_like, parameter_shapes(model, dtype or "float32"))


def _layer_shapes(model: Architecture) -> Stack:
    width, inner = model.width, model.mlp_width
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    attention = {
        "qkv": _linear(queries + 2 * keys, width, model.qkv_bias),
        "output": _linear(width, queries, model.attention_output_bias),
    }
    if model.query_key_norm:
        sizes = (queries, keys) if model.query_key_norm == "whole" else (model.head_size,) * 2
        attention |= {"query_norm": _norm(model, sizes[0]), "key_norm": _norm(model, sizes[1])}
    inward = (("gate", inner),) * model.gated_mlp + (("up", inner),)
    mlp = {
        "gate_up": _linear(len(inward) * inner, width, model.mlp_bias),
        "down": _linear(width, inner, model.mlp_bias),
    }
    norms = ["norm"] * model.input_norms + ["output_norm"] * model.output_norms
    layer = {"attention": attention, "mlp": mlp}
    layer |= {f"{block}_{name}": _norm(model, width) for block in layer for name in norms}
    return Stack(
        jax.tree.map(lambda x: _shape(model.layers, *x.shape), layer),
        (("qkv", (("query", queries), ("key", keys), ("value", keys))), ("gate_up", inward)),
    )


def _shape(*sizes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def _linear(outputs: int, inputs: int, bias: bool) -> Params:
    return {"kernel": _shape(outputs, inputs)} | ({"bias": _shape(outputs)} if bias else {})


def _norm(model: Architecture, size: int) -> Params:
    return {"scale": _shape(size)} | ({} if model.rms_norm else {"bias": _shape(size)})


def _read(
    weights: Weights, model: Architecture, path: tuple[str, ...], shape: tuple[int, ...]
) -> np.ndarray:
    """Reads a tensor, or draws a new head as transformers does: from 0 it would learn slowly."""
    if model.new_head and path[0] == "score":
        return np.random.RandomState(0).normal(0, _NEW_HEAD_STD * (path[1] == "kernel"), shape)
    if model.new_head and path[0] == "pooler" and not weights.has(path):
        return np.eye(*shape, dtype=np.float32) if len(shape) == 2 else np.zeros(shape, np.float32)
    return weights.read(path, shape)
