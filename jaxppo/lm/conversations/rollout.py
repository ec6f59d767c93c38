"""Samples conversations: the devices decode a turn, and the host steps the envs and tools."""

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
from jaxppo.lm.conversations.conversation import COUNTS, Conversation, StepResult
from jaxppo.lm.conversations.conversation_env import ConversationEnv
from jaxppo.lm.conversations.observations import ObservationEncoder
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

_MAX_GRACE_SECONDS = 5.0


class Transcripts(NamedTuple):
    """The conversations' messages and counts. Each list and array has one entry for each row."""

    prompts: list[Prompt]
    """The first messages."""
    messages: list[list[chats.Message]]
    """All later messages."""
    counts: dict[str, np.ndarray]


def sample_conversations(
    sampler: Sampler,
    env: ConversationEnv,
    variables: Variables,
    rows: Prompts,
    key: Array,
    *,
    scored: bool = True,
    with_reference: bool = True,
) -> tuple[Samples, Transcripts]:
    """Samples a conversation for each row, like `Sampler`. A row's text is its last reply."""
    devices = sampler.mesh.size if sampler.mesh else 1
    size = -(-sampler.batch_size // devices) * devices
    entropy = sharding.to_host(jax.random.key_data(key)).tolist()
    arrays, transcribed, computed = [], list[Any](), 0
    for first in range(0, len(rows), size):
        numbers = range(first, min(first + size, len(rows)))
        seeds = [_seed(entropy, row // sampler.group_size) for row in numbers]
        with contextlib.ExitStack() as closing:
            batch = _Batch(sampler, env, rows.take(numbers), seeds, size, closing)
            done, decoded = batch.run(variables, first, key)
        if scored:
            done = sampler.score(variables, batch.queue, done, with_reference)
        arrays.append((sharding.to_host(done), batch.counts))
        transcribed += zip(batch.prompts, batch.messages, batch.texts, strict=True)
        computed += decoded
    done, counts = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(rows)], *arrays)
    prompts, messages, texts = map(list, zip(*transcribed, strict=True))
    encoded, context = sampler.encode(prompts)
    samples = Samples(context, done, texts, encoded.truncated, done.mask.sum() / computed)
    return samples, Transcripts(prompts, messages, {name: counts[name] for name in COUNTS})


def _seed(entropy: list[int], group: int) -> int:
    return int(np.random.SeedSequence([*entropy, group]).generate_state(1)[0] >> 1)


class _Batch:
    """The rows that share one cache. Each process answers its own share of them."""

    def __init__(
        self,
        sampler: Sampler,
        env: ConversationEnv,
        rows: Prompts,
        seeds: list[int],
        size: int,
        closing: contextlib.ExitStack,
    ) -> None:
        self._sampler, self._env = sampler, env
        self._observations = ObservationEncoder(
            sampler.tokenizer, isinstance(env.form, ResponseParser)
        )
        self._is_shared = sampler.mesh is not None and processes.count() > 1
        own = processes.own_share(len(rows)) if self._is_shared else slice(None)
        numbers = range(len(rows))[own]
        with self._sharing_failures():
            opened, prompts = closing.enter_context(env.open(rows.take(numbers), seeds[own]))
        self._conversations: dict[int, Conversation] = dict(zip(numbers, opened, strict=True))
        self.prompts: list[Prompt] = [
            x if isinstance(x, str) else chats.Chat(x, arguments)
            for x, arguments in self._gather([(x, chats.arguments_of(x)) for x in prompts])
        ]
        self._context, self.texts = sampler.encode(self.prompts)[1], [""] * len(rows)
        self.messages: list[list[chats.Message]] = [[] for _ in range(len(rows))]
        self.counts = {name: np.zeros(size, np.int32) for name in COUNTS}
        self.queue, _ = sampler.queue(self._context, 0, size)

        blank: Any = np.zeros((size, sampler.max_new_tokens), np.float32)
        each: Any = np.zeros(size, np.int32)
        self._generation: Any = Generation(blank.astype("i4"), blank, blank, each, each > 0)
        self._sampled, self._rewards, self._finished = blank > 0, blank.copy(), each > 0
        self._pending: dict[int, concurrent.futures.Future] = {}

    def run(self, variables: Variables, first: int, key: Array) -> tuple[Completions, int]:
        """Runs all turns of the rows from number `first` on. Also returns the slots decoded."""
        sampler, size = self._sampler, len(self._finished)
        settings = dataclasses.replace(
            sampler, group_size=self._shared_prefix_size(size), batch_size=size
        ).settings
        numbers = sampler.placed(np.arange(first, first + size, dtype=np.int32))
        inputs = variables, self.queue, numbers, key
        batch = jitted(empty_batch)(settings, *inputs)
        live, waiting = np.arange(size) < len(self.prompts), 0
        computed, seconds = 0, 0.0
        while live.any() or waiting:
            if live.any():
                began, before = time.monotonic(), self._generation.length
                batch, *results = jitted(take_turn)(
                    settings, batch, *sampler.placed((self._generation, live)), *inputs
                )
                self._generation, decoded = sharding.to_host(results)
                computed, seconds = computed + int(decoded), time.monotonic() - began
                for row in np.flatnonzero(live).tolist():
                    self._start_step(row, before[row])
                waiting += live.sum()
            live = np.zeros(size, bool)
            for row, answer in self._answers(min(seconds, _MAX_GRACE_SECONDS)):
                live[row], waiting = self._finish_step(row, StepResult(*answer)), waiting - 1
        generation = self._generation
        exists = np.arange(sampler.max_new_tokens) < generation.length[:, None]
        arrays = generation.tokens, self._sampled, self._finished, generation.log_prob
        return Completions(*arrays, None, generation.value, exists, self._rewards), computed

    def _shared_prefix_size(self, size: int) -> int:
        """Returns how many rows may share one prefill of their prompt."""
        sampler = self._sampler
        each = size // (sampler.mesh.size if sampler.mesh else 1)
        shared = slots.Layout.of(each, each, sampler.group_size).group_size
        firsts = np.arange(len(self.prompts)) // shared * shared
        if all((x == x[firsts]).all() for x in self._context.values()):
            return shared
        warnings.warn(
            "The conversations of one group begin differently, so their scores cannot be compared. "
            "Give the env's reset a parameter named seed, and draw from nothing else.",
            TrainingWarning,
            stacklevel=2,
        )
        return 1

    def _start_step(self, row: int, start: int) -> None:
        sampler, generation = self._sampler, self._generation
        tokens, end = generation.tokens[row], generation.length[row]
        tail = tokens[start - 1 : start] if start else self._context["tokens"][row, -1:]
        reply = sampler.tokenizer.decode_after(
            tail.tolist(), tokens[start:end].tolist(), sampler.stop_tokens
        )
        self._sampled[row, start:end], self.texts[row] = True, reply
        self.counts["turns"][row] += 1
        if conversation := self._conversations.get(row):
            prompt = self._context["tokens"][row][self._context["mask"][row]].tolist()
            message = Reply(reply, tokens[start:end].tolist(), prompt + tokens[:start].tolist())
            self._pending[row] = conversation.answer(message, self._is_last(row))

    def _is_last(self, row: int) -> bool:
        is_full = self._generation.length[row] == self._sampler.max_new_tokens
        return bool(is_full or self.counts["turns"][row] == self._env.max_turns)

    def _answers(self, grace: float) -> list[tuple[int, Any]]:
        """Waits for one step, then `grace` seconds for more, as a fuller turn costs no more."""
        with self._sharing_failures():
            futures = self._pending.values()
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
            concurrent.futures.wait(futures, grace)
            ready = [row for row, future in self._pending.items() if future.done()]
            answers = [(row, self._pending.pop(row).result()) for row in ready]
            answers = [(row, x() if callable(x) else x) for row, x in answers]
        return self._gather(answers)

    def _finish_step(self, row: int, answer: StepResult) -> bool:
        """Records a step's reward and observation. Returns whether the row has another turn."""
        generation, end = self._generation, int(self._generation.length[row])
        self._rewards[row, end - 1] = answer.reward
        self._finished[row] = answer.done and generation.finished[row]
        self.messages[row].append(answer.message)
        for name in answer.counters:
            self.counts[name][row] += 1
        if not answer.messages or self._is_last(row):
            return False
        room, last = self._sampler.max_new_tokens - end - 1, int(generation.tokens[row, end - 1])
        observation = self._observations.between(
            self.prompts[row], last, answer.messages, room, answer.message
        )
        if observation is None:
            return False
        self.messages[row] += answer.messages
        generation.tokens[row, end : end + len(observation)] = observation
        generation.length[row] += len(observation)
        return True

    def _sharing_failures(self) -> contextlib.AbstractContextManager[None]:
        return processes.sharing_failures() if self._is_shared else contextlib.nullcontext()

    def _gather(self, items: list[Any]) -> list[Any]:
        return [x for part in processes.gather(items) for x in part] if self._is_shared else items
