"""Compiled sampling of completions, with a KV cache."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxppo.lm.models import decoder, parallel
from jaxppo.lm.models import head as _head
from jaxppo.lm.models.architecture import Architecture, Params

_BLOCK = 256


class Generation(NamedTuple):
    """Completions, padded on the right with zeros."""

    tokens: jax.Array
    """int32 [rows, max_new_tokens]."""
    mask: jax.Array
    """bool [rows, max_new_tokens]: true up to and including the stop token."""
    finished: jax.Array
    """bool [rows]: whether the row reached a stop token, rather than the length limit."""
    log_prob: jax.Array
    """float32 [rows, max_new_tokens], at the sampling temperature (at 1 when greedy)."""
    hidden: jax.Array
    """float32 [rows, max_new_tokens, width]: the state from which each token was chosen."""


@functools.partial(
    jax.jit, static_argnames=("model", "max_new_tokens", "temperature", "stop_tokens")
)
def generate(
    model: Architecture,
    params: Params,
    prompt_tokens: jax.Array,
    prompt_mask: jax.Array,
    key: jax.Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    stop_tokens: tuple[int, ...] = (),
) -> Generation:
    """Continues each prompt until a stop token, and returns as soon as every row has stopped.

    Args:
        prompt_tokens, prompt_mask: [rows, time], padded on the left.
        key: one for each row, or one to split among them.
        temperature: 0 is greedy.
    """
    chex.assert_rank(prompt_tokens, 2)
    chex.assert_equal_shape([prompt_tokens, prompt_mask])
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}; it must be at least 1.")
    if not 0 <= temperature < float("inf"):
        raise ValueError(f"temperature is {temperature}; use 0 (greedy) or a positive number.")

    rows, prompt_length = prompt_tokens.shape
    keys = key if key.ndim else jax.random.split(key, rows)
    slot_mask = jnp.pad(
        prompt_mask.astype(bool), [(0, 0), (0, max_new_tokens - 1)], constant_values=True
    )
    cache = decoder.empty_cache(model, rows, slot_mask.shape[1])
    if prompt_length > 1:  # The prompt's last token is the loop's first input.
        _, cache = decoder.extend(model, params, prompt_tokens[:, :-1], slot_mask, cache, 0)
    # Cast once, rather than at every step, and not while the prompts' activations are held.
    params, cache = parallel.just_in_time(params, cache)
    params = params | {"layers": parallel.cast_matrices(params["layers"], model.compute_dtype)}
    head = _head.cast(model, params)

    def is_running(state: tuple) -> jax.Array:
        step, _, _, so_far = state
        return (step < max_new_tokens) & ~so_far.finished.all()

    def add_token(state: tuple) -> tuple:
        step, previous, cache, so_far = state
        slot = prompt_length - 1 + step
        hidden, cache = decoder.extend(model, params, previous[:, None], slot_mask, cache, slot)
        logits = _head.logits(model, head, hidden[:, 0] / (temperature or 1.0))
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
        token, log_prob = sample(logits, step_keys if temperature else None)
        live = ~so_far.finished
        so_far = Generation(
            tokens=so_far.tokens.at[:, step].set(jnp.where(live, token, 0)),
            mask=so_far.mask.at[:, step].set(live),
            finished=so_far.finished | jnp.isin(token, jnp.array(stop_tokens, jnp.int32)),
            log_prob=so_far.log_prob.at[:, step].set(jnp.where(live, log_prob, 0.0)),
            hidden=so_far.hidden.at[:, step].set(jnp.where(live[:, None], hidden[:, 0], 0.0)),
        )
        return step + 1, token, cache, so_far

    nothing = Generation(
        tokens=jnp.zeros((rows, max_new_tokens), jnp.int32),
        mask=jnp.zeros((rows, max_new_tokens), bool),
        finished=jnp.zeros(rows, bool),
        log_prob=jnp.zeros((rows, max_new_tokens), jnp.float32),
        hidden=jnp.zeros((rows, max_new_tokens, model.width), jnp.float32),
    )
    start = (0, prompt_tokens[:, -1].astype(jnp.int32), cache, nothing)
    return jax.lax.while_loop(is_running, add_token, start)[-1]


def sample(logits: jax.Array, keys: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A token from each row of softmax(logits), the likeliest without `keys`, and its log-prob.

    Drawing a block of the vocabulary, then a token within it, gives the same distribution as one
    draw, for a few hundred random numbers a row instead of one for every token there is.
    """
    rows, vocab_size = logits.shape
    peak = logits.max(axis=1, keepdims=True)
    padded = jnp.pad(logits - peak, [(0, 0), (0, -vocab_size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    masses = jnp.exp(blocks).sum(axis=2)
    if keys is None:
        token = logits.argmax(axis=1)
    else:
        pairs, draw = jax.vmap(jax.random.split)(keys), jax.vmap(jax.random.categorical)
        block = draw(pairs[:, 0], jnp.log(masses))
        within = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
        token = block * _BLOCK + draw(pairs[:, 1], within)
    chosen = jnp.take_along_axis(logits, token[:, None], axis=1) - peak
    return token.astype(jnp.int32), chosen[:, 0] - jnp.log(masses.sum(axis=1))
