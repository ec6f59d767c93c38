"""Compiled sampling in turns: each row keeps its slot and its cache while the host answers it.

A row's input 0 is its prompt's last token, and input `n` is token `n - 1` of its completion. So
column `n` holds the keys of input `n`, and the token that is chosen after it.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo.lm.models import cache, choosing, decoder, head, packing, parallel
from jaxppo.lm.models.architecture import Params
from jaxppo.lm.models.completions import Context
from jaxppo.lm.models.policy import LanguagePolicy
from jaxppo.lm.models.sampler import jitted
from jaxppo.types import Array, Variables

# Of another's tokens, a row reads so many at once.
_READ_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the programs are compiled for."""

    policy: LanguagePolicy
    columns: int
    stop_tokens: tuple[int, ...]
    stop_strings: choosing.StopStrings | None
    cut: choosing.Cut
    seats: int
    """So many rows in turn have the same prompt, and share its keys and values."""


class Start(NamedTuple):
    """What no turn changes."""

    prompts: list[cache.KeysAndValues]
    lengths: Array
    """[prompts]: in that cache, which lacks the last token."""
    first_inputs: Array
    keys: Array


class Turn(NamedTuple):
    """The first three are `[rows, columns]`, and the others `[rows]`."""

    tokens: Array
    log_prob: Array
    value: Array
    """A shared critic's, or else 0."""
    read: Array
    """The inputs that are in the row's cache."""
    length: Array
    """The tokens that the row has."""
    stopped: Array
    """Whether its last turn ended before the columns did."""


def begin(
    rules: Rules, variables: Variables, context: Context, rows: Array, key: Array
) -> tuple[Start, list[cache.KeysAndValues]]:
    """Reads the prompts. Also returns the rows' own, empty cache."""
    return jitted(_begin)(rules, variables, context, rows, key)


def take_turn(
    rules: Rules,
    variables: Variables,
    start: Start,
    own: list[cache.KeysAndValues],
    turn: Turn,
    live: Array,
) -> tuple[list[cache.KeysAndValues], Turn, Array]:
    """The `live` rows read what is new to them, and reply. Also returns the slots decoded.

    What a row samples depends on its key and its tokens alone, not on which others are live.
    """
    return jitted(_take_turn, donate_argnums=3)(rules, variables, start, own, turn, live)


def _begin(
    rules: Rules, variables: Variables, context: Context, rows: Array, key: Array
) -> tuple[Start, list[cache.KeysAndValues]]:
    policy, mask = rules.policy, context["mask"][:: rules.seats]
    model, width = policy.model, mask.shape[1]
    decoder.check_length(model, width + rules.columns - 1)
    tokens = packing.aligned(context["tokens"][:: rules.seats], mask)[0]
    lengths, blank = jnp.maximum(mask.sum(axis=1) - 1, 0), cache.empty(model, len(mask), width)
    prompts = cache.prefill(model, policy.actor(variables), tokens, lengths, blank, policy.budget)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    both = (
        Start(prompts, lengths, context["tokens"][:, -1], keys),
        cache.empty(model, len(rows), rules.columns),
    )
    return parallel.on_each_device(lambda x: x, parallel.mesh_of(variables))(both)


def _take_turn(
    rules: Rules,
    variables: Variables,
    start: Start,
    own: list[cache.KeysAndValues],
    turn: Turn,
    live: Array,
) -> tuple[list[cache.KeysAndValues], Turn, Array]:
    policy, model, mesh = rules.policy, rules.policy.model, parallel.mesh_of(variables)
    params = policy.actor(variables)
    table = head.cast(model, params)
    params = params | {"layers": parallel.cast_matrices(params["layers"], model.compute_dtype)}
    feed = functools.partial(_feed, rules, params, start)

    def catch_up(state: tuple) -> tuple:
        own, now = state
        count = jnp.where(live, jnp.minimum(now.length - now.read, _READ_AT_ONCE), 0)
        return feed(own, now, count, _READ_AT_ONCE)[1], now._replace(read=now.read + count)

    def decode(state: tuple) -> tuple:
        own, now, going, matched, steps = state
        hidden, own = feed(own, now, going.astype(jnp.int32), 1)
        logits = head.logits(model, table, hidden[:, 0] / (policy.temperature or 1.0))
        keys = jax.vmap(jax.random.fold_in)(start.keys, now.length)
        token, log_prob = choosing.sample(logits, keys if policy.temperature else None, rules.cut)
        matched, stopped = choosing.stops(rules.stop_tokens, rules.stop_strings, matched, token)
        value = jnp.zeros_like(log_prob)
        if policy.critic == "shared":
            critic = variables.params["critic"]["head"]
            value = (hidden[:, 0] * critic["kernel"]).sum(axis=1) + critic["bias"]
        here = going[:, None] & (jnp.arange(rules.columns) == now.length[:, None])
        now = Turn(
            tokens=jnp.where(here, token[:, None], now.tokens),
            log_prob=jnp.where(here, log_prob[:, None], now.log_prob),
            value=jnp.where(here, value[:, None], now.value),
            read=now.read + going,
            length=now.length + going,
            stopped=jnp.where(going, stopped, now.stopped),
        )
        return own, now, going & ~stopped & (now.length < rules.columns), matched, steps + 1

    own, turn = jax.lax.while_loop(
        lambda state: (live & (state[1].read < state[1].length)).any(), catch_up, (own, turn)
    )
    first = own, turn, live, jnp.zeros_like(turn.length), jnp.zeros((), jnp.int32)
    own, turn, *_, steps = jax.lax.while_loop(lambda state: state[2].any(), decode, first)
    return parallel.on_each_device(lambda x: x, mesh)(own), turn, steps * len(live)


def _feed(
    rules: Rules,
    params: Params,
    start: Start,
    own: list[cache.KeysAndValues],
    now: Turn,
    count: Array,
    most: int,
) -> tuple[Array, list[cache.KeysAndValues]]:
    """Gives each row its next `count` inputs. Returns the hidden states and the cache."""
    wanted = jnp.arange(most) < count[:, None]
    columns = jnp.where(wanted, now.read[:, None] + jnp.arange(most), 0)
    inputs = jnp.concatenate([start.first_inputs[:, None], now.tokens], axis=1)
    view = functools.partial(
        cache.Continued,
        prompt_lengths=start.lengths,
        columns=jnp.where(wanted, columns, rules.columns),
        mesh=parallel.mesh_of(params),
    )
    return decoder.extend(
        rules.policy.model,
        params,
        jnp.take_along_axis(inputs, columns, axis=1),
        start.lengths.repeat(rules.seats)[:, None] + columns,
        [view(prompts=x, own=y) for x, y in zip(start.prompts, own, strict=True)],
    )
