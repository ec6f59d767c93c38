"""Checks a run's prompts before it starts, and leaves out the chats that are too long.

Truncated, those would lose their system message and their tools.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxppo._utils.messages import printable
from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import Input, Prompt, Prompts, Tokenizer, bucket
from jaxppo.lm.data import chats as _chats
from jaxppo.lm.models import Sampler
from jaxppo.lm.rewards import LoadedRewardModel
from jaxppo.lm.stages.plan_lines import excerpt

_ENVS_TRIED = 8


def _short_enough(
    sampler: Sampler,
    env: ConversationEnv | None,
    rows: Prompts,
    order: Iterable[int],
    too_long: list[int],
) -> Iterator[tuple[int, Prompt, Input | None]]:
    """Yields the number, prompt and tokens of each row that fits, and lists those `too_long`.

    It is lazy, so that a short run on much data starts quickly. An env's prompts have no tokens.
    """
    for number in map(int, order):
        if not (prompt := rows.prompts[number]):
            yield number, prompt, None
            continue
        if env:
            prompt = env.first_messages(rows, number)
        encoded = sampler.tokenizer.encode_prompt(prompt, sampler.max_prompt_tokens)
        if encoded.truncated and not sampler.may_truncate(prompt):
            too_long.append(number)
        else:
            yield number, prompt, encoded


def _warn_of_long_chats(sampler: Sampler, origin: str, too_long: int, kept: int) -> None:
    if too_long:
        message = (
            f"{origin}: {too_long:,} chats are longer than the {sampler.max_prompt_tokens:,} "
            "tokens that max_prompt_tokens, or the model's positions less max_new_tokens, allow."
        )
        if not kept:
            raise ValueError(f"{message} That leaves no prompt.")
        warnings.warn(f"{message} They are left out.", stacklevel=2)


def without_long_chats(sampler: Sampler, env: ConversationEnv | None, rows: Prompts) -> Prompts:
    too_long: list[int] = []
    kept = [number for number, *_ in _short_enough(sampler, env, rows, range(len(rows)), too_long)]
    _warn_of_long_chats(sampler, "prompts", len(too_long), len(kept))
    return rows.take(kept)


class PromptStats(NamedTuple):
    rows: int
    length: int
    """Of the longest prompt used, as it is padded."""
    columns: str
    notes: str
    example: str
    layouts: str
    kept: list[int]
    left_out: frozenset[int]


def check_prompts(
    sampler: Sampler,
    reward_models: list[LoadedRewardModel],
    env: ConversationEnv | None,
    prompts: Prompts,
    order: np.ndarray,
    most: int | None,
    origin: str,
) -> PromptStats:
    """Encodes the `most` that will be used, so that one which a model refuses stops the run now."""
    tokenizer, limit = sampler.tokenizer, sampler.max_prompt_tokens
    kept, too_long, lengths, truncated = [], list[int](), [], 0
    shown: tuple[int, list[int]] = len(prompts), []

    def note(number: int, prompt: Prompt, encoded: Input) -> None:
        nonlocal truncated, shown
        lengths.append(len(encoded.ids))
        truncated, shown = truncated + encoded.truncated, min(shown, (number, encoded.ids))
        for reward_model in reward_models:
            reward_model.encode(prompt, "a")  # Some templates refuse an empty answer.

    usable = _short_enough(sampler, env, prompts, order, too_long)
    for number, prompt, encoded in itertools.islice(usable, most):
        kept.append(number)
        if encoded and not (env and env.gives_reward):
            note(number, prompt, encoded)
    _warn_of_long_chats(sampler, origin, len(too_long), len(kept))
    if env and env.gives_reward:
        tried = prompts.take(np.resize(np.sort(kept), _ENVS_TRIED))
        with env.open(tried, range(_ENVS_TRIED)) as (_, first_messages):
            sampler.encode(first_messages)
            for number, prompt in enumerate(first_messages):
                note(number, prompt, tokenizer.encode_prompt(prompt, limit))
        lengths.append(max(lengths) * 5 // 4)  # An env's later messages may be longer.
    left_out = frozenset(too_long)
    keep_end = f"are too long, and keep their last {limit} tokens"
    notes = {
        f"; {prompts.skipped_empty:,} empty left out": prompts.skipped_empty,
        f"; {len(left_out):,} too long left out": len(left_out),
        f"; {truncated:,} of those used {keep_end}": truncated,
    }
    if truncated:
        warnings.warn(
            f"{origin}: {truncated:,} are too long, and keep their last {limit:,} tokens.",
            stacklevel=2,
        )
    return PromptStats(
        rows=len(prompts) - len(left_out),
        length=min(bucket(max(lengths)), limit),
        columns=" or ".join(map(repr, prompts.prompt_columns)),
        notes="".join(note for note, count in notes.items() if count),
        example=_example(tokenizer, shown[1]),
        layouts=" and ".join(prompts.layouts),
        kept=kept,
        left_out=left_out,
    )


def _example(tokenizer: Tokenizer, ids: list[int]) -> str:
    return f"{excerpt(tokenizer.spell(ids))} ({len(ids):,} token{'s' * (len(ids) > 1)})"


def warn_of_unread_arguments(
    tokenizers: list[Tokenizer], prompts: list[Prompts], in_turns: bool
) -> None:
    """Warns of arguments that a chat template would silently ignore, such as a misspelt one."""
    policy = tokenizers[0]
    if policy.tokenization.legacy:
        return
    chats = [x for rows in prompts for x in rows.prompts if not isinstance(x, str)]
    given = [policy.tokenization.template_arguments, *map(_chats.arguments_of, chats)]
    names, columns = set().union(*given), {name for rows in prompts for name in rows.columns}
    if not (chats or (in_turns and policy.has_chat_template)):
        if names or columns & {"chat_template_kwargs", "enable_thinking", "reasoning_effort"}:
            message = "chat_template_kwargs has no effect: the prompts are plain text, not chats."
            warnings.warn(message, stacklevel=2)
        return
    misplaced = columns.intersection(_chats.USUAL_ARGUMENTS) - names
    if misplaced := misplaced.difference(_chats.unread(policy.pretrained, misplaced)):
        warnings.warn(
            f"The columns {sorted(misplaced)} go to the reward, and not to the chat template. To "
            "give them to it, put them in a column chat_template_kwargs.",
            stacklevel=2,
        )
    for tokenizer in tokenizers:
        names = set(_chats.unread(tokenizer.pretrained, names))
    if names:
        warnings.warn(
            f"The chat template of '{printable(policy.source)}' never reads {sorted(names)}, so "
            "giving that has no effect. Check the spelling, and that the model supports it.",
            stacklevel=2,
        )
