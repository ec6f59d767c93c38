"""What differs between the stages: the model, how data are encoded for it, and its agent."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxppo.lm.data import LossMasker, Tokenizer, for_language_model, for_reward_model
from jaxppo.lm.models import Architecture, LanguagePolicy, Params, read_architecture
from jaxppo.lm.stages.agent import recorded_agent
from jaxppo.lm.stages.reward_agent import RewardAgent, trainable_reward_model
from jaxppo.lm.stages.start import StageStart

_FIRST_EDITION_LENGTH, _NEW_TOKENS, _ROWS_GENERATED = 1024, 256, 32
# An encoder's attention is computed between all the slots of a micro-batch.
_ENCODER_BUDGET = 1024


class StageSetup(NamedTuple):
    policy: LanguagePolicy
    tokenizer: Tokenizer
    encode: Any
    longest: int
    """The most tokens that `encode` gives for a row."""
    stored: Callable[[], Mapping[str, Any]]
    """What `load` needs besides the usual. It is known once the data have been read."""
    agent: Callable[[Mapping[str, Any], Params, Params | None], Any]
    """Takes the run's record, the trained weights and any base."""


def language_setup(start: StageStart, template: Any, pairs: bool = False) -> StageSetup:
    policy, tokenizer = start.language_model(template)
    policy = dataclasses.replace(policy, budget=start.config.micro_batch_tokens)
    masker = LossMasker(tokenizer, max_length := _max_length(start, policy.model))
    new_tokens = min(_NEW_TOKENS, policy.model.max_length // 2)
    sampling = {"max_new_tokens": new_tokens, "batch_size": _ROWS_GENERATED, "temperature": 1.0}
    return StageSetup(
        policy=dataclasses.replace(policy, together=1 + pairs, keeps_reference=pairs),
        tokenizer=tokenizer,
        encode=for_language_model(masker, tokenizer),
        longest=max_length,
        stored=lambda: {
            "max_prompt_tokens": policy.model.max_length - new_tokens,
            "stop_tokens": tuple(sorted(masker.stop_tokens)),
            "sampling": sampling,
        },
        agent=functools.partial(recorded_agent, policy, tokenizer),
    )


def reward_setup(start: StageStart, template: Any) -> StageSetup:
    config, source = start.config, start.source
    max_length = _max_length(start, read_architecture(source, head="score", one_score=True))
    reward_model, policy = trainable_reward_model(
        source, start.tokenization, template, config.lora, max_length=max_length, dtype=start.dtype
    )
    policy = dataclasses.replace(
        policy,
        model=dataclasses.replace(reward_model.model, remat=config.remat),
        budget=config.micro_batch_tokens
        or (None if reward_model.model.is_decoder else _ENCODER_BUDGET),
        together=2,
        keeps_reference=False,
    )
    return StageSetup(
        policy=policy,
        tokenizer=reward_model.tokenizer,
        encode=for_reward_model(reward_model.encode, reward_model.tokenizer),
        longest=max_length + 1,
        stored=lambda: {"max_length": max_length, "config_changes": reward_model.config_changes},
        agent=functools.partial(RewardAgent, reward_model, policy),
    )


def _max_length(start: StageStart, model: Architecture) -> int:
    config = start.config
    if (config.max_length or 0) > model.max_length:
        raise ValueError(
            f"max_length is {config.max_length}, but '{config.model}' has only {model.max_length} "
            "positions."
        )
    usual = _FIRST_EDITION_LENGTH if start.tokenization.edition == 1 else model.max_length
    return config.max_length or min(usual, model.max_length)
