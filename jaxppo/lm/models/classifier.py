"""Sequence classifiers: BERT, DistilBERT, RoBERTa, and the decoders with a score head."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.lm.data import Input
from jaxppo.lm.models import decoder, parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.attention import Dense
from jaxppo.lm.models.layers import FeedForward, SelfAttention, look_up, norm, project
from jaxppo.types import Tree

_SLOTS_PER_TEXT = 8


class Texts(NamedTuple):
    """Several texts in each row; all arrays are [rows, length].

    The token at which a text is scored lies among its row's first, so that the last layer can
    leave out the rest. Attention does not mind their order.
    """

    tokens: jax.Array
    positions: jax.Array
    types: jax.Array
    """Tells the two texts of a pair apart."""
    text: jax.Array
    """The number of the text that a token belongs to, or -1."""


def pack_texts(model: Architecture, inputs: Sequence[Input], length: int) -> Texts:
    """Fills each row with the longest text that is left, and then the longest that still fit."""
    inputs = [x if x.ids else Input([0], [0]) for x in inputs]  # A score needs a token.
    most, rows = _texts_per_row(length), []
    waiting = sorted((len(x.ids), index) for index, x in enumerate(inputs))
    while waiting:
        row, room = list[int](), length
        while len(row) < most and (fitting := bisect.bisect_left(waiting, (room + 1,))):
            size, index = waiting.pop(fitting - 1)
            row.append(index)
            room -= size
        rows.append(row)
    packed = np.zeros((len(Texts._fields), len(rows), length), np.int32)
    packed[-1] = -1
    for number, row in enumerate(rows):
        each = [_columns(model, inputs[index], index) for index in row]
        filled = np.concatenate([*(x[:, :1] for x in each), *(x[:, 1:] for x in each)], axis=1)
        packed[:, number, : filled.shape[1]] = filled
    return Texts(*packed)


def _columns(model: Architecture, text: Input, index: int) -> np.ndarray:
    """A column for each token, with the one that is scored first."""
    ids, positions = np.array(text.ids), np.arange(len(text.ids))
    if model.family == "roberta":  # Its padding token has a place of its own, even within a text.
        counted = ids != model.first_position - 1
        positions = model.first_position - 1 + counted * counted.cumsum()
    columns = np.stack([ids, positions, text.types, np.full_like(ids, index)])
    return np.roll(columns, int(model.is_decoder), axis=1)


def _texts_per_row(length: int) -> int:
    return max(length // _SLOTS_PER_TEXT, 1)


class EncoderLayer(nn.Module):
    model: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, view: Dense, wanted: slice) -> jax.Array:
        attended, _ = SelfAttention(self.model, name="attention")(x, positions, view, wanted)
        x = norm(self.model, "attention_norm")(x[:, wanted] + attended)
        return norm(self.model, "mlp_norm")(x + FeedForward(self.model, name="mlp")(x))


@functools.partial(jax.jit, static_argnums=0)
def classify(model: Architecture, params: Params, texts: Texts) -> jax.Array:
    """Logits [rows, first slots, labels]. A row's n-th text has them in its n-th slot.

    A decoder reads a text's last token, and an encoder its first.
    """
    first = _texts_per_row(texts.tokens.shape[1])
    if not model.is_decoder:
        return encoder_logits(model, params, texts, first)
    earlier = texts.positions[:, :, None] >= texts.positions[:, None]
    view = Dense(_same_text(texts) & earlier)
    last, _ = decoder.forward(model, params, texts.tokens, texts.positions, view, first=first)
    return project(last, params["score"]["kernel"])


def encoder_logits(
    model: Architecture, params: Params, texts: Texts, first: int | None
) -> jax.Array:
    """[rows, first slots, labels], of which those at a text's first token mean something."""
    encoded = _encode(model, params, texts, Dense(_same_text(texts)), first)
    pooled = project(encoded, params["pooler"]["kernel"])
    activation = jax.nn.relu if model.family == "distilbert" else jnp.tanh
    pooled = activation(pooled + params["pooler"]["bias"])
    return project(pooled, params["score"]["kernel"]) + params["score"]["bias"]


def _same_text(texts: Texts) -> jax.Array:
    return texts.text[:, :, None] == texts.text[:, None]


def _encode(
    model: Architecture, params: Params, texts: Texts, view: Dense, first: int | None
) -> jax.Array:
    x = look_up(params["embedding"], texts.tokens).astype(jnp.float32)
    x += look_up(params["positions"], texts.positions)
    if model.token_types:
        x += look_up(params["token_types"], texts.types)
    x = jnp.asarray(norm(model).apply({"params": params["norm"]}, x))
    for index in range(model.layers):
        wanted = slice(first if index == model.layers - 1 else None)
        apply = functools.partial(_encoder_layer, model, wanted)
        layer = parallel.with_whole_weights(apply, model.compute_dtype)
        layer = decoder.lean(model, layer, params["layers"])
        x = layer(*parallel.just_in_time(params["layers"][str(index)], x), texts.positions, view)
    return x


def _encoder_layer(model: Architecture, wanted: slice, weights: Params, *rows: Tree) -> jax.Array:
    return jnp.asarray(EncoderLayer(model).apply({"params": weights}, *rows, wanted))
