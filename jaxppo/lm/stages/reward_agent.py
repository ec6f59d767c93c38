"""A trained reward model, for use outside training."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxppo._utils.messages import printable_errors
from jaxppo.lm.data import Prompt, TokenizationSettings, load_prompts
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    LanguagePolicy,
    LoRA,
    Params,
    ScorePolicy,
    save_adapter,
    save_pretrained,
)
from jaxppo.lm.rewards import LoadedRewardModel, RewardModel
from jaxppo.lm.stages.agent import RunOrigin, for_one_process
from jaxppo.types import Variables


def trainable_reward_model(
    source: model_files.Snapshot,
    tokenization: TokenizationSettings,
    template: str | None,
    lora: LoRA | None,
    **settings: Any,
) -> tuple[LoadedRewardModel, ScorePolicy]:
    """Opens a reward model with these `settings`, and makes the policy that trains it."""
    loaded = LoadedRewardModel(
        RewardModel(source, **settings),
        tokenization=tokenization,
        source=source,
        chat_template=template,
        by_adapters=bool(lora),
    )
    return loaded, ScorePolicy(model=loaded.model, temperature=1.0, lora=lora, source=source)


class RewardAgent:
    """Scores completions. It comes from `train` or `load`."""

    def __init__(
        self,
        reward_model: LoadedRewardModel,
        policy: LanguagePolicy,
        origin: RunOrigin,
        trained: Params,
        base: Params | None = None,
        *,
        copy: bool = True,
    ) -> None:
        self._policy, self._origin = policy, origin
        self._trained, self._base = for_one_process(trained, copy), for_one_process(base, False)
        variables = Variables(self.params, frozen={"reference": self._base})
        self._reward_model = reward_model.with_params(policy.actor(variables))

    def _compared_weights(self) -> Any:
        """What a resume compares, if a config holds this agent."""
        return self._origin.identity(self._trained)

    @property
    def params(self) -> dict[str, Params]:
        """The trained parameters, under `"actor"`: the whole model's, or adapters and the head."""
        return {"actor": self._trained}

    @printable_errors()
    def score(
        self, prompts: Prompt | Mapping[str, Any] | Sequence[Any], completions: str | Sequence[str]
    ) -> Any:
        """Returns an array with a score for each prompt and its completion. One gives a float."""
        single = isinstance(completions, str)
        texts: Any = [completions] if single else list(completions)
        given: Any = [prompts] if single else prompts
        if isinstance(given, str) or len(given) != len(texts):
            raise ValueError(f"There are {len(texts)} completions; give a list of as many prompts.")
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"A completion is {wrong[0]!r:.100}, but must be text.")
        if not texts:
            return np.zeros(0)
        scores = self._reward_model.score(load_prompts(given, keep_rows=True).prompts, texts)[0]
        return float(scores[0]) if single else scores

    @printable_errors()
    def save_pretrained(
        self, folder: str | os.PathLike[str], dtype: Literal["float32", "bfloat16"] = "float32"
    ) -> Path:
        """Writes a sequence classifier for transformers, with LoRA merged, and returns its path."""
        loaded = self._reward_model
        params = self._origin.for_export(self._policy, self._trained, self._base)
        inputs = loaded.tokenizer, loaded.model, params
        return save_pretrained(folder, *inputs, dtype=dtype, config_changes=loaded.config_changes)

    @printable_errors()
    def save_adapter(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the LoRA adapters and the head, as a folder that PEFT opens."""
        loaded = self._reward_model
        if self._policy.lora:
            self._origin.check(self._policy.source)
        inputs = loaded.tokenizer, loaded.model, self._policy.lora, self._trained
        return save_adapter(folder, *inputs, config_changes=loaded.config_changes)
