"""The Flax layers that decoders and encoders share."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxppo._devices import backend
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture
from jaxppo.lm.models.attention import View
from jaxppo.lm.models.rope import rotate
from jaxppo.types import Tree

_FEW_ROWS = 128
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def project(x: jax.Array, matrix: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., inputs] times the transpose of matrix [outputs, inputs], computed in x's type."""
    flat, matrix = x.reshape(-1, x.shape[-1]), matrix.astype(x.dtype)
    if parallel.are_split(matrix):
        y = parallel.product_in_place(flat, matrix, dtype or x.dtype)
    elif len(flat) <= _FEW_ROWS and backend.on_cpu():
        # The CPU's kernels repack their right operand at every call, which for a decoding step
        # costs as much as the product. The barrier stops XLA from swapping the operands back.
        y = jnp.einsum("oi,ni->on", matrix, flat, preferred_element_type=dtype)
        y = jax.lax.optimization_barrier(y).T
    else:
        y = jnp.einsum("ni,oi->no", flat, matrix, preferred_element_type=dtype)
    return y.reshape(*x.shape[:-1], len(matrix))


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows of `table` [entries, width] for `ids` [rows, time]."""
    if parallel.are_split(table):
        return parallel.on_own_rows(parallel.look_up_in_place(table, ids), table)
    return jnp.asarray(table)[ids]


class Linear(nn.Module):
    """(kernel + lora_up lora_down) x + bias, with kernel [outputs, inputs] and LoRA optional."""

    features: int
    use_bias: bool
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype)
        y = project(x, self.param("kernel", nn.initializers.zeros, (self.features, x.shape[-1])))
        if self.has_variable("params", "lora_down"):
            adapter = self.variables["params"]
            y += project(project(x, adapter["lora_down"]), adapter["lora_up"])
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        return checkpoint_name(y, self.name)


class _OffsetRMSNorm(nn.Module):
    epsilon: float
    offset: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:]).astype(jnp.float32)
        plain = nn.RMSNorm(self.epsilon, dtype=jnp.float32, use_scale=False)
        return plain(x) * (self.offset + scale)


def norm(model: Architecture, name: str | None = None) -> nn.Module:
    if model.norm_offset:
        return _OffsetRMSNorm(model.norm_epsilon, model.norm_offset, name=name)
    if model.rms_norm:
        return nn.RMSNorm(model.norm_epsilon, dtype=jnp.float32, name=name)
    # The one-pass variance loses digits on GPT-2's few very large features.
    return nn.LayerNorm(model.norm_epsilon, dtype=jnp.float32, use_fast_variance=False, name=name)


class FeedForward(nn.Module):
    model: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        model = self.model
        linear = functools.partial(Linear, use_bias=model.mlp_bias, dtype=model.compute_dtype)
        activation = _ACTIVATIONS[model.activation]
        inner = linear(model.mlp_width, name="up")(x)
        if model.gated_mlp:
            inner *= activation(linear(model.mlp_width, name="gate")(x))
        else:
            inner = activation(inner)
        return linear(model.width, name="down")(inner)


class SelfAttention(nn.Module):
    """Attention from the slots `wanted` to those that the view shows them."""

    model: Architecture

    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, view: View, wanted: slice, layer: Any = 0
    ) -> tuple[jax.Array, Tree]:
        """`layer` may be traced, so that layers of different reach share one program."""
        model, dtype = self.model, self.model.compute_dtype

        def heads_of(name: str, inputs: jax.Array, heads: int) -> jax.Array:
            y = Linear(heads * model.head_size, model.qkv_bias, dtype, name=name)(inputs)
            y = parallel.on_own_rows(y.reshape(*y.shape[:2], heads, -1), self.variables)
            if name == "value" or not model.query_key_norm:
                return y
            normed = jax.lax.collapse(y, 2) if model.query_key_norm == "whole" else y
            return norm(model, f"{name}_norm")(normed).reshape(y.shape).astype(dtype)

        def own(each: list[Any]) -> Any:
            return jnp.asarray(each)[layer] if len(set(each)) > 1 else jnp.asarray(each[0])

        query = heads_of("query", x[:, wanted], model.heads)
        key, value = heads_of("key", x, model.kv_heads), heads_of("value", x, model.kv_heads)
        if model.query_scale != 1:
            query *= model.query_scale
        if ropes := [reach.rope for reach in model.reaches if reach.rope]:
            turn = own([x.frequencies for x in ropes]), own([x.amplitude for x in ropes])
            query, key = rotate(query, positions[:, wanted], *turn), rotate(key, positions, *turn)
        if any(reach.window for reach in model.reaches):
            window = own([reach.window or model.max_length for reach in model.reaches])
            view = view.within(window, positions)
        mixed, kept = view(query, key, value)
        output = Linear(model.width, model.attention_output_bias, dtype, name="output")
        return output(mixed.reshape(*mixed.shape[:2], -1)), kept
