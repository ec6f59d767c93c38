"""Sequence classifiers: BERT, DistilBERT, RoBERTa, and the decoders with a score head."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends.attention import Dense
from jaxppo.lm.data import Input
from jaxppo.lm.models import transformer
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.layers import linear

_SLOTS_PER_TEXT = 8


class Texts(NamedTuple):
    """Several texts in each row; all arrays are [rows, length].

    The token at which a text is scored lies among its row's first, so that the head can leave
    out the rest. Attention does not mind their order.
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
        while len(row) < most and (short_enough := bisect.bisect_left(waiting, (room + 1,))):
            size, index = waiting.pop(short_enough - 1)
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
    """Makes a column of `Texts` for each token. The token that is scored comes first."""
    ids, positions = np.array(text.ids), np.arange(len(text.ids))
    if model.first_position:  # The pad token has a position of its own, even within a text.
        counted = ids != model.first_position - 1
        positions = model.first_position - 1 + counted * counted.cumsum()
    columns = np.stack([ids, positions, text.types, np.full_like(ids, index)])
    return np.roll(columns, int(model.is_decoder), axis=1)


def _texts_per_row(length: int) -> int:
    return max(length // _SLOTS_PER_TEXT, 1)


@functools.partial(jax.jit, static_argnums=0)
def classify(model: Architecture, params: Params, texts: Texts) -> jax.Array:
    """Returns logits [rows, first slots, labels]. A row's n-th text has its n-th slot.

    A decoder reads a text's last token, and an encoder its first.
    """
    visible = texts.text[:, :, None] == texts.text[:, None]
    if model.is_decoder:
        visible &= texts.positions[:, :, None] >= texts.positions[:, None]
    inputs = texts.tokens, texts.positions, Dense(visible), texts.types
    hidden, _ = transformer.forward(model, params, *inputs)
    return class_logits(model, params, hidden[:, : _texts_per_row(hidden.shape[1])])


def class_logits(model: Architecture, params: Params, hidden: jax.Array) -> jax.Array:
    """Returns logits [..., labels] from the hidden states at which texts are scored."""
    if not model.is_decoder:
        activation = jax.nn.relu if model.pooler_activation == "relu" else jnp.tanh
        hidden = activation(linear(params["pooler"], hidden))
    return linear(params["score"], hidden)
