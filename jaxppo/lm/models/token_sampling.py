"""Sampling a token from logits, and detecting a stop string, within a compiled loop."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo.types import Array

_BLOCK = 256


class TopKTopP(NamedTuple):
    """Keeps the `top_k` likeliest tokens, then the fewest that hold `top_p` of those. Ties stay."""

    top_k: int | None = None
    top_p: float | None = None

    def __call__(self, weights: Array) -> Array:
        """Returns which tokens are kept, given weights `[rows, vocabulary]` of at most 1."""
        least = jnp.zeros_like(weights[:, :1])
        if self.top_k is not None:
            least = _threshold(weights, jnp.ones_like(weights), min(self.top_k, weights.shape[1]))
        if self.top_p is not None and self.top_p < 1:
            left = jnp.where(weights >= least, weights, 0)
            least = _threshold(left, left, self.top_p * left.sum(axis=1, keepdims=True))
        return weights >= least


def _threshold(weights: Array, amounts: Array, needed: Array | int) -> Array:
    """Finds the highest weight from which up the amounts reach what is needed.

    Positive floats are ordered as their bits are, so 30 sums do it, and no sort.
    """

    def settle(index: Array, bits: Array) -> Array:
        higher = bits | 1 << (29 - index)
        above = jnp.where(weights >= higher.view(jnp.float32), amounts, 0)
        return jnp.where(above.sum(axis=1, keepdims=True) >= needed, higher, bits)

    none = jnp.zeros((len(weights), 1), jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(30), settle, none).view(jnp.float32)


def sample(
    logits: Array, keys: Array | None, logit_filter: TopKTopP | None = None
) -> tuple[Array, Array]:
    """Samples a token from each row of logits, greedily without `keys`, with its log-prob.

    Drawing a block of the vocabulary, then a token within it, gives the same distribution as one
    draw, for a few hundred random numbers a row instead of one for every token there is. The
    log-prob is that of the whole softmax, whatever is filtered out.
    """
    rows, vocab_size = logits.shape
    padded = jnp.pad(logits, [(0, 0), (0, -vocab_size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    log_masses = jax.nn.logsumexp(blocks, axis=2)
    log_total = jax.nn.logsumexp(log_masses, axis=1)
    if keys is None:
        token = logits.argmax(axis=1)
    else:
        if logit_filter and any(logit_filter):
            weights = jnp.exp(padded - logits.max(axis=1, keepdims=True))
            blocks = jnp.where(logit_filter(weights), padded, -jnp.inf).reshape(blocks.shape)
            log_masses = jax.nn.logsumexp(blocks, axis=2)
        pairs, draw = jax.vmap(jax.random.split)(keys), jax.vmap(jax.random.categorical)
        block = draw(pairs[:, 0], log_masses)
        within = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
        token = block * _BLOCK + draw(pairs[:, 1], within)
    chosen = jnp.take_along_axis(logits, token[:, None], axis=1)
    return token.astype(jnp.int32), chosen[:, 0] - log_total


@dataclasses.dataclass(frozen=True)
class StopStrings:
    """An automaton over tokens. Its state is the longest start of a stop string just written.

    The tables are bytes, so that it can be a static argument.
    """

    strings: tuple[str, ...]
    states: int
    """The first is the start, and the last a whole string."""
    kinds: bytes = dataclasses.field(repr=False)
    """int32 [vocabulary]. Tokens that move every state alike are of one kind."""
    moves: bytes = dataclasses.field(repr=False)
    """int16 [kinds, states]"""

    @classmethod
    def of(cls, strings: Sequence[str], spellings: Sequence[bytes]) -> "StopStrings":
        """Builds the automaton. `spellings` holds each token's bytes."""
        by_byte = _moves_by_byte([text.encode() for text in strings])
        moves = np.tile(np.arange(len(by_byte), dtype=np.int16), (len(spellings), 1))
        going = list(range(len(spellings)))
        for place in range(max(map(len, spellings))):
            going = [token for token in going if len(spellings[token]) > place]
            read = np.array([spellings[token][place] for token in going])
            moves[going] = by_byte[moves[going], read[:, None]]
        distinct, kinds = np.unique(moves, axis=0, return_inverse=True)
        return cls(tuple(strings), len(by_byte), kinds.astype("i4").tobytes(), distinct.tobytes())

    def after(self, state: Array, token: Array) -> tuple[Array, Array]:
        """Returns the next state, and whether the token has completed a string."""
        kinds = jnp.asarray(np.frombuffer(self.kinds, np.int32))
        moves = jnp.asarray(np.frombuffer(self.moves, np.int16).reshape(-1, self.states))
        state = moves[kinds[token], state].astype(jnp.int32)
        return state, state == self.states - 1


def _moves_by_byte(stops: list[bytes]) -> np.ndarray:
    starts = sorted({stop[:length] for stop in stops for length in range(len(stop))})
    numbers = {start: number for number, start in enumerate(starts)}
    moves = np.zeros((len(starts) + 1, 256), np.int16)
    moves[-1] = len(starts)
    for start, number in numbers.items():
        for byte in set(b"".join(stops)):
            text = start + bytes([byte])
            longest = next(numbers[text[n:]] for n in range(len(text) + 1) if text[n:] in numbers)
            moves[number, byte] = len(starts) if text.endswith(tuple(stops)) else longest
    return moves


def stops(
    tokens: tuple[int, ...], strings: StopStrings | None, matched: Array, token: Array
) -> tuple[Array, Array]:
    """Returns the stop strings' next state, and whether `token` ends its row."""
    stopped = jnp.isin(token, jnp.array(tokens, jnp.int32))
    if strings is None:
        return matched, stopped
    matched, is_whole = strings.after(matched, token)
    return matched, stopped | is_whole
