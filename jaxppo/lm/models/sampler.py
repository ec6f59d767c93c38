"""Completes prompts, a generation batch at a time, for rollouts, evaluation and the agent."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._common import printable
from jaxppo._devices import sharding
from jaxppo.lm.data import Prompt, Tokenizer, bucket, chats
from jaxppo.lm.models.generation import generate
from jaxppo.lm.models.parallel import just_in_time
from jaxppo.lm.models.policy import Context, LanguagePolicy
from jaxppo.types import Array, Variables

_SHOWN_ROWS = 4
_SHOWN_PROMPT_CHARACTERS = 400


class Completions(NamedTuple):
    """Each array is `[rows, max_new_tokens]`, but for `finished`, `[rows]`."""

    tokens: Array
    mask: Array
    finished: Array
    log_prob: Array
    reference_log_prob: Array | None = None
    value: Array | None = None


class Samples(NamedTuple):
    context: dict[str, np.ndarray]
    completions: Completions
    texts: list[str]
    truncated: np.ndarray
    """bool [rows]: whether the prompt lost its beginning."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    policy: LanguagePolicy
    tokenizer: Tokenizer
    max_prompt_tokens: int
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    batch_size: int
    mesh: Mesh | None = None

    def __call__(
        self, variables: Variables, prompts: Sequence[Prompt], key: Array, *, scored: bool = True
    ) -> Samples:
        """Returns arrays on the host. `scored` adds the reference's log-probs and the values."""
        encoded = self.tokenizer.encode_prompts(prompts, self.max_prompt_tokens)
        parts = []
        for start in range(0, len(prompts), self.batch_size):
            # The last batch is filled up with its last row, so that it has the others' shape.
            rows = np.arange(start, start + self.batch_size, dtype=np.int32)
            rows = np.minimum(rows, len(prompts) - 1)
            length = bucket(int(encoded.mask[rows].sum(axis=1).max()))
            context = {
                "tokens": encoded.tokens[rows, -length:],
                "mask": encoded.mask[rows, -length:],
            }
            if self.mesh:
                context, rows = jax.device_put((context, rows), sharding.by_row(self.mesh))
            options = self.policy, self.max_new_tokens, self.stop_tokens, scored
            parts.append(sharding.to_host(_complete(*options, variables, context, rows, key)))
        whole = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(prompts)], *parts)
        texts = self.tokenizer.decode(whole.tokens, whole.mask, encoded, self.stop_tokens)
        context = {"tokens": encoded.tokens, "mask": encoded.mask}
        return Samples(context, whole, texts, encoded.truncated)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _complete(
    policy: LanguagePolicy,
    max_new_tokens: int,
    stop_tokens: tuple[int, ...],
    scored: bool,
    variables: Variables,
    context: Context,
    rows: Array,
    key: Array,
) -> Completions:
    actor = policy.actor(variables)
    # A row's key follows from its number, so neither batches nor devices change what is sampled.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    tokens, mask, finished, log_prob, hidden = generate(
        policy.model,
        actor,
        context["tokens"],
        context["mask"],
        keys,
        max_new_tokens=max_new_tokens,
        temperature=policy.temperature,
        stop_tokens=stop_tokens,
    )
    if not scored:
        return Completions(tokens, mask, finished, log_prob)
    # Each pass waits for the one before it, so that their activations are not held together.
    inputs = context, tokens, mask
    if policy.model.compute_dtype != "float32":
        # Cached decoding rounds differently from the learner's pass, and the ratio must start at 1.
        inputs, log_prob = just_in_time(inputs, log_prob)
        hidden, log_prob, _ = policy.read(actor, *inputs)
    inputs, log_prob = just_in_time(inputs, log_prob)
    value = policy.value(variables, hidden, *inputs)
    inputs, value = just_in_time(inputs, value)
    reference = policy.read(variables.frozen["reference"], *inputs)[1]
    return Completions(tokens, mask, finished, log_prob, reference, value)


def show(
    prompts: Sequence[Prompt], completions: Sequence[str], scores: np.ndarray | None = None
) -> str:
    """A few rows, spread over the batch, as text for people."""
    lines = []
    for row in np.unique(np.linspace(0, len(prompts) - 1, _SHOWN_ROWS).astype(int)):
        prompt = prompts[row]
        text = prompt if isinstance(prompt, str) else chats.as_text(prompt[-1:])
        if len(text) > _SHOWN_PROMPT_CHARACTERS:
            text = "..." + text[-_SHOWN_PROMPT_CHARACTERS:]
        score = "" if scores is None else f"[{scores[row]:.3g}] "
        lines.append(printable(f"{score}{text} | {completions[row]}").replace("\n", "\\n"))
    return "\n".join(lines)
