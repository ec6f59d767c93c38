"""Every decoder family as pure functions: one layer for scoring and for decoding."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxppo._devices import backend
from jaxppo.lm.models import block_attention, layer_loop, parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.attention import View
from jaxppo.lm.models.layers import FeedForward, SelfAttention, look_up, norm
from jaxppo.lm.models.packing import Part
from jaxppo.types import Array, Tree

# The projections that the backward pass is given. A CPU computes the small ones again.
_KEPT_ON_CPU = ("output", "up", "gate", block_attention.KEPT)
_KEPT = ("query", "key", "value", *_KEPT_ON_CPU)


class DecoderLayer(nn.Module):
    model: Architecture

    @nn.compact
    def __call__(
        self, x: Array, positions: Array, view: View, layer: Array, wanted: slice
    ) -> tuple[Array, Tree]:
        model = self.model

        def before(block: str, x: Array) -> Array:
            return norm(model, f"{block}_norm")(x) if model.input_norms else x

        def after(block: str, y: Array) -> Array:
            return norm(model, f"{block}_output_norm")(y) if model.output_norms else y

        attention, mlp = SelfAttention(model, name="attention"), FeedForward(model, name="mlp")
        attended, kept = attention(before("attention", x), positions, view, wanted, layer)
        halfway = x[:, wanted] + after("attention", attended)
        inputs = x[:, wanted] if model.parallel_blocks else halfway
        return halfway + after("mlp", mlp(before("mlp", inputs))), kept


def forward(
    model: Architecture,
    params: Params,
    tokens: Array,
    positions: Array,
    view: View,
    *,
    first: int | None = None,
) -> tuple[Array, list[Tree]]:
    """The final, normalised hidden states, float32 [rows, time, width], and what each layer keeps.

    Args:
        tokens, positions: [rows, time].
        first: return only this many slots of a row, which spares the last layer the others.
    """
    x, kept = _embed(model, params, tokens, positions), []
    for index in range(model.layers):
        wanted = first if index == model.layers - 1 else None
        weights = params["layers"][str(index)]
        x, of_layer = _layer(model, wanted, weights, x, positions, view, index)
        kept.append(of_layer)
    return _normalized(model, params, x), kept


def forward_part(
    model: Architecture, params: Params, part: Part, unrolled: bool
) -> tuple[Array, Array]:
    """Hidden states [slots, width], and keys and values [layers, slots, 2, kv_heads, head_size]."""
    if not unrolled:
        layer = _whole_layer(model, None)
        x, kept = layer_loop.scan(
            lambda weights, x, index: layer(weights, x, part.positions, part.view, index),
            params["layers"],
            _embed(model, params, part.tokens, part.positions),
            functools.partial(_checkpoint, model, prevent_cse=False),
        )
        hidden = _normalized(model, params, x)
    else:
        hidden, each = forward(model, params, part.tokens, part.positions, part.view)
        kept = jnp.stack(each)
    return hidden.reshape(-1, model.width), jax.lax.collapse(kept, 1, 3)


def step(
    model: Architecture, params: Params, tokens: Array, positions: Array, views: Sequence[View]
) -> tuple[Array, list[Tree]]:
    """Feeds one token [rows] to each row. `views` holds each layer's cache."""
    hidden, kept = extend(model, params, tokens[:, None], positions[:, None], views)
    return hidden[:, 0], kept


def extend(
    model: Architecture, params: Params, tokens: Array, positions: Array, views: Sequence[View]
) -> tuple[Array, list[Tree]]:
    """As `step`, for a few tokens, [rows, time]."""
    x, kept = _embed(model, params, tokens, positions), []
    for index, view in enumerate(views):
        x, of_layer = _layer_step(model, params["layers"][str(index)], x, positions, view, index)
        kept.append(of_layer)
    return _normalized(model, params, x), kept


def check_length(model: Architecture, length: int) -> None:
    if length > model.max_length:
        raise ValueError(
            f"Prompt and completion take {length} positions, but the model has {model.max_length}. "
            "Use shorter prompts or fewer new tokens."
        )


def lean(model: Architecture, layer: Callable, weights: Params) -> Callable:
    """Lets an unrolled layer keep little for the backward pass, where memory is short."""
    is_short = model.remat or parallel.are_split(weights) or not backend.on_cpu()
    return _checkpoint(model, layer) if is_short else layer


def _embed(model: Architecture, params: Params, tokens: Array, positions: Array) -> Array:
    x = look_up(params["embedding"], tokens).astype(jnp.float32) * model.embedding_scale
    if model.pad_token is not None:
        x = jnp.where((tokens == model.pad_token)[..., None], jax.lax.stop_gradient(x), x)
    return x if model.rope else x + look_up(params["positions"], positions)


def _normalized(model: Architecture, params: Params, x: Array) -> Array:
    return jnp.asarray(norm(model).apply({"params": params["norm"]}, x))


def _whole_layer(model: Architecture, first: int | None) -> Callable[..., Tree]:
    def apply(weights: Params, *rows: Tree) -> Tree:
        return DecoderLayer(model).apply({"params": weights}, *rows, slice(first))

    return parallel.with_whole_weights(apply, model.compute_dtype)


def _checkpoint(model: Architecture, layer: Callable, prevent_cse: bool = True) -> Callable:
    """Cast or gathered weights, if kept for the backward pass, would add up to the whole model."""
    kept = () if model.remat else _KEPT_ON_CPU if backend.on_cpu() else _KEPT
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    return jax.checkpoint(layer, policy=policy, prevent_cse=prevent_cse)


# The inner jits let unrolled layers share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(
    model: Architecture, first: int | None, weights: Params, x: Array, *place: Tree
) -> tuple[Array, Tree]:
    """`place` is the positions, the view and the layer's number."""
    weights, x = parallel.just_in_time(weights, x)
    return lean(model, _whole_layer(model, first), weights)(weights, x, *place)


@functools.partial(jax.jit, static_argnums=0)
def _layer_step(model: Architecture, weights: Params, x: Array, *place: Tree) -> Tree:
    """A decoding step has far fewer numbers than the weights, so those stay where they are."""
    after = DecoderLayer(model).apply({"params": weights}, x, *place, slice(None))
    return parallel.on_own_rows(after, weights)
