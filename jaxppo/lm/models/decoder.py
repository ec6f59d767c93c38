"""GPT-2 and the Llama family as pure functions: one forward pass for scoring and decoding."""

import functools
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxppo._devices import backend
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.layers import (
    PROJECTION,
    FeedForward,
    LayerCache,
    SelfAttention,
    look_up,
    norm,
)

Cache = list[LayerCache | None]

_KEEP_PROJECTIONS = jax.checkpoint_policies.save_only_these_names(PROJECTION)


class DecoderLayer(nn.Module):
    model: Architecture

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        visible: jax.Array,
        wanted: slice,
        cache: LayerCache | None = None,
        slot: jax.Array | int = 0,
    ) -> tuple[jax.Array, LayerCache | None]:
        attended, cache = SelfAttention(self.model, name="attention")(
            norm(self.model, "attention_norm")(x), positions, visible, wanted, cache, slot
        )
        x = x[:, wanted] + attended
        return x + FeedForward(self.model, name="mlp")(norm(self.model, "mlp_norm")(x)), cache


def hidden_states(
    model: Architecture,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    *,
    last: int | None = None,
) -> jax.Array:
    """The final, normalised hidden states: float32 [rows, time, width].

    Args:
        tokens: [rows, time].
        mask: [rows, time], false on padding, on either side. Padding takes up no position and
            nothing attends to it; its own hidden states are finite and meaningless.
        last: return only this many final positions, which spares the last layer the others.
    """
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, mask])
    return extend(model, params, tokens, mask, [None] * model.layers, 0, last=last)[0]


def completion_hidden_states(
    model: Architecture,
    params: Params,
    prompt_tokens: jax.Array,
    prompt_mask: jax.Array,
    tokens: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """The hidden state from which each completion token was chosen: [rows, new tokens, width].

    Prompts are padded on the left and completions on the right, as `generate` has them.
    """
    return hidden_states(
        model,
        params,
        jnp.concatenate([prompt_tokens, tokens[:, :-1]], axis=1),
        jnp.concatenate([prompt_mask, mask[:, :-1]], axis=1),
        last=tokens.shape[1],
    )


def empty_cache(model: Architecture, rows: int, slots: int) -> Cache:
    zeros = jnp.zeros((rows, model.kv_heads, slots, model.head_size), model.compute_dtype)
    return [LayerCache(zeros, zeros)] * model.layers


def extend(
    model: Architecture,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    cache: Cache,
    slot: jax.Array | int,
    *,
    last: int | None = None,
) -> tuple[jax.Array, Cache]:
    """Feeds `tokens` [rows, time] into the slots from `slot` on; `mask` covers all slots."""
    time, slots = tokens.shape[1], mask.shape[1]
    if slots > model.max_length:
        raise ValueError(
            f"Prompt and completion take {slots} positions, but the model has {model.max_length}. "
            "Use shorter prompts or fewer new tokens."
        )
    mask = mask.astype(bool)
    positions = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    positions = jax.lax.dynamic_slice_in_dim(positions, slot, time, axis=1)
    query_slot, key_slot = slot + jnp.arange(time)[:, None], jnp.arange(slots)
    # Padding sees itself, because a softmax over nothing is NaN.
    visible = (mask[:, None] & (key_slot < query_slot)) | (key_slot == query_slot)

    x = look_up(params["embedding"], tokens).astype(jnp.float32)
    if model.rope is None:
        x += look_up(params["positions"], positions)
    new_cache = []
    for index, layer_cache in enumerate(cache):
        skip = time - last if last and index == model.layers - 1 else 0
        weights = params["layers"][str(index)]
        x, layer_cache = _layer(model, skip, weights, x, positions, visible, layer_cache, slot)
        new_cache.append(layer_cache)
    return jnp.asarray(norm(model).apply({"params": params["norm"]}, x)), new_cache


# Layers are unrolled because a scan copies each layer's weights out of the stack at every decoding
# step. The inner jit lets them share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(
    model: Architecture,
    skip: int,
    weights: Params,
    x: jax.Array,
    positions: jax.Array,
    visible: jax.Array,
    cache: LayerCache | None,
    slot: jax.Array | int,
) -> tuple[jax.Array, LayerCache | None]:
    def apply(weights: Params, *rows: Any) -> Any:
        x, positions, visible, cache, slot = rows
        wanted = slice(skip, None)
        return DecoderLayer(model).apply(
            {"params": weights}, x, positions, visible, wanted, cache, slot
        )

    rest = positions, visible, cache, slot
    if cache is not None and x.shape[1] == 1:
        # A decoding step has far fewer numbers than the weights, so those stay where they are.
        return parallel.on_own_rows(apply(weights, x, *rest), weights)
    weights, x = parallel.just_in_time(weights, x)
    layer = parallel.with_whole_weights(apply, model.compute_dtype)
    if model.remat:
        layer = jax.checkpoint(layer)
    elif parallel.are_split(weights) or not backend.on_cpu():
        # Cast or gathered weights, if kept for the backward pass, would add up to the whole model.
        layer = jax.checkpoint(layer, policy=_KEEP_PROJECTIONS)
    return layer(weights, x, *rest)
