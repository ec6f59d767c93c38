"""What an RLHF run stores as JSON, and how an agent is made from that."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxppo.lm.data import DATA, Prompts, Reading, Tokenizer, names_files
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    LanguagePolicy,
    LoRA,
    Sampler,
    init_adapters,
    load_params,
    parameter_shapes,
    read_architecture,
)
from jaxppo.lm.models import digests as _digests
from jaxppo.lm.rewards import LoadedRewardModel, RewardModel, Scorer, reward_parts, reward_to_table
from jaxppo.lm.stages.agent import LanguageAgent, Origin
from jaxppo.lm.stages.commits import Commits, stored_commit
from jaxppo.lm.stages.settings import RLHFSettings


def record(
    config: RLHFSettings, sampler: Sampler, scorer: Scorer, prompts: Prompts, commits: Commits
) -> dict[str, Any]:
    tokenizer = sampler.tokenizer
    judges = {
        f"reward.{name}": scorer.models[part.reward]
        for name, part in reward_parts(config.reward).items()
        if isinstance(part.reward, RewardModel)
    }
    if isinstance(config.critic, RewardModel):
        known = scorer.models.get(config.critic)
        judges["critic"] = known or LoadedRewardModel(config.critic, reading=tokenizer.reading)
    digests = _digests.of_model("model", sampler.policy.model, tokenizer)
    for role, judge in judges.items():
        digests |= _digests.of_model(role, judge.model, judge.tokenizer)
    return {
        "kind": "rlhf",
        "model": tokenizer.source.name,
        "commits": commits,
        **tokenizer.reading.to_record(),
        "stop_tokens": sampler.stop_tokens,
        "max_prompt_tokens": sampler.max_prompt_tokens,
        "reward": reward_to_table(config.reward),
        "eval_prompts": _file_names(config.eval_prompts),
        "digests": digests | {"prompts": prompts.fingerprint},
    }


def eval_prompts_files(stored: Mapping[str, Any]) -> list[Path]:
    names = stored["eval_prompts"] or []
    return [DATA / name for name in ([names] if isinstance(names, str) else names)]


def _file_names(prompts: Any) -> str | list[str] | None:
    if isinstance(prompts, str):
        return _file_name(prompts)
    return list(map(_file_name, prompts)) if names_files(prompts) else None


def _file_name(file: str | os.PathLike[str]) -> str:
    """Absolute, but for the presets' files, which are wherever jaxppo is installed."""
    path = Path(file).expanduser().absolute()
    return path.name if path.parent == DATA else str(path)


def load_agent(
    run: Mapping[str, Any], read: Callable[..., Any], model: model_files.Source | None = None
) -> LanguageAgent:
    """Rebuilds the agent of a `run.json`. `read` gives the weights, given their shapes."""
    config, stored = run["config"], run["agent"]
    name, reading = model or stored["model"], Reading.from_record(stored)
    try:
        source = reading.open(name, stored_commit(stored.get("commits", {}), "model", name, None))
        architecture = read_architecture(source, compute_dtype=config["dtype"])
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} A run needs the model that it started from; if that has moved, name its new "
            "place with load(..., model=...) or --model."
        ) from None
    lora = config["lora"] and LoRA(**{k: v for k, v in config["lora"].items() if k != "type"})
    shapes, base = parameter_shapes(architecture), None
    origin = Origin(stored["digests"], config["prompt_column"])
    if lora:
        origin.check(source)
        new_adapters = functools.partial(init_adapters, lora, architecture)
        shapes = jax.eval_shape(new_adapters, jax.random.key(0))
        base = load_params(source, architecture)
    tokenizer = Tokenizer(source, architecture.vocab_size, reading)
    if (known := origin.digests.get("model's tokenizer")) and known != _digests.of_tokenizer(
        tokenizer
    ):
        warnings.warn(
            f"The tokenizer or chat template of '{source}' has changed since the run began, so the "
            "agent may read other tokens. Name the original with load(..., model=...) or --model.",
            stacklevel=2,
        )
    sampler = Sampler(
        policy=LanguagePolicy(
            model=architecture, temperature=config["temperature"], lora=lora, source=source
        ),
        tokenizer=tokenizer,
        max_prompt_tokens=stored["max_prompt_tokens"],
        max_new_tokens=config["max_new_tokens"],
        stop_tokens=tuple(stored["stop_tokens"]),
        batch_size=config["generation_batch_size"] or config["batch_size"],
    )
    actor = read({"params": {"actor": shapes}}, ("params.critic", "return_moments"))["params"][
        "actor"
    ]
    return LanguageAgent(sampler, origin, actor, base, copy=False)
