"""A trained reward model, for use outside training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxppo._devices.entry_point import entry_point
from jaxppo.lm.data import Prompt, TokenizationSettings, load_prompts
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import LanguagePolicy, LoRA, Params, ScorePolicy
from jaxppo.lm.rewards import LoadedRewardModel, RewardModel
from jaxppo.lm.stages.agent import RunOrigin, TrainedModel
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


class RewardAgent(TrainedModel):
    """Scores completions. It comes from `train` or `load`."""

    def __init__(
        self,
        reward_model: LoadedRewardModel,
        policy: LanguagePolicy,
        record: Mapping[str, Any],
        trained: Params,
        base: Params | None = None,
        *,
        copy: bool = True,
    ) -> None:
        origin = RunOrigin(record["digests"])
        super().__init__(policy, reward_model.tokenizer, origin, trained, base, copy)
        self._export_options = {"config_changes": reward_model.config_changes}
        variables = Variables(self.params, frozen={"reference": self._base})
        self._reward_model = reward_model.with_params(policy.actor(variables))

    @entry_point()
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
