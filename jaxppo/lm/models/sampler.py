"""Completes prompts, and scores the completions, for rollouts, evaluation and the agent."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler
from jaxppo._devices import programs, sharding
from jaxppo._utils.messages import printable
from jaxppo.lm.data import Prompt, TokenBatch, Tokenizer, chats
from jaxppo.lm.models import generation, slots
from jaxppo.lm.models.architecture import Architecture
from jaxppo.lm.models.completions import Context, LabeledMicroBatch, Rows
from jaxppo.lm.models.generation import DecodingSettings, Engine, Generation
from jaxppo.lm.models.policy import LanguagePolicy
from jaxppo.lm.models.token_sampling import StopStrings, TopKTopP
from jaxppo.types import Array, Tree, Variables

# One call of the program serves up to so many times the rows that it decodes at once.
_QUEUED_BATCHES = 16
_MOST_SCORINGS = 16
_SHOWN_ROWS = 4
_SHOWN_PROMPT_CHARACTERS = 400


class Completions(NamedTuple):
    """Sampled tokens. Each array is `[rows, max_new_tokens]`, but `finished` is `[rows]`."""

    tokens: Array
    mask: Array
    """The tokens that the model sampled."""
    finished: Array
    log_prob: Array
    reference_log_prob: Array | None = None
    value: Array | None = None
    exists: Array | None = None
    """With the answers between the model's turns. None: there are none."""
    env_reward: Array | None = None
    """What an env gave for each reply, on its last token."""

    @property
    def written(self) -> Array:
        return self.mask if self.exists is None else self.exists


class Samples(NamedTuple):
    context: dict[str, np.ndarray]
    completions: Completions
    texts: list[str]
    truncated: np.ndarray
    """bool [rows]: whether the prompt lost its beginning."""
    real_share: float
    """The tokens that were generated, as a share of the slots that were decoded."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    policy: LanguagePolicy
    tokenizer: Tokenizer
    max_prompt_tokens: int
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    batch_size: int
    """Rows that are decoded at once."""
    group_size: int = 1
    """So many rows in turn have the same prompt."""
    prompt_columns: int = 0
    """Prompts are padded to this many tokens at least, so that a run has one shape."""
    mesh: Mesh | None = None
    stop_strings: StopStrings | None = None
    logit_filter: TopKTopP = TopKTopP()  # noqa: RUF009
    rescores: bool = True
    """Whether the learner's pass replaces the log-probs of decoding, which rounds differently."""

    def __call__(
        self,
        variables: Variables,
        prompts: Sequence[Prompt],
        key: Array,
        *,
        scored: bool = True,
        with_reference: bool = True,
    ) -> Samples:
        """Samples to the host. `scored` adds the values and the reference's log-probs."""
        encoded, context = self.encode(prompts)
        size, results, computed = self.rows_per_call(len(prompts)), [], 0
        for start in range(0, len(prompts), size):
            queue, rows = self.queue(context, start, size)
            if scored and self.mesh:
                self._compile_scoring_ahead(variables, queue, with_reference)
            done, decoded = jitted(complete)(self.settings, variables, queue, rows, key)
            if scored:
                done = self.score(variables, queue, done, with_reference)
            results.append(sharding.to_host(done))
            computed += int(sharding.to_host(decoded))
        whole = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(prompts)], *results)
        texts = self.tokenizer.decode(whole.tokens, whole.mask, encoded, self.stop_tokens)
        return Samples(context, whole, texts, encoded.truncated, whole.mask.sum() / computed)

    def encode(self, prompts: Sequence[Prompt]) -> tuple[TokenBatch, dict[str, np.ndarray]]:
        encoded = self.tokenizer.encode_prompts(prompts, self.max_prompt_tokens)
        if not all(map(self.may_truncate, itertools.compress(prompts, encoded.truncated))):
            raise ValueError(
                f"A chat is longer than the {self.max_prompt_tokens:,} tokens that "
                "max_prompt_tokens, or the model's positions less max_new_tokens, allow. "
                "Truncated, it would lose its system message and its tools, so shorten it."
            )
        padding = max(self.prompt_columns - encoded.mask.shape[1], 0)
        context = {"tokens": encoded.tokens, "mask": encoded.mask}
        return encoded, jax.tree.map(lambda x: np.pad(x, [(0, 0), (padding, 0)]), context)

    def may_truncate(self, prompt: Prompt) -> bool:
        """Returns whether a prompt that is too long may be truncated on the left."""
        return isinstance(prompt, str) or self.tokenizer.tokenization.edition == 1

    def queue(self, context: dict[str, np.ndarray], start: int, size: int) -> tuple[Context, Array]:
        """Returns `size` of the prompts, and their numbers. Those past the last are empty."""
        rows = np.arange(start, start + size, dtype=np.int32)
        chosen = np.minimum(rows, len(context["mask"]) - 1)
        mask = context["mask"][chosen] & (rows == chosen)[:, None]
        return self.placed(({"tokens": context["tokens"][chosen], "mask": mask}, rows))

    def placed(self, rows: Tree) -> Tree:
        return jax.device_put(rows, sharding.by_row(self.mesh)) if self.mesh else rows

    def score(
        self, variables: Variables, queue: Context, done: Completions, with_reference: bool
    ) -> Completions:
        return self.scoring(with_reference)(variables, queue, self.placed(done))

    def _compile_scoring_ahead(self, variables: Variables, queue: Context, reference: bool) -> None:
        rows = queue["mask"]
        shape = len(rows), self.max_new_tokens
        like: Any = functools.partial(jax.ShapeDtypeStruct, sharding=rows.sharding)
        flags, numbers = like(shape, bool), like(shape, np.float32)
        done = Completions(
            like(shape, np.int32), flags, like(shape[:1], bool), numbers, None, numbers
        )
        self.scoring(reference).compile_ahead(variables, queue, done)

    def scoring(self, with_reference: bool) -> programs.Shared:
        return _scoring((self.policy, with_reference, self.scores_again), programs.trace_context())

    @property
    def scores_again(self) -> bool:
        return self.rescores and self.policy.model.compute_dtype != "float32"

    def stopping_at(self, strings: Sequence[str]) -> "Sampler":
        found = StopStrings.of(strings, self.tokenizer.spellings) if strings else None
        return dataclasses.replace(self, stop_strings=found)

    @property
    def can_stop(self) -> bool:
        return bool(self.stop_tokens or self.stop_strings)

    def rows_per_call(self, rows: int) -> int:
        """Rounds up to one of a few sizes. The empty rows that this adds cost next to nothing."""
        step = math.lcm(self.group_size, self.mesh.size if self.mesh else 1)
        batches = min(1 << (-(-rows // self.batch_size) - 1).bit_length(), _QUEUED_BATCHES)
        wanted = batches * self.batch_size
        # Each device takes its share in turn, so those with the empty rows would stand idle.
        return -(-(min(wanted, rows) if self.mesh else wanted) // step) * step

    @property
    def settings(self) -> "Settings":
        """What `complete` and `take_turn` are compiled for."""
        return self.policy, DecodingSettings(
            max_new_tokens=self.max_new_tokens,
            temperature=self.policy.temperature,
            stop_tokens=self.stop_tokens,
            stop_strings=self.stop_strings,
            logit_filter=self.logit_filter,
            group_size=self.group_size,
            batch_size=self.batch_size,
            budget=self.policy.budget,
        )


Settings = tuple[LanguagePolicy, DecodingSettings]


def complete(
    settings: Settings, variables: Variables, context: Context, rows: Array, key: Array
) -> tuple[Completions, Array]:
    """Generates completions. Their values are right only for a shared critic, or for none."""
    inputs = _for_engine(settings, variables, context, rows, key)
    new, computed = generation.to_the_end(*inputs)
    return Completions(new.tokens, new.mask, new.finished, new.log_prob, None, new.value), computed


def empty_batch(settings: Settings, *inputs: Tree) -> slots.Batch:
    """Makes the slots and the cache for a first turn. It takes what `complete` does."""
    return Engine.of(*_for_engine(settings, *inputs)).empty_batch()


def take_turn(
    settings: Settings, batch: slots.Batch, so_far: Generation, live: Array, *inputs: Tree
) -> tuple[slots.Batch, Generation, Array]:
    """Samples the next turn of the `live` rows. `inputs` are those of `complete`."""
    return Engine.of(*_for_engine(settings, *inputs)).take_turn(batch, so_far, live)


def _for_engine(
    settings: Settings, variables: Variables, context: Context, rows: Array, key: Array
) -> tuple[Any, ...]:
    policy, decoding = settings
    critic = variables.params["critic"]["head"] if policy.critic == "shared" else None
    # A row's key follows from its number, so neither batches nor devices change what is sampled.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    actor = policy.actor(variables)
    return policy.model, decoding, actor, context["tokens"], context["mask"], keys, critic


def score(
    settings: tuple[LanguagePolicy, bool, bool],
    variables: Variables,
    context: Context,
    done: Completions,
) -> Completions:
    """Adds what generation could not give, with only the passes that are needed for it."""
    policy, with_reference, again = settings
    variables = variables.replace(params=policy.casting(variables.params)(variables.params))
    wanted = {
        "log_prob": again,
        "value": again or isinstance(policy.critic, Architecture),
        "reference_log_prob": with_reference,
    }

    def add(totals: dict[str, Array], labeled: LabeledMicroBatch) -> dict[str, Array]:
        found, hidden = {}, None
        if again:
            hidden, log_prob, _ = policy.forward(policy.actor(variables), labeled)
            labeled, found["log_prob"] = labeled.after(log_prob)
        if wanted["value"]:
            labeled, found["value"] = labeled.after(policy.value(variables, labeled, hidden))
        if with_reference:
            found["reference_log_prob"] = policy.forward(variables.frozen["reference"], labeled)[1]
        return {name: x + labeled.as_rows(found[name]) for name, x in totals.items()}

    if not any(wanted.values()):
        return done
    shapes = {name: done.log_prob for name in wanted if wanted[name]}
    context = context | {"completion_mask": done.written}
    packed = policy.pack(variables, Rows(context, done.tokens, done.mask))
    return done._replace(**packed.fold(add, shapes))


@functools.lru_cache(_MOST_SCORINGS)
def _scoring(settings: tuple[LanguagePolicy, bool, bool], context: int) -> programs.Shared:
    """Makes the scoring program. With `context` in the key, new JAX settings bring a new one."""
    options = compiler.for_large_model()
    return programs.Shared(functools.partial(score, settings), compiler_options=options)


@functools.cache
def jitted(function: Any) -> Any:
    """Jits one of the functions that decode, with the options for a large model."""
    donated, options = (1,) if function is take_turn else (), compiler.for_large_model()
    return jax.jit(function, static_argnums=0, donate_argnums=donated, compiler_options=options)


def show(
    prompts: Sequence[Prompt], completions: Sequence[str], scores: np.ndarray | None = None
) -> str:
    """Formats a few rows, spread over the batch, for people to read."""
    lines = []
    for row in np.unique(np.linspace(0, len(prompts) - 1, _SHOWN_ROWS).astype(int)):
        prompt = prompts[row]
        text = prompt if isinstance(prompt, str) else chats.as_text(prompt[-1:])
        if len(text) > _SHOWN_PROMPT_CHARACTERS:
            text = "..." + text[-_SHOWN_PROMPT_CHARACTERS:]
        score = "" if scores is None else f"[{scores[row]:.3g}] "
        lines.append(printable(f"{score}{text} | {completions[row]}").replace("\n", "\\n"))
    return "\n".join(lines)
