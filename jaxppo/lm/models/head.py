"""The language-model head: log-probs and entropies, a block of real tokens at a time."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends import transformer_tuning
from jaxppo.lm.models import parallel, token_rows
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.layers import CAST, project, read_as
from jaxppo.types import Array, Tree

_MOST_SAVED_BLOCKS = 8


def logits(model: Architecture, params: Params, hidden: Array) -> Array:
    """Computes all logits, float32 [..., vocab_size]. They are large, so give few positions."""
    matrix = _matrix(model, params)
    scores = project(hidden.astype(model.compute_dtype), matrix, jnp.float32)
    scores = parallel.on_own_rows(scores, matrix)
    if (change := token_rows.logit_change(model, params, hidden)) is None:
        return scores
    changed = token_rows.add_to_logits(model.trained_tokens, scores, change)
    return parallel.on_own_rows(changed, matrix)


def value(critic: Params, hidden: Array) -> Array:
    """Applies a value head, whose `kernel` is [width]."""
    return (hidden * critic["kernel"]).sum(axis=-1) + critic["bias"]


def cast(model: Architecture, params: Params) -> Params:
    """Returns the head's entry in a model's `CAST`."""
    return {"head": _matrix(model, params).astype(model.compute_dtype)}


def blocking(model: Architecture, slots: int) -> tuple[int, bool]:
    """Returns a block's tokens, and whether the backward pass keeps the logits that it needs."""
    count, size = transformer_tuning.logit_blocks(slots, model.vocab_size)
    return size, count <= _MOST_SAVED_BLOCKS and not model.remat


def log_prob_and_entropy(
    model: Architecture,
    params: Params,
    hidden: Array,
    tokens: Array,
    counts: Array,
    temperature: float | Array = 1.0,
) -> tuple[Array, Array]:
    """Returns log p(token) and the entropy of p, where p = softmax(logits / temperature).

    A split head is gathered once, before the first block.

    Args:
        hidden: [slots, width], the states from which `tokens` were chosen.
        tokens: [slots].
        counts: [devices], how many of each device's first slots are wanted. The others' results
            mean nothing, and must not get a gradient.
        temperature: above 0.

    Returns:
        Two float32 arrays shaped like `tokens`.
    """
    chex.assert_shape(hidden, (len(tokens), model.width))

    def on_rows(
        matrix: Array, scaled: Array, change: Array | None, tokens: Array, count: Array
    ) -> tuple[Array, ...]:
        block, keep = blocking(model, len(tokens))

        def in_blocks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, -len(x) % block), *[(0, 0)] * (x.ndim - 1)])
            return padded.reshape(-1, block, *x.shape[1:])

        statistics = _statistics(
            keep,
            model.trained_tokens,
            in_blocks(scaled).astype(model.compute_dtype),
            matrix,
            jax.tree.map(in_blocks, change),
            in_blocks(tokens),
            -(-count[0] // block) if len(tokens) > block else None,
        )
        return tuple(x.reshape(-1)[: len(tokens)] for x in statistics)

    spread = parallel.with_whole_weights(on_rows, model.compute_dtype)
    matrix = _matrix(model, params)
    if parallel.are_split(matrix):  # JAX 0.12 cannot take a barrier's gradient into a reference.
        matrix, hidden = transformer_tuning.just_in_time(matrix, hidden)
    scaled = hidden / temperature
    return spread(matrix, scaled, token_rows.logit_change(model, params, scaled), tokens, counts)


def _matrix(model: Architecture, params: Params) -> Array:
    matrix = params[model.tables[-1]]
    return read_as(params[CAST]["head"], matrix) if CAST in params else matrix


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _statistics(
    keep: bool,
    changed: tuple[int, ...],
    hidden: Array,
    matrix: Array,
    change: Array | None,
    tokens: Array,
    blocks: Array | None,
) -> tuple[Array, Array]:
    """Returns the log-probs and entropies of the first `blocks` of `tokens` [blocks, block].

    Any `change` [blocks, block, changed] is added to the logits of the `changed` tokens.
    """
    return _forward(False, changed, hidden, matrix, change, tokens, blocks)[0]


def _forward(keep: bool, changed: tuple[int, ...], *arrays: Any) -> tuple[Any, tuple]:
    hidden, matrix, change, tokens, blocks = arrays
    rows = matrix.astype(hidden.dtype)

    def add_block(index: Array | int, totals: tuple) -> tuple:
        scores = _scores(changed, hidden, rows, change, index)
        peak = scores.max(axis=1)
        shifted = scores - peak[:, None]
        weights = jnp.exp(shifted)
        # The select keeps XLA from a CPU kernel for sums of products that takes twice as long.
        moment = jnp.where(weights > 0, weights * shifted, 0.0).sum(axis=1)
        mass = weights.sum(axis=1)
        chosen = jnp.take_along_axis(scores, tokens[index][:, None], axis=1)[:, 0]
        results = (
            *(chosen - peak - jnp.log(mass), jnp.log(mass) - moment / mass),
            *(peak + jnp.log(mass), scores if keep else None),
        )
        return jax.tree.map(lambda whole, x: whole.at[index].set(x), totals, results)

    zeros = jnp.zeros(tokens.shape, jnp.float32)
    kept = jnp.zeros((*tokens.shape, len(matrix)), jnp.float32) if keep else None
    log_prob, entropy, log_total, kept = _for_blocks(blocks, add_block, (zeros, zeros, zeros, kept))
    return (log_prob, entropy), (*arrays, log_total, entropy, kept)


def _backward(
    keep: bool, changed: tuple[int, ...], residuals: tuple, cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array | None, None, None]:
    """Uses d log_prob / d logits = one_hot - p, and d entropy / d logits = -p (log p + entropy)."""
    hidden, matrix, change, tokens, blocks, log_total, entropy, kept = residuals
    rows = matrix.astype(hidden.dtype)
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def add_block(index: Array | int, totals: tuple) -> tuple:
        d_log_prob, d_entropy, total, spread, token = (
            x[index][:, None] for x in (*cotangents, log_total, entropy, tokens)
        )
        log_p = (kept[index] if keep else _scores(changed, hidden, rows, change, index)) - total
        d_scores = jnp.where(jnp.arange(len(rows)) == token, d_log_prob, 0.0)
        d_scores -= jnp.exp(log_p) * (d_log_prob + d_entropy * (log_p + spread))
        d_scores = d_scores.astype(hidden.dtype)
        d_hidden = totals[0].at[index].set(product(d_scores, rows).astype(hidden.dtype))
        d_change = totals[2]
        if d_change is not None:
            d_change = d_change.at[index].set(d_scores[:, np.array(changed)].astype(jnp.float32))
        d_matrix = transformer_tuning.add_product(totals[1], d_scores, hidden[index])
        return d_hidden, d_matrix, d_change

    zeros = jnp.zeros_like(hidden), jnp.zeros_like(matrix, jnp.float32)
    no_change = jax.tree.map(jnp.zeros_like, change)
    d_hidden, d_matrix, d_change = _for_blocks(blocks, add_block, (*zeros, no_change))
    return d_hidden, d_matrix.astype(matrix.dtype), d_change, None, None


def _scores(
    changed: tuple[int, ...], hidden: Array, rows: Array, change: Array | None, index: Array | int
) -> Array:
    """Computes one block's logits."""
    scores = project(hidden[index], rows, jnp.float32)
    return scores if change is None else token_rows.add_to_logits(changed, scores, change[index])


def _for_blocks(count: Array | None, add: Callable[..., Tree], totals: Tree) -> Tree:
    """Loops over `count` blocks. None is one block: with no loop, XLA drops the first zeros."""
    return add(0, totals) if count is None else jax.lax.fori_loop(0, count, add, totals)


_statistics.defvjp(_forward, _backward)
