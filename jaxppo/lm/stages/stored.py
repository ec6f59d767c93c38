"""What an RLHF run stores as JSON."""

import os
from pathlib import Path
from typing import Any

from jaxppo.lm.data import DATA, names_files
from jaxppo.lm.models import digests
from jaxppo.lm.rewards import LoadedRewardModel, RewardModel, reward_to_table
from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.sampling import turns_record
from jaxppo.lm.stages.settings import RLHFSettings, reward_parts_of
from jaxppo.lm.stages.start import StageStart


def record(config: RLHFSettings, start: StageStart, collector: RLHFCollector) -> dict[str, Any]:
    sampler, models = collector.sampler, collector.scorer.models if collector.scorer else {}
    by_role = {
        f"reward.{name}": models[part.reward]
        for name, part in reward_parts_of(config).items()
        if isinstance(part.reward, RewardModel)
    }
    if isinstance(config.critic, RewardModel):
        known = models.get(config.critic)
        by_role["critic"] = known or LoadedRewardModel(config.critic, None, start.tokenization)
    shared = start.record(sampler.policy, sampler.tokenizer)
    for role, loaded in by_role.items():
        shared["digests"] |= digests.of_model(role, loaded.model, loaded.tokenizer)
    if collector.supervised is not None:
        shared["digests"]["supervised_data"] = collector.supervised.fingerprint
    shared["digests"]["prompts"] = collector.prompts.fingerprint
    return {
        "kind": "rlhf",
        **shared,
        "stop_tokens": sampler.stop_tokens,
        "max_prompt_tokens": sampler.max_prompt_tokens,
        "reward": None if config.reward is None else reward_to_table(config.reward),
        **turns_record(config),
        "eval_prompts": file_names(config.eval_prompts),
    }


def file_names(prompts: Any) -> str | list[str] | None:
    if isinstance(prompts, str):
        return _file_name(prompts)
    return list(map(_file_name, prompts)) if names_files(prompts) else None


def _file_name(file: str | os.PathLike[str]) -> str:
    """Makes a path absolute, but for the presets' files, which move with jaxppo."""
    path = Path(file).expanduser().absolute()
    return path.name if path.parent == DATA else str(path)


def held_out_files(names: str | list[str] | None) -> list[Path]:
    """Undoes `file_names`."""
    return [DATA / name for name in ([names] if isinstance(names, str) else names or [])]
