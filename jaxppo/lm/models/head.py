"""The language-model head: log-probs and entropies without holding all the logits."""

import functools

import chex
import jax
import jax.numpy as jnp

from jaxppo._devices import backend
from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.layers import project

CHUNK_LOGITS = 2**24
"""Logits held at once by default: 64 MiB of float32."""

LEAST_COLUMNS = 1024

_CPU_CACHE_COLUMNS = 4096


def logits(model: Architecture, params: Params, hidden: jax.Array) -> jax.Array:
    """All logits, float32 [..., vocab_size]. For a few positions only: this is the large array."""
    matrix = _matrix(model, params)
    scores = project(hidden.astype(model.compute_dtype), matrix, jnp.float32)
    return parallel.on_own_rows(scores, matrix)


def cast(model: Architecture, params: Params) -> Params:
    """All that `logits` needs of the parameters, in the type of its product."""
    return {_name(model): _matrix(model, params).astype(model.compute_dtype)}


def log_prob_and_entropy(
    model: Architecture,
    params: Params,
    hidden: jax.Array,
    tokens: jax.Array,
    temperature: float | jax.Array = 1.0,
    *,
    chunk_logits: int = CHUNK_LOGITS,
    least_columns: int = LEAST_COLUMNS,
) -> tuple[jax.Array, jax.Array]:
    """log p(token) and the entropy of p, where p = softmax(logits / temperature).

    The vocabulary is visited in chunks, in the backward pass too. Chunks of positions would add up
    a whole head gradient for each chunk. A split head is gathered once, before the first chunk.

    Args:
        hidden: [..., width], the states from which `tokens` were chosen.
        tokens: [...].
        temperature: above 0.
        chunk_logits: the most logits that a device holds at once, over all its positions.
        least_columns: a floor under that. Each chunk costs a pass over all positions, so ever
            narrower ones would make time and memory grow with the square of their number.

    Returns:
        Two float32 arrays shaped like `tokens`.
    """
    chex.assert_shape(hidden, (*tokens.shape, model.width))

    def on_rows(matrix: jax.Array, scaled: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
        columns = max(chunk_logits // tokens.size, least_columns)
        keep = columns >= model.vocab_size
        if backend.on_cpu():
            columns = min(columns, _CPU_CACHE_COLUMNS)
        chunks = -(-model.vocab_size // columns)
        flat = scaled.reshape(-1, model.width).astype(model.compute_dtype)
        statistics = _statistics(chunks, keep, flat, matrix, tokens.reshape(-1))
        return tuple(x.reshape(tokens.shape) for x in statistics)

    spread = parallel.with_whole_weights(on_rows, model.compute_dtype)
    matrix, hidden = parallel.just_in_time(_matrix(model, params), hidden)
    return spread(matrix, hidden / temperature, tokens)


def _matrix(model: Architecture, params: Params) -> jax.Array:
    return params[_name(model)]


def _name(model: Architecture) -> str:
    return "embedding" if model.tied_head else "unembedding"


def _chunk(matrix: jax.Array, chunks: int, index: jax.Array | int) -> tuple[jax.Array, ...]:
    """A chunk's rows, their ids, and which are new: the last chunk overlaps the one before it."""
    size = -(-len(matrix) // chunks)
    start = jnp.minimum(index * size, len(matrix) - size)
    ids = start + jnp.arange(size)
    return jax.lax.dynamic_slice_in_dim(matrix, start, size), ids, ids >= index * size


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _statistics(
    chunks: int, keep: bool, hidden: jax.Array, matrix: jax.Array, tokens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`keep` stores the logits for the backward pass, if there is one, which saves a product."""
    return _forward(chunks, False, hidden, matrix, tokens)[0]


def _forward(
    chunks: int, keep: bool, hidden: jax.Array, matrix: jax.Array, tokens: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple]:
    chunks = 1 if keep else chunks

    def summarise(index: jax.Array | int) -> tuple[tuple[jax.Array, ...], jax.Array]:
        rows, ids, new = _chunk(matrix, chunks, index)
        scores = project(hidden, rows, jnp.float32)
        peak = scores.max(axis=1)
        shifted = scores - peak[:, None]
        weights = jnp.where(new, jnp.exp(shifted), 0.0)
        column = jnp.clip(tokens - ids[0], 0, len(ids) - 1)
        chosen = jnp.take_along_axis(scores, column[:, None], axis=1)[:, 0]
        chosen = jnp.where(new[column] & (ids[column] == tokens), chosen, 0.0)
        # The select keeps XLA from a CPU kernel for sums of products that takes twice as long.
        moment = jnp.where(weights > 0, weights * shifted, 0.0).sum(axis=1)
        return (peak, weights.sum(axis=1), moment, chosen), scores

    if keep:
        summary, kept = summarise(0)
        peaks, masses, moments, chosen = (part[None] for part in summary)
    else:
        kept = None
        peaks, masses, moments, chosen = jax.lax.map(lambda i: summarise(i)[0], jnp.arange(chunks))
    peak = peaks.max(axis=0)
    rescale = jnp.exp(peaks - peak)
    mass = (rescale * masses).sum(axis=0)
    entropy = jnp.log(mass) - (rescale * (moments + (peaks - peak) * masses)).sum(axis=0) / mass
    log_prob = chosen.sum(axis=0) - peak - jnp.log(mass)
    return (log_prob, entropy), (hidden, matrix, tokens, peak + jnp.log(mass), entropy, kept)


def _backward(
    chunks: int, keep: bool, residuals: tuple, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array, None]:
    """d log_prob / d logits = one_hot - p, and d entropy / d logits = -p (log p + entropy)."""
    chunks = 1 if keep else chunks
    hidden, matrix, tokens, log_total, entropy, kept = residuals
    d_log_prob, d_entropy = (cotangent[:, None] for cotangent in cotangents)

    def gradients(index: jax.Array | int) -> tuple[jax.Array, jax.Array, jax.Array]:
        rows, ids, new = _chunk(matrix, chunks, index)
        log_p = (kept if keep else project(hidden, rows, jnp.float32)) - log_total[:, None]
        d_scores = jnp.where(ids == tokens[:, None], d_log_prob, 0.0)
        d_scores -= jnp.exp(log_p) * (d_log_prob + d_entropy * (log_p + entropy[:, None]))
        d_scores = jnp.where(new, d_scores, 0.0).astype(hidden.dtype)
        product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
        d_rows = product(d_scores.T, hidden).astype(matrix.dtype)
        return product(d_scores, rows.astype(hidden.dtype)), d_rows, ids[0]

    def add_chunk(step: jax.Array, totals: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # Last chunk first, so that the zeros in its overlap are overwritten.
        d_hidden, d_rows, start = gradients(chunks - 1 - step)
        d_matrix = jax.lax.dynamic_update_slice_in_dim(totals[1], d_rows, start, axis=0)
        return totals[0] + d_hidden, d_matrix

    if keep:
        d_hidden, d_matrix, _ = gradients(0)
    else:
        zeros = jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(matrix)
        d_hidden, d_matrix = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return d_hidden.astype(hidden.dtype), d_matrix, None


_statistics.defvjp(_forward, _backward)
