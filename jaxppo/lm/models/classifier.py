"""Sequence classifiers: BERT, DistilBERT, RoBERTa, and the decoders with a score head."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.decoder import hidden_states
from jaxppo.lm.models.layers import FeedForward, SelfAttention, look_up, norm, project


class EncoderLayer(nn.Module):
    model: Architecture

    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, visible: jax.Array, wanted: slice
    ) -> jax.Array:
        attended, _ = SelfAttention(self.model, name="attention")(x, positions, visible, wanted)
        x = norm(self.model, "attention_norm")(x[:, wanted] + attended)
        return norm(self.model, "mlp_norm")(x + FeedForward(self.model, name="mlp")(x))


@functools.partial(jax.jit, static_argnums=0)
def classify(
    model: Architecture,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    types: jax.Array | None = None,
) -> jax.Array:
    """Logits [rows, labels] of `tokens` [rows, time].

    A decoder reads its last position and takes padding on the left; an encoder reads its first and
    takes padding on the right. `types` tells the texts of a pair apart.
    """
    if model.is_decoder:
        last = hidden_states(model, params, tokens, mask, last=1)[:, 0]
        return project(last, params["score"]["kernel"])
    pooled = project(_encode(model, params, tokens, mask, types), params["pooler"]["kernel"])
    activation = jax.nn.relu if model.family == "distilbert" else jnp.tanh
    pooled = activation(pooled + params["pooler"]["bias"])
    return project(pooled, params["score"]["kernel"]) + params["score"]["bias"]


def _encode(
    model: Architecture, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array | None
) -> jax.Array:
    """The first position's final hidden state."""
    rows, time = tokens.shape
    positions = jnp.broadcast_to(jnp.arange(time), (rows, time))
    if model.family == "roberta":  # Its padding token has a place of its own, even within a text.
        counted = tokens != model.first_position - 1
        positions = model.first_position - 1 + counted * counted.cumsum(axis=1)
    x = look_up(params["embedding"], tokens).astype(jnp.float32)
    x += look_up(params["positions"], positions)
    if model.token_types:
        x += params["token_types"][0] if types is None else look_up(params["token_types"], types)
    x = jnp.asarray(norm(model).apply({"params": params["norm"]}, x))
    visible = (mask[:, None] | jnp.eye(time, dtype=bool)).astype(bool)
    for index in range(model.layers):
        wanted = slice(1) if index == model.layers - 1 else slice(None)
        apply = functools.partial(_encoder_layer, model, wanted)
        layer = parallel.with_whole_weights(apply, model.compute_dtype)
        x = layer(*parallel.just_in_time(params["layers"][str(index)], x), positions, visible)
    return x[:, 0]


def _encoder_layer(
    model: Architecture, wanted: slice, weights: Params, *rows: jax.Array
) -> jax.Array:
    return jnp.asarray(EncoderLayer(model).apply({"params": weights}, *rows, wanted))
