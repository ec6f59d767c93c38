"""The decoding engine: one compiled loop that starts, decodes and retires rows.

`generate` runs it until every row has ended. For a conversation, `take_turn` runs it again after
the host has added an answer to some rows, which keep their slots and their cache meanwhile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._backends import transformer_tuning
from jaxppo.lm.models import cache, head, packing, parallel, slots, transformer
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.token_sampling import StopStrings, TopKTopP, sample, stops
from jaxppo.types import Array, Tree

# A prefill of few prompts wastes time, so it waits until this share of the slots is free.
_REFILL_SHARE = 4
# An env's or a tool's answer is fed to the model in chunks of so many tokens.
_EXTEND_TOKENS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingSettings:
    """The static settings for which the engine is compiled."""

    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    stop_tokens: tuple[int, ...] = ()
    stop_strings: StopStrings | None = None
    logit_filter: TopKTopP | None = None
    group_size: int = 1
    """So many rows in turn have the same prompt."""
    batch_size: int | None = None
    """Rows that are decoded together, over all devices. None: all."""
    budget: int | None = None
    """Tokens in a micro-batch of the prefill, on each device."""


class Generation(NamedTuple):
    """Completions, padded on the right with zeros."""

    tokens: Array
    """int32 [rows, max_new_tokens]."""
    log_prob: Array
    """float32 [rows, max_new_tokens], at the sampling temperature (at 1 when greedy)."""
    value: Array
    """float32 [rows, max_new_tokens]: the critic's, at the state that chose each token, or 0."""
    length: Array
    """int32 [rows]: up to and including the stop token."""
    finished: Array
    """bool [rows]: whether the row reached a stop token or string, rather than the length limit."""

    @classmethod
    def blank(cls, rows: int, columns: int) -> "Generation":
        numbers, each = jnp.zeros((rows, columns), jnp.float32), jnp.zeros(rows, jnp.int32)
        return cls(numbers.astype(jnp.int32), numbers, numbers, each, each > 0)

    @property
    def mask(self) -> Array:
        return self.length[:, None] > jnp.arange(self.tokens.shape[1])


class _LoopState(NamedTuple):
    batch: slots.Batch
    sampled: Array
    """[rows, max_new_tokens, 4]: the token, its log-prob, the value, and 1, or 2 for a stop.

    As one array, it takes one kernel a step.
    """
    computed: Array

    @classmethod
    def first(cls, batch: slots.Batch, so_far: Generation) -> "_LoopState":
        return cls(batch, jnp.zeros((*so_far.tokens.shape, 4), jnp.float32), jnp.uint32(0))

    def added_to(self, old: Generation) -> Generation:
        *new, marks = jnp.unstack(self.sampled, axis=2)
        numbers = (
            jnp.where(marks > 0, x, y).astype(y.dtype) for x, y in zip(new, old, strict=False)
        )
        ends = jnp.where(marks > 0, 1 + jnp.arange(marks.shape[1]), 0).max(axis=1)
        finished = jnp.where(ends > 0, (marks == 2).any(axis=1), old.finished)
        return Generation(*numbers, jnp.maximum(ends, old.length), finished)  # type: ignore[call-arg]


def generate(
    model: Architecture,
    params: Params,
    prompt_tokens: Array,
    prompt_mask: Array,
    key: Array,
    *,
    critic: Params | None = None,
    **decoding: Any,
) -> tuple[Generation, Array]:
    """Continues each prompt until it stops. Also returns how many slots that computed.

    Args:
        prompt_tokens, prompt_mask: [rows, time]. Empty rows must come last, and stay empty.
        key: one for each row, or one to split among them.
        critic: a value head's `kernel` [width] and `bias`.
        decoding: the fields of `DecodingSettings`.
    """
    settings = DecodingSettings(**decoding)
    return to_the_end(model, settings, params, prompt_tokens, prompt_mask, key, critic)


@functools.partial(jax.jit, static_argnums=(0, 1))
def to_the_end(
    model: Architecture, decoding: DecodingSettings, *inputs: Tree
) -> tuple[Generation, Array]:
    """Runs `generate`, given the parameters, the prompts' tokens and mask, key and critic."""
    engine = Engine.of(model, decoding, *inputs)
    blank = Generation.blank(len(engine.queue.tokens), decoding.max_new_tokens)
    last = engine.to_the_end(_LoopState.first(engine.empty_batch(), blank))
    return jax.tree.map(lambda x: x[: len(inputs[1])], last.added_to(blank)), last.computed


@dataclasses.dataclass(frozen=True)
class Engine:
    """Continuous batching: prompts wait in a queue, and take the slots that rows set free."""

    model: Architecture
    decoding: DecodingSettings
    params: Params
    queue: slots.Queue
    layout: slots.Layout
    mesh: AbstractMesh | None
    critic: Params | None

    @classmethod
    def of(
        cls,
        model: Architecture,
        decoding: DecodingSettings,
        params: Params,
        tokens: Array,
        mask: Array,
        key: Array,
        critic: Params | None,
    ) -> "Engine":
        chex.assert_rank(tokens, 2)
        chex.assert_equal_shape([tokens, mask])
        rows, mesh = len(tokens), parallel.mesh_of(params)
        transformer.check_length(model, tokens.shape[1] + decoding.max_new_tokens - 1)
        tokens, mask = parallel.with_equal_shares((tokens.astype(jnp.int32), mask > 0), mesh)
        keys = (key if key.ndim else jax.random.split(key, rows))[jnp.arange(len(mask)) % rows]
        queue = slots.Queue(packing.aligned(tokens, mask)[0], mask.sum(axis=1), keys)
        devices = parallel.device_count(mesh)
        each = len(mask) // devices, -(-(decoding.batch_size or rows) // devices)
        layout = slots.Layout.of(*each, decoding.group_size)
        return cls(model, decoding, params, queue, layout, mesh, critic)

    def empty_batch(self) -> slots.Batch:
        devices = parallel.device_count(self.mesh)
        zeros = jnp.zeros(devices * self.layout.slots, jnp.int32)
        length = self.queue.tokens.shape[1] + self.decoding.max_new_tokens - 1
        batch = slots.Batch(
            slots.Slots(zeros > 0, zeros, zeros, zeros, zeros, zeros, self.queue.keys[zeros]),
            cache.empty(self.model, len(zeros), length),
            started=zeros[:devices],
        )
        return self.each(lambda x: x)(batch)

    def to_the_end(self, state: _LoopState) -> _LoopState:
        decoding, layout = self.decoding, self.layout
        can_stop = bool(decoding.stop_tokens or decoding.stop_strings)
        tail = layout.tail(decoding.max_new_tokens, can_stop)
        weights, state = self._weights(state if layout.refills else self._admit(state))
        decode = functools.partial(self._decode, weights)
        if layout.refills:
            state = self._while_waiting(lambda state: decode(tail, self._admit(state)), state)
        else:
            state = decode(tail, state)
        if not tail:
            return state
        fewer = self.each(functools.partial(slots.shrunk, tail))(state.batch)
        return decode(0, state._replace(batch=fewer))

    def take_turn(
        self, batch: slots.Batch, so_far: Generation, live: Array
    ) -> tuple[slots.Batch, Generation, Array]:
        """Feeds the `live` rows what has been added to `so_far`, and samples their replies.

        Each row has a slot, and the first call starts them all. What a row samples depends on its
        key and its tokens alone, not on which others are live.
        """
        now = batch.slots
        now = now._replace(live=live & (now.step > 0), matched=jnp.zeros_like(now.matched))
        state = _LoopState.first(batch._replace(slots=now), so_far)
        weights, state = self._weights(self._while_waiting(self._admit, state))
        extend = functools.partial(self._extend, weights, so_far)
        state = jax.lax.while_loop(lambda state: _pending(state, so_far).any(), extend, state)
        last = self._decode(weights, 0, state)
        return self.each(lambda x: x)(last.batch), last.added_to(so_far), last.computed

    def each(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return parallel.on_each_device(function, self.mesh)

    def _weights(self, state: _LoopState) -> tuple[Params, _LoopState]:
        """Prepares the weights for decoding: once, and not while a prefill's activations live."""
        params, state = transformer_tuning.just_in_time(self.params, state)
        return transformer.for_decoding(self.model, params), state

    def _waiting(self, state: _LoopState) -> tuple[Array, Array]:
        waiting = self.each(functools.partial(slots.waiting, self.layout))
        return waiting(state.batch._replace(cache=[]), self.queue)

    def _while_waiting(
        self, serve: Callable[[_LoopState], _LoopState], state: _LoopState
    ) -> _LoopState:
        return jax.lax.while_loop(lambda state: self._waiting(state)[0].any(), serve, state)

    def _admit(self, state: _LoopState) -> _LoopState:
        admit = self.each(functools.partial(slots.admit, self.layout))
        batch, tokens, lengths, sources = admit(state.batch, self.queue)
        filled = cache.prefill(
            self.model, self.params, tokens, lengths, sources, batch.cache, self.decoding.budget
        )
        return state._replace(batch=batch._replace(cache=filled))

    def _decode(self, weights: Params, fewer: int, state: _LoopState) -> _LoopState:
        """Decodes until a refill is due or, with an empty queue, `fewer` rows a device are live."""
        enough = max(self.layout.prompts // _REFILL_SHARE, 1)

        def is_going(state: _LoopState) -> Array:
            live = state.batch.slots.live.reshape(parallel.device_count(self.mesh), -1)
            going = live.sum(axis=1).max() > fewer
            if not self.layout.refills:
                return going
            left, room = self._waiting(state)
            is_due = (left > 0) & (room >= jnp.minimum(left, enough))
            return jnp.where(left.any(), ~is_due.any(), going)

        return jax.lax.while_loop(is_going, functools.partial(self._step, weights), state)

    def _step(self, weights: Params, state: _LoopState) -> _LoopState:
        now, decoding = state.batch.slots, self.decoding
        hidden, kept = self._forward(weights, state.batch, now.token[:, None], None)
        hidden = hidden[:, 0]
        logits = head.logits(self.model, weights, hidden / (decoding.temperature or 1.0))
        keys = jax.vmap(jax.random.fold_in)(now.key, now.step) if decoding.temperature else None
        token, log_prob = sample(logits, keys, decoding.logit_filter)
        matched, stopped = stops(decoding.stop_tokens, decoding.stop_strings, now.matched, token)
        value = head.value(self.critic, hidden) if self.critic else jnp.zeros_like(log_prob)
        new = jnp.stack([token, log_prob, value, 1 + stopped], axis=1, dtype=jnp.float32)
        after = now._replace(
            live=now.live & ~stopped & (now.step + 1 < decoding.max_new_tokens),
            step=now.step + now.live,
            token=jnp.where(now.live, token, now.token),
            position=now.position + now.live,
            matched=matched,
        )
        sampled = self.each(_record)(state.sampled, new, now)
        batch = state.batch._replace(slots=after, cache=kept)
        return _LoopState(batch, sampled, state.computed + len(token))

    def _extend(self, weights: Params, so_far: Generation, state: _LoopState) -> _LoopState:
        """Feeds each row more of an env's or a tool's answer. Its last token is the next input."""
        now, count = state.batch.slots, jnp.minimum(_pending(state, so_far), _EXTEND_TOKENS)
        columns = now.step[:, None] - 1 + jnp.arange(_EXTEND_TOKENS + 1)
        tokens = jnp.take_along_axis(so_far.tokens, columns, axis=1, mode="clip")
        _, kept = self._forward(weights, state.batch, tokens[:, :-1], count)
        last = jnp.take_along_axis(tokens, count[:, None], axis=1)[:, 0]
        after = now._replace(
            step=now.step + count,
            token=jnp.where(count > 0, last, now.token),
            position=now.position + count,
        )
        return state._replace(batch=state.batch._replace(slots=after, cache=kept))

    def _forward(
        self, weights: Params, batch: slots.Batch, tokens: Array, count: Array | None
    ) -> tuple[Array, list[cache.KeysAndValues]]:
        start = batch.slots.position
        positions = start[:, None] + jnp.arange(tokens.shape[1])
        if not self.model.rope:  # An idle slot may stand past the end of the table.
            positions = jnp.minimum(positions, self.model.max_length - 1)
        views = [cache.Cached(x, start, count, self.mesh) for x in batch.cache]
        return transformer.step(self.model, weights, tokens, positions, views)


def _pending(state: _LoopState, so_far: Generation) -> Array:
    now = state.batch.slots
    return jnp.where(now.live, so_far.length - now.step, 0)


def _record(sampled: Array, new: Array, now: slots.Slots) -> Array:
    rows = jnp.where(now.live, now.row, len(sampled) + jnp.arange(len(new)))
    return sampled.at[rows, now.step].set(new, mode="drop", unique_indices=True)
