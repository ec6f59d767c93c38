"""The look at its prompts that a run takes before it starts, and the plan that it prints."""

import warnings
from typing import NamedTuple

import numpy as np

from jaxppo._utils.messages import printable
from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import Input, Prompt, Prompts, Tokenizer, bucket
from jaxppo.lm.data import chats as _chats
from jaxppo.lm.models import Sampler
from jaxppo.lm.rewards import LoadedRewardModel
from jaxppo.lm.stages.fitting import Fitting
from jaxppo.lm.stages.plan_lines import excerpt, model_line
from jaxppo.lm.stages.settings import RLHFSettings

_ENVS_TRIED = 8


class Survey(NamedTuple):
    rows: int
    length: int
    """Of the longest prompt used, as it is padded."""
    columns: str
    notes: str
    example: str
    layouts: str
    kept: list[int]
    left_out: frozenset[int]


def survey(
    sampler: Sampler,
    judges: list[LoadedRewardModel],
    partner: ConversationEnv | None,
    prompts: Prompts,
    order: np.ndarray,
    most: int | None,
    origin: str,
) -> Survey:
    """Encodes the `most` that will be used, so that one which a model refuses stops the run now."""
    tokenizer, limit = sampler.tokenizer, sampler.max_prompt_tokens
    fitting, kept, lengths, cut = Fitting(sampler, partner, prompts, origin), [], [], 0
    shown: tuple[int, list[int]] = len(prompts), []

    def note(number: int, prompt: Prompt, encoded: Input) -> None:
        nonlocal cut, shown
        lengths.append(len(encoded.ids))
        cut, shown = cut + encoded.truncated, min(shown, (number, encoded.ids))
        for judge in judges:
            judge.encode(prompt, "a")  # Some templates refuse an empty answer.

    for number, prompt, encoded in fitting.first(order, most):
        kept.append(number)
        if encoded and not (partner and partner.pays):
            note(number, prompt, encoded)
    if partner and partner.pays:
        tried = prompts.take(np.resize(np.sort(kept), _ENVS_TRIED))
        with partner.open(tried, range(_ENVS_TRIED)) as (_, first_messages):
            sampler.encode(first_messages)
            for number, prompt in enumerate(first_messages):
                note(number, prompt, tokenizer.encode_prompt(prompt, limit))
        lengths.append(max(lengths) * 5 // 4)  # An env's later messages may be longer.
    left_out = frozenset(fitting.left_out)
    notes = {
        f"; {prompts.skipped_empty:,} empty left out": prompts.skipped_empty,
        f"; {len(left_out):,} too long left out": len(left_out),
        f"; {cut:,} of those used are too long, and keep their last {limit} tokens": cut,
    }
    if cut:
        warnings.warn(
            f"{origin}: {cut:,} are too long, and keep their last {limit:,} tokens.", stacklevel=2
        )
    return Survey(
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
    """A template ignores an argument that it does not know, such as a misspelt one."""
    policy = tokenizers[0]
    if policy.reading.legacy:
        return
    chats = [x for part in prompts for x in part.prompts if not isinstance(x, str)]
    given = [policy.reading.template_arguments, *map(_chats.arguments_of, chats)]
    names, columns = set().union(*given), {name for part in prompts for name in part.columns}
    if not (chats or (in_turns and policy.has_chat_template)):
        if names or columns & {"chat_template_kwargs", "enable_thinking", "reasoning_effort"}:
            message = "chat_template_kwargs has no effect: the prompts are plain text, not chats."
            warnings.warn(message, stacklevel=2)
        return
    astray = columns.intersection(_chats.USUAL_ARGUMENTS) - names
    if astray := astray.difference(_chats.unread(policy.pretrained, astray)):
        warnings.warn(
            f"The columns {sorted(astray)} go to the reward, and not to the chat template. To give "
            "them to it, put them in a column chat_template_kwargs.",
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


def overview(
    config: RLHFSettings,
    sampler: Sampler,
    partner: ConversationEnv | None,
    prompts: Survey,
    held_out: Survey | None = None,
) -> dict[str, str]:
    per_batch = config.batch_size // config.group_size
    draws = config.iterations * per_batch
    passes = np.format_float_positional(draws / prompts.rows, 4, fractional=False, trim="-")
    legacy = ", read as by the jaxppo that began this run" * sampler.tokenizer.reading.legacy
    lines = {
        "model": model_line(config, sampler.policy.model, sampler.tokenizer.source),
        "prompts": f"{prompts.rows:,}, in {passes} passes{prompts.notes}",
        "layout": prompts.layouts,
        "column": prompts.columns,
        "example": prompts.example + legacy,
        "rollout": (
            f"{config.algorithm}, {config.batch_size} completions of {per_batch} prompts, up to "
            f"{config.max_new_tokens} tokens each"
        ),
    }
    if config.redraws:
        lines["rollout"] += f", and up to {config.redraws} more batches for groups of equal scores"
    if config.prompts is None:
        lines["prompts"] = f"from the env{prompts.notes}"
    if partner:
        others = ["an env"] * partner.pays + [f"the tool {x.__name__}" for x in config.tools]
        lines["turns"] = f"up to {config.max_turns}, with {' and '.join(others)}"
        lines["a call"] = repr(partner.form.example) if partner.form else ""
    if held_out:
        other = held_out.columns not in ("", prompts.columns)
        columns = f", from the column {held_out.columns}" * other
        lines["held out"] = f"{held_out.rows:,} prompts{columns}{held_out.notes}"
    return {label: text for label, text in lines.items() if text}
