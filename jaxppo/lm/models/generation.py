"""Compiled sampling of completions: one program that starts, decodes and retires rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo.lm.models import cache, choosing, decoder, packing, parallel, slots
from jaxppo.lm.models import head as _head
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.types import Array, Tree

# A prefill of few prompts wastes time, so it waits until this share of the slots is free.
_REFILL_SHARE = 4


class Generation(NamedTuple):
    """Completions, padded on the right with zeros."""

    tokens: Array
    """int32 [rows, max_new_tokens]."""
    mask: Array
    """bool [rows, max_new_tokens]: true up to and including the stop token."""
    finished: Array
    """bool [rows]: whether the row reached a stop token or string, rather than the length limit."""
    log_prob: Array
    """float32 [rows, max_new_tokens], at the sampling temperature (at 1 when greedy)."""
    probed: Array
    """float32 [rows, max_new_tokens]: `probe` times the state from which each token was chosen."""


class _State(NamedTuple):
    batch: slots.Batch
    clock: Array
    so_far: Generation
    computed: Array


@functools.partial(
    jax.jit,
    static_argnames=(
        *("model", "max_new_tokens", "temperature", "stop_tokens", "stop_strings", "cut"),
        *("group_size", "at_once", "budget"),
    ),
)
def generate(
    model: Architecture,
    params: Params,
    prompt_tokens: Array,
    prompt_mask: Array,
    key: Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    stop_tokens: tuple[int, ...] = (),
    stop_strings: choosing.StopStrings | None = None,
    cut: choosing.Cut | None = None,
    group_size: int = 1,
    at_once: int | None = None,
    budget: int | None = None,
    probe: Array | None = None,
) -> tuple[Generation, Array]:
    """Continues each prompt until it stops. Also returns how many slots that computed.

    Args:
        prompt_tokens, prompt_mask: [rows, time]. Empty rows must come last, and stay empty.
        key: one for each row, or one to split among them.
        temperature: 0 is greedy.
        group_size: so many rows in turn have the same prompt.
        at_once: rows that are decoded together, over all devices. None: all.
        budget: tokens in a part of the prefill, on each device.
        probe: [width], such as a value head.
    """
    chex.assert_rank(prompt_tokens, 2)
    chex.assert_equal_shape([prompt_tokens, prompt_mask])
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}; it must be at least 1.")
    if not 0 <= temperature < float("inf"):
        raise ValueError(f"temperature is {temperature}; use 0 (greedy) or a positive number.")
    rows, prompt_length = prompt_tokens.shape
    decoder.check_length(model, prompt_length + max_new_tokens - 1)

    mesh = parallel.mesh_of(params)
    devices = parallel.device_count(mesh)
    tokens, mask = parallel.with_equal_shares((prompt_tokens, prompt_mask.astype(bool)), mesh)
    keys = (key if key.ndim else jax.random.split(key, rows))[jnp.arange(len(mask)) % rows]
    queue = slots.Queue(packing.aligned(tokens.astype(jnp.int32), mask)[0], mask.sum(axis=1), keys)
    layout = slots.Layout.of(len(mask) // devices, -(-(at_once or rows) // devices), group_size)
    engine = _Engine(
        *(model, params, queue, layout, mesh),
        *(max_new_tokens, temperature, stop_tokens, stop_strings, cut),
        budget=budget,
        probe=probe,
    )
    last = engine.run()
    return jax.tree.map(lambda x: x[:rows], last.so_far), last.computed


@dataclasses.dataclass(frozen=True)
class _Engine:
    model: Architecture
    params: Params
    queue: slots.Queue
    layout: slots.Layout
    mesh: AbstractMesh | None
    new_tokens: int
    temperature: float
    stop_tokens: tuple[int, ...]
    stop_strings: choosing.StopStrings | None
    cut: choosing.Cut | None
    budget: int | None
    probe: Array | None

    def run(self) -> _State:
        """Each stage is a loop with shapes of its own, which ends when the next would do."""
        stages = self.layout.stages(self.new_tokens, bool(self.stop_tokens or self.stop_strings))
        state = self._first_state(stages[0][1])
        if not self.layout.refills:
            state = self._admit(state)
        # Cast once, rather than at every step, and not while the prompts' activations are held.
        params, state = parallel.just_in_time(self.params, state)
        layers = parallel.cast_matrices(params["layers"], self.model.compute_dtype)
        step = functools.partial(
            self._step, params | {"layers": layers}, _head.cast(self.model, params)
        )
        for index, (count, columns) in enumerate(stages):
            if index:
                state = state._replace(batch=self._each(slots.resized, count, columns)(state.batch))
            fewer = next((n for n, _ in stages[index:] if n < count), 0)
            going = functools.partial(self._is_going, fewer, columns)
            if self.layout.refills and not index:
                state = self._with_refills(going, step, state)
            else:
                state = jax.lax.while_loop(going, step, state)
        return state

    def _with_refills(self, going: Callable, step: Callable, state: _State) -> _State:
        """Runs until the queue is empty, and on for as long as `going`."""
        enough = max(self.layout.slots // self.layout.seats // _REFILL_SHARE, 1)
        waiting = self._each(slots.waiting)

        def can_wait(state: _State) -> Array:
            left, room = waiting(state.batch, self.queue)
            ready = (left > 0) & (room >= jnp.minimum(left, enough))
            return jnp.where(left.any(), ~ready.any(), going(state))

        return jax.lax.while_loop(
            lambda state: waiting(state.batch, self.queue)[0].any(),
            lambda state: jax.lax.while_loop(can_wait, step, self._admit(state)),
            state,
        )

    def _is_going(self, fewer: int, columns: int, state: _State) -> Array:
        live = state.batch.slots.live.reshape(parallel.device_count(self.mesh), -1)
        has_room = columns == self.new_tokens or state.clock < columns
        return (live.sum(axis=1).max() > fewer) & has_room

    def _admit(self, state: _State) -> _State:
        batch, tokens, lengths = self._each(slots.admit)(state.batch, self.queue)
        old = batch.prompts.cache
        new = cache.prefill(self.model, self.params, tokens, lengths, old, self.budget)
        return state._replace(batch=batch._replace(prompts=batch.prompts._replace(cache=new)))

    def _step(self, params: Params, head: Params, state: _State) -> _State:
        (now, prompts, _), model = state.batch, self.model
        columns = now.cache[0][0].shape[2]
        age = (state.clock - jnp.arange(columns)) % columns
        view = functools.partial(
            cache.Cached,
            prompt_lengths=prompts.lengths,
            occupants=self._each(slots.occupants)(state.batch),
            seats=now.seat,
            visible=age <= now.step[:, None],
            column=state.clock % columns,
            mesh=self.mesh,
        )
        views = [view(prompts=x, own=y) for x, y in zip(prompts.cache, now.cache, strict=True)]
        hidden, kept = decoder.step(model, params, now.token, now.position, views)
        logits = _head.logits(model, head, hidden / (self.temperature or 1.0))
        keys = jax.vmap(jax.random.fold_in)(now.key, now.step) if self.temperature else None
        token, log_prob = choosing.sample(logits, keys, self.cut)
        matched, stopped = choosing.stops(self.stop_tokens, self.stop_strings, now.matched, token)
        probed = jnp.zeros_like(log_prob) if self.probe is None else (hidden * self.probe).sum(1)

        new = Generation(token, now.live, stopped, log_prob, probed)
        so_far = parallel.on_each_device(_record, self.mesh)(
            state.so_far, new, now._replace(cache=[])
        )
        live = now.live & ~stopped & (now.step + 1 < self.new_tokens)
        after = now._replace(
            live=live,
            step=now.step + live,
            position=now.position + live,
            token=token,
            matched=matched,
            cache=kept,
        )
        computed = state.computed + len(live)
        return _State(state.batch._replace(slots=after), state.clock + 1, so_far, computed)

    def _first_state(self, columns: int) -> _State:
        devices, (rows, prompt_length) = parallel.device_count(self.mesh), self.queue.tokens.shape
        count, prompts = devices * self.layout.slots, devices * self.layout.prompts
        zeros, blank = jnp.zeros(count, jnp.int32), jnp.zeros((rows, self.new_tokens), jnp.float32)
        keys, own = self.queue.keys[zeros], cache.empty(self.model, count, columns)
        batch = slots.Batch(
            slots.Slots(zeros > 0, zeros, zeros, zeros, zeros, zeros, zeros, keys, own),
            slots.Prompts(
                jnp.zeros(prompts, jnp.int32), cache.empty(self.model, prompts, prompt_length)
            ),
            started=jnp.zeros(devices, jnp.int32),
        )
        nothing = Generation(blank.astype(jnp.int32), blank > 0, blank[:, 0] > 0, blank, blank)
        return _State(batch, jnp.zeros((), jnp.int32), nothing, jnp.zeros((), jnp.uint32))

    def _each(self, function: Callable[..., Tree], *sizes: int) -> Callable[..., Tree]:
        return parallel.on_each_device(functools.partial(function, self.layout, *sizes), self.mesh)


def _record(old: Generation, new: Generation, now: slots.Slots) -> Generation:
    row = jnp.where(now.live, now.row, len(old.finished))

    def write(whole: Array, x: Array) -> Array:
        return (whole.at[row, now.step] if whole.ndim == 2 else whole.at[row]).set(x, mode="drop")

    return jax.tree.map(write, old, new)
