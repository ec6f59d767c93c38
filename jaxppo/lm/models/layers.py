"""The one transformer layer, of decoders and encoders, as pure functions of its weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxppo._backends import transformer_tuning
from jaxppo._backends.attention import View
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.rope import rotate
from jaxppo.types import Array, Tree

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


CAST = "cast"
"""Among a model's parameters, holds such copies of `layers` and of the `head`'s matrix."""


@jax.custom_jvp
def read_as(copy: Array, master: Array) -> Array:
    """Returns the copy, but sends its gradient to the master, where it adds up in float32."""
    return copy


read_as.defjvp(lambda values, tangents: (values[0], tangents[1].astype(values[0].dtype)))


def layer(
    model: Architecture, weights: Params, x: Array, positions: Array, view: View, kind: Any
) -> tuple[Array, Tree]:
    """Returns the residual stream after a layer, float32 [rows, time, width], and its cache.

    `kind` is the layer's place in `model.kinds`. It may be traced, so that all share one program.
    """

    def normed(name: str, x: Array) -> Array:
        return norm(model, weights[name], x) if name in weights else x

    if not model.is_decoder:
        attended, kept = _attention(model, weights["attention"], x, positions, view, kind)
        x = normed("attention_norm", x + attended)
        return normed("mlp_norm", x + _mlp(model, weights["mlp"], x)), kept
    inputs = normed("attention_norm", x)
    attended, kept = _attention(model, weights["attention"], inputs, positions, view, kind)
    halfway = x + normed("attention_output_norm", attended)
    inputs = normed("mlp_norm", x if model.parallel_blocks else halfway)
    return halfway + normed("mlp_output_norm", _mlp(model, weights["mlp"], inputs)), kept


def norm(model: Architecture, weights: Params, x: Array) -> Array:
    """Applies RMSNorm or LayerNorm over the last axis, in float32."""
    x = x.astype(jnp.float32)
    if not model.rms_norm:
        # The one-pass variance loses digits on GPT-2's few very large features.
        x -= x.mean(axis=-1, keepdims=True)
    x *= jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + model.norm_epsilon)
    x *= weights["scale"] + model.norm_offset if model.norm_offset else weights["scale"]
    return x + weights["bias"] if "bias" in weights else x


def linear(weights: Params, x: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns (kernel + lora_up lora_down) x + bias, in x's type. Only `kernel` is required."""
    y = project(x, weights["kernel"], dtype)
    if "lora_down" in weights:
        y += project(checkpoint_name(project(x, weights["lora_down"]), "lora"), weights["lora_up"])
    return y + weights["bias"].astype(y.dtype) if "bias" in weights else y


def project(x: Array, matrix: Array, dtype: DTypeLike | None = None) -> Array:
    """Multiplies x [..., inputs] by the transpose of matrix [outputs, inputs], in x's type."""
    flat, matrix = x.reshape(-1, x.shape[-1]), matrix.astype(x.dtype)
    if parallel.are_split(matrix):
        y = parallel.product_in_place(flat, matrix, dtype or x.dtype)
    else:
        y = transformer_tuning.times_transpose(flat, matrix, dtype)
    return y.reshape(*x.shape[:-1], len(matrix))


def look_up(table: Array, ids: Array) -> Array:
    """Returns the rows of `table` [entries, width] for `ids` [rows, time]."""
    if parallel.are_split(table):
        return parallel.on_own_rows(parallel.look_up_in_place(table, ids), table)
    return jnp.asarray(table)[ids]


def _to_stream(weights: Params, x: Array) -> Array:
    """Projects to the residual stream. In decoding that is float32, so the add is fused."""
    return linear(weights, x, jnp.float32 if x.shape[1] == 1 else None)


def _mlp(model: Architecture, weights: Params, x: Array) -> Array:
    inner = checkpoint_name(linear(weights["gate_up"], x.astype(model.compute_dtype)), "gate_up")
    activation = _ACTIVATIONS[model.activation]
    if model.gated_mlp:
        gate, up = jnp.split(inner, 2, axis=-1)
        return _to_stream(weights["down"], activation(gate) * up)
    return _to_stream(weights["down"], activation(inner))


def _attention(
    model: Architecture, weights: Params, x: Array, positions: Array, view: View, kind: Any
) -> tuple[Array, Tree]:
    dtype, kinds = model.compute_dtype, model.kinds
    heads = checkpoint_name(linear(weights["qkv"], x.astype(dtype)), "qkv")
    heads = parallel.on_own_rows(heads.reshape(*x.shape[:2], -1, model.head_size), weights)
    query, key, value = jnp.split(heads, [model.heads, model.heads + model.kv_heads], axis=2)

    def normed(name: str, y: Array) -> Array:
        whole = jax.lax.collapse(y, 2) if model.query_key_norm == "whole" else y
        return norm(model, weights[name], whole).reshape(y.shape).astype(dtype)

    def own(each: list[Any]) -> Array:
        return jnp.asarray(each)[kind] if len(set(each)) > 1 else jnp.asarray(each[0])

    def attend(window: int | None, *heads: Array) -> tuple[Array, Tree]:
        return (view.within(window, positions) if window else view)(*heads)

    if model.query_key_norm:
        query, key = normed("query_norm", query), normed("key_norm", key)
    if model.query_scale != 1:
        query *= model.query_scale
    if ropes := [spec.rope for spec in kinds if spec.rope]:
        turn = own([x.frequencies for x in ropes]), own([x.amplitude for x in ropes])
        query, key = rotate(query, positions, *turn), rotate(key, positions, *turn)
    # A kernel is built for its window, so each has a branch.
    windows = [spec.window for spec in kinds]
    if isinstance(kind, int) or len(set(windows)) == 1:
        mixed, kept = attend(windows[kind if isinstance(kind, int) else 0], query, key, value)
    else:
        branches = [functools.partial(attend, window) for window in windows]
        mixed, kept = jax.lax.switch(kind, branches, query, key, value)
    output = _to_stream(weights["output"], jax.lax.collapse(mixed, 2))
    return checkpoint_name(output, "output"), kept
