"""Rebuilds the agent of any stage from its `run.json`."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxppo._utils.messages import printable, printable_errors
from jaxppo.lm.data import TokenizationSettings, Tokenizer
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    LanguagePolicy,
    LoRA,
    Params,
    Sampler,
    ScorePolicy,
    blank_params,
    digests,
    load_params,
    read_architecture,
)
from jaxppo.lm.rewards import LoadedRewardModel, RewardModel
from jaxppo.lm.stages.agent import LanguageAgent, Origin
from jaxppo.lm.stages.commits import stored_commit
from jaxppo.lm.stages.model_settings import loaded_dtype
from jaxppo.lm.stages.reward_agent import RewardAgent


@printable_errors()
def load_agent(
    run: Mapping[str, Any], read: Callable[..., Any], model: model_files.Source | None = None
) -> LanguageAgent | RewardAgent:
    """`read` gives the weights, given their shapes."""
    config, stored = run["config"], run["agent"]
    source, reading = starting_model(stored, model), TokenizationSettings.from_record(stored)
    origin = Origin(stored["digests"], config.get("prompt_column"), stored.get("turns"))
    lora, template = stored_lora(config), stored.get("chat_template")
    dtype = loaded_dtype(config, stored)
    if stored["kind"] == "reward":
        judge = LoadedRewardModel(
            RewardModel(source, max_length=stored["max_length"], dtype=dtype),
            reading=reading,
            source=source,
            chat_template=template,
            by_adapters=bool(lora),
        )
        policy: LanguagePolicy = ScorePolicy(
            model=judge.model, temperature=1.0, lora=lora, source=source
        )
        return RewardAgent(
            judge, policy, origin, *_weights(policy, judge.tokenizer, origin, read), copy=False
        )
    architecture = read_architecture(source, compute_dtype=dtype)
    tokens = tuple(stored.get("trained_tokens") or ())
    architecture = dataclasses.replace(architecture, trained_tokens=tokens)
    sampling = stored.get("sampling") or config  # RLHF has them among its fields.
    policy = LanguagePolicy(
        model=architecture, temperature=sampling["temperature"], lora=lora, source=source
    )
    sampler = Sampler(
        policy=policy,
        tokenizer=Tokenizer(source, architecture.vocab_size, reading, template),
        max_prompt_tokens=stored["max_prompt_tokens"],
        max_new_tokens=sampling["max_new_tokens"],
        stop_tokens=tuple(stored["stop_tokens"]),
        batch_size=sampling.get("generation_batch_size") or sampling["batch_size"],
    ).stopping_at(sampling.get("stop_strings", ()))
    return LanguageAgent(
        sampler, origin, *_weights(policy, sampler.tokenizer, origin, read), copy=False
    )


def starting_model(
    stored: Mapping[str, Any], moved: model_files.Source | None
) -> model_files.Snapshot:
    name, commits = moved or stored["model"], stored.get("commits", {})
    try:
        revision = stored_commit(commits, "model", name, None)
        source = TokenizationSettings.from_record(stored).open(name, revision)
        model_files.require_file(source.root, "config.json")
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} A run needs the model that it started from; if that has moved, name its new "
            "place with load(..., model=...) or --model."
        ) from None
    return source


def stored_lora(config: Mapping[str, Any]) -> LoRA | None:
    return config["lora"] and LoRA(**{k: v for k, v in config["lora"].items() if k != "type"})


def _weights(
    policy: LanguagePolicy, tokenizer: Tokenizer, origin: Origin, read: Callable[..., Any]
) -> tuple[Params, Params | None]:
    """The trained ones, and any base that they adapt."""
    source, base = policy.source, None
    if policy.lora:
        origin.check(source)
        base = load_params(source, policy.model, dtype=policy.model.frozen_dtype)
    known = origin.digests.get("model's tokenizer")
    if known and known != digests.of_tokenizer(tokenizer):
        warnings.warn(
            f"The tokenizer or chat template of '{printable(source)}' has changed since the run "
            "began, so the agent may read other tokens. Name the original with "
            "load(..., model=...) or --model.",
            stacklevel=2,
        )
    shapes = jax.eval_shape(lambda: policy.init(jax.random.key(0), blank_params).params)
    return read({"params": shapes}, ("params.critic", "return_moments"))["params"]["actor"], base
