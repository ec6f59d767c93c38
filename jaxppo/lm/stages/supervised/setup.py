"""What differs between the stages: the model, how data are encoded for it, and its agent."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxppo.lm.data import (
    LossMasker,
    TokenizationSettings,
    Tokenizer,
    for_language_model,
    for_reward_model,
)
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    Architecture,
    LanguagePolicy,
    Params,
    Sampler,
    read_architecture,
)
from jaxppo.lm.stages.agent import LanguageAgent, RunOrigin
from jaxppo.lm.stages.reward_agent import RewardAgent, trainable_reward_model
from jaxppo.lm.stages.supervised.settings import SupervisedSettings
from jaxppo.lm.stages.trained_tokens import with_trained_tokens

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
    agent: Callable[[RunOrigin, Params, Params | None], Any]


def language_setup(
    config: SupervisedSettings,
    source: model_files.Snapshot,
    tokenization: TokenizationSettings,
    template: Any,
    resumed: Mapping[str, Any] | None,
    pairs: bool,
) -> StageSetup:
    model = read_architecture(source, compute_dtype=config.dtype, remat=config.remat)
    tokenizer = Tokenizer(source, model.vocab_size, tokenization, template)
    model = with_trained_tokens(model, config.lora, tokenizer, resumed)
    marker = LossMasker(tokenizer, max_length := _max_length(config, model, tokenization))
    new_tokens = min(_NEW_TOKENS, model.max_length // 2)
    sampling = {"max_new_tokens": new_tokens, "batch_size": _ROWS_GENERATED}
    policy = LanguagePolicy(
        model=model,
        temperature=1.0,
        lora=config.lora,
        source=source,
        budget=config.micro_batch_tokens,
    )

    def limits() -> dict[str, Any]:
        stops = tuple(sorted(marker.stop_tokens))
        return {"max_prompt_tokens": model.max_length - new_tokens, "stop_tokens": stops}

    def agent(origin: RunOrigin, trained: Params, base: Params | None) -> LanguageAgent:
        sampler = Sampler(policy=policy, tokenizer=tokenizer, **sampling, **limits())  # type: ignore[arg-type]
        return LanguageAgent(sampler, origin, trained, base)

    return StageSetup(
        policy=dataclasses.replace(policy, together=1 + pairs, keeps_reference=pairs),
        tokenizer=tokenizer,
        encode=for_language_model(marker, tokenizer),
        longest=max_length,
        stored=lambda: limits() | {"sampling": sampling | {"temperature": policy.temperature}},
        agent=agent,
    )


def reward_setup(
    config: SupervisedSettings,
    source: model_files.Snapshot,
    tokenization: TokenizationSettings,
    template: Any,
    resumed: Mapping[str, Any] | None,
) -> StageSetup:
    model = read_architecture(source, head="score", one_score=True)
    max_length = _max_length(config, model, tokenization)
    reward_model, policy = trainable_reward_model(
        source, tokenization, template, config.lora, max_length=max_length, dtype=config.dtype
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


def _max_length(
    config: SupervisedSettings, model: Architecture, tokenization: TokenizationSettings
) -> int:
    if (config.max_length or 0) > model.max_length:
        raise ValueError(
            f"max_length is {config.max_length}, but '{config.model}' has only {model.max_length} "
            "positions."
        )
    usual = _FIRST_EDITION_LENGTH if tokenization.edition == 1 else model.max_length
    return config.max_length or min(usual, model.max_length)
