"""The embedding rows of a few tokens, trained beside LoRA's adapters.

A base model's added tokens often share one untrained row, so no change to the layers can make its
end token likelier than the others. What is trained is a change to each row, which starts at 0. It
is added to a lookup and to the logits, so that the tables are neither copied nor given a gradient.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxppo.lm.data import Tokenizer
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.types import Array

ROWS = "token_rows"
"""Among a model's parameters, holds the change [trained tokens, width] to each of its tables."""


def added_tokens(tokenizer: Tokenizer, model: Architecture) -> tuple[int, ...]:
    """Lists the tokenizer's added tokens, special or not, and the model's end tokens."""
    tokens = {*tokenizer.pretrained.added_tokens_decoder, *tokenizer.stop_tokens()}
    return tuple(sorted(x for x in tokens if 0 <= x < model.vocab_size))


def init_rows(model: Architecture) -> Params:
    if not (model.trained_tokens and model.head == "language"):
        return {}
    shape = len(model.trained_tokens), model.width
    return {ROWS: {table: jnp.zeros(shape, jnp.float32) for table in model.tables}}


def embedding_change(model: Architecture, params: Params, tokens: Array) -> Array:
    """Looks the trained changes up, float32 [..., width]. A product needs no scatter backwards."""
    is_token = tokens[..., None] == np.array(model.trained_tokens, np.int32)
    return _product("...n,nw->...w", model, is_token, params[ROWS]["embedding"])


def logit_change(model: Architecture, params: Params, hidden: Array) -> Array | None:
    """Returns the change to the trained tokens' logits, or None if no rows are trained."""
    if ROWS not in params:
        return None
    return _product("...w,nw->...n", model, hidden, params[ROWS][model.tables[-1]])


def add_to_logits(tokens: Sequence[int], logits: Array, change: Array) -> Array:
    return logits.at[..., np.array(tokens)].add(
        change, indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds"
    )


def add_to_table(tokens: Sequence[int], table: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Adds the change to a float32 copy of the table, on the host."""
    table = np.array(table, np.float32)
    table[list(tokens)] += change
    return table


def _product(formula: str, model: Architecture, x: Array, rows: Array) -> Array:
    def on_device(rows: Array, x: Array) -> Array:
        operands = (y.astype(model.compute_dtype) for y in (x, rows))
        return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)

    return parallel.with_whole_weights(on_device, model.compute_dtype)(rows, x)
