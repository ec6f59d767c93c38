"""Takes turns between a batch of rows on the devices and their answers on the host."""

import concurrent.futures
import contextlib
import dataclasses
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._devices import processes, sharding
from jaxppo._utils.messages import TrainingWarning
from jaxppo.lm.conversations.calls import Reply, ResponseParser
from jaxppo.lm.conversations.conversation import COUNTS, Answer, Conversation
from jaxppo.lm.conversations.conversation_env import ConversationEnv
from jaxppo.lm.conversations.gaps import Gaps
from jaxppo.lm.data import Prompt, Prompts, chats
from jaxppo.lm.models import (
    Completions,
    Generation,
    Sampler,
    Samples,
    empty_batch,
    jitted,
    slots,
    take_turn,
)
from jaxppo.types import Array, Variables

_MOST_WAIT = 5.0


class Exchanges(NamedTuple):
    """Each list and array has one entry for each row."""

    prompts: list[Prompt]
    """The first messages."""
    messages: list[list[chats.Message]]
    """All that follow those."""
    counts: dict[str, np.ndarray]


def converse(
    sampler: Sampler,
    partner: ConversationEnv,
    variables: Variables,
    rows: Prompts,
    key: Array,
    *,
    scored: bool = True,
    with_reference: bool = True,
) -> tuple[Samples, Exchanges]:
    """As `Sampler`, for conversations. A row's text is its last reply."""
    devices = sampler.mesh.size if sampler.mesh else 1
    size = -(-sampler.batch_size // devices) * devices
    entropy = sharding.to_host(jax.random.key_data(key)).tolist()
    parts, computed = [], 0
    prompts: list[Prompt] = []
    messages: list[list[chats.Message]] = []
    texts: list[str] = []
    for first in range(0, len(rows), size):
        numbers = range(first, min(first + size, len(rows)))
        seeds = [_seed(entropy, row // sampler.group_size) for row in numbers]
        with contextlib.ExitStack() as closing:
            batch = _Batch(sampler, partner, rows.take(numbers), seeds, size, closing)
            done, decoded = batch.run(variables, first, key)
        if scored:
            done = sampler.score(variables, batch.queue, done, with_reference)
        parts.append((sharding.to_host(done), batch.counts))
        prompts += batch.prompts
        messages += batch.messages
        texts += batch.texts
        computed += decoded
    done, counts = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(rows)], *parts)
    encoded, context = sampler.encode(prompts)
    samples = Samples(context, done, texts, encoded.truncated, done.mask.sum() / computed)
    return samples, Exchanges(prompts, messages, {name: counts[name] for name in COUNTS})


def _seed(entropy: list[int], group: int) -> int:
    return int(np.random.SeedSequence([*entropy, group]).generate_state(1)[0] >> 1)


class _Batch:
    """The rows that share one cache. Each process answers its own share of them."""

    def __init__(
        self,
        sampler: Sampler,
        partner: ConversationEnv,
        rows: Prompts,
        seeds: list[int],
        size: int,
        closing: contextlib.ExitStack,
    ) -> None:
        self._sampler, self._partner = sampler, partner
        self._gaps = Gaps(sampler.tokenizer, isinstance(partner.form, ResponseParser))
        self._is_shared = sampler.mesh is not None and processes.count() > 1
        own = processes.own_share(len(rows)) if self._is_shared else slice(None)
        numbers = range(len(rows))[own]
        with self._sharing_failures():
            opened, prompts = closing.enter_context(partner.open(rows.take(numbers), seeds[own]))
        self._conversations: dict[int, Conversation] = dict(zip(numbers, opened, strict=True))
        self.prompts: list[Prompt] = [
            x if isinstance(x, str) else chats.Chat(x, arguments)
            for x, arguments in self._from_all([(x, chats.arguments_of(x)) for x in prompts])
        ]
        self._context, self.texts = sampler.encode(self.prompts)[1], [""] * len(rows)
        self.messages: list[list[chats.Message]] = [[] for _ in range(len(rows))]
        self.counts = {name: np.zeros(size, np.int32) for name in COUNTS}
        self.queue, _ = sampler.queue(self._context, 0, size)

        blank: Any = np.zeros((size, sampler.max_new_tokens), np.float32)
        each: Any = np.zeros(size, np.int32)
        self._now: Any = Generation(blank.astype("i4"), blank, blank, each, each > 0)
        self._sampled, self._paid, self._finished = blank > 0, blank.copy(), each > 0
        self._answering: dict[int, concurrent.futures.Future] = {}

    def run(self, variables: Variables, first: int, key: Array) -> tuple[Completions, int]:
        """`first` is the number of the first row. Also returns the slots that were decoded."""
        sampler, size = self._sampler, len(self._finished)
        settings = dataclasses.replace(
            sampler, group_size=self._seats(size), batch_size=size
        ).settings
        numbers = sampler.placed(np.arange(first, first + size, dtype=np.int32))
        inputs = variables, self.queue, numbers, key
        batch = jitted(empty_batch)(settings, *inputs)
        live, waiting = np.arange(size) < len(self.prompts), 0
        computed, seconds = 0, 0.0
        while live.any() or waiting:
            if live.any():
                began, before = time.monotonic(), self._now.length
                batch, *results = jitted(take_turn)(
                    settings, batch, *sampler.placed((self._now, live)), *inputs
                )
                self._now, decoded = sharding.to_host(results)
                computed, seconds = computed + int(decoded), time.monotonic() - began
                for row in np.flatnonzero(live).tolist():
                    self._ask(row, before[row])
                waiting += live.sum()
            live = np.zeros(size, bool)
            for row, answer in self._answers(min(seconds, _MOST_WAIT)):
                live[row], waiting = self._take(row, Answer(*answer)), waiting - 1
        now = self._now
        exists = np.arange(sampler.max_new_tokens) < now.length[:, None]
        arrays = now.tokens, self._sampled, self._finished, now.log_prob
        return Completions(*arrays, None, now.value, exists, self._paid), computed

    def _seats(self, size: int) -> int:
        sampler = self._sampler
        each = size // (sampler.mesh.size if sampler.mesh else 1)
        seats = slots.Layout.of(each, each, sampler.group_size).seats
        firsts = np.arange(len(self.prompts)) // seats * seats
        if all((x == x[firsts]).all() for x in self._context.values()):
            return seats
        warnings.warn(
            "The conversations of one group begin differently, so their scores cannot be compared. "
            "Give the env's reset a parameter named seed, and draw from nothing else.",
            TrainingWarning,
            stacklevel=2,
        )
        return 1

    def _ask(self, row: int, start: int) -> None:
        sampler, now = self._sampler, self._now
        tokens, end = now.tokens[row], now.length[row]
        tail = tokens[start - 1 : start] if start else self._context["tokens"][row, -1:]
        reply = sampler.tokenizer.decode_after(
            tail.tolist(), tokens[start:end].tolist(), sampler.stop_tokens
        )
        self._sampled[row, start:end], self.texts[row] = True, reply
        self.counts["turns"][row] += 1
        if conversation := self._conversations.get(row):
            prompt = self._context["tokens"][row][self._context["mask"][row]].tolist()
            said = Reply(reply, tokens[start:end].tolist(), prompt + tokens[:start].tolist())
            self._answering[row] = conversation.answer(said, self._is_last(row))

    def _is_last(self, row: int) -> bool:
        is_full = self._now.length[row] == self._sampler.max_new_tokens
        return bool(is_full or self.counts["turns"][row] == self._partner.max_turns)

    def _answers(self, patience: float) -> list[tuple[int, Any]]:
        """A turn costs the same for any number of rows, so the slow get about a turn's time."""
        with self._sharing_failures():
            futures = self._answering.values()
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
            concurrent.futures.wait(futures, patience)
            ready = [row for row, future in self._answering.items() if future.done()]
            answers = [(row, self._answering.pop(row).result()) for row in ready]
            answers = [(row, x() if callable(x) else x) for row, x in answers]
        return self._from_all(answers)

    def _take(self, row: int, answer: Answer) -> bool:
        """Returns whether the row has another turn."""
        now, end = self._now, int(self._now.length[row])
        self._paid[row, end - 1], self._finished[row] = (
            answer.paid,
            answer.done and now.finished[row],
        )
        self.messages[row].append(answer.said)
        for name in answer.counted:
            self.counts[name][row] += 1
        if not answer.messages or self._is_last(row):
            return False
        room, last = self._sampler.max_new_tokens - end - 1, int(now.tokens[row, end - 1])
        gap = self._gaps.between(self.prompts[row], last, answer.messages, room, answer.said)
        if gap is None:
            return False
        self.messages[row] += answer.messages
        now.tokens[row, end : end + len(gap)] = gap
        now.length[row] += len(gap)
        return True

    def _sharing_failures(self) -> contextlib.AbstractContextManager[None]:
        return processes.sharing_failures() if self._is_shared else contextlib.nullcontext()

    def _from_all(self, items: list[Any]) -> list[Any]:
        return [x for part in processes.gather(items) for x in part] if self._is_shared else items
