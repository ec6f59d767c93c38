"""The configs of RLHF and of the supervised stages."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxppo._backends import compiler
from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, setting, with_default
from jaxppo._utils.messages import printable_errors
from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.build import build_task
from jaxppo.lm.stages.preference_losses import bradley_terry_loss, dpo_loss
from jaxppo.lm.stages.reward_agent import RewardAgent
from jaxppo.lm.stages.settings import RLHFSettings
from jaxppo.lm.stages.supervised import build as supervised
from jaxppo.lm.stages.supervised import objectives, setup
from jaxppo.lm.stages.supervised.settings import SupervisedSettings
from jaxppo.task import AgentType, Task
from jaxppo.types import Array, Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFConfig(RLHFSettings):
    """What `train` needs to fine-tune a language model. Nothing is read until it builds its task.

    docs/reference/fields.md lists the fields.
    """

    @contextlib.contextmanager
    def _open(self, stored: Mapping[str, Any] | None) -> Iterator[Task[LanguageAgent]]:
        with printable_errors(), compiler.trimming_after_compilation():
            yield build_task(self, stored)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Stage(SupervisedSettings[AgentType]):
    def _recipe(self) -> tuple[Callable[..., setup.StageSetup], objectives.Objective]:
        raise NotImplementedError

    @contextlib.contextmanager
    def _open(self, stored: Mapping[str, Any] | None) -> Iterator[Task[AgentType]]:
        with printable_errors(), compiler.trimming_after_compilation():
            yield supervised.build_task(self, stored, *self._recipe())


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFTConfig(_Stage[LanguageAgent]):
    """Supervised fine-tuning on texts, on completions, or on the assistant's turns in chats."""

    _kind = "sft"

    def _recipe(self) -> tuple[Callable[..., setup.StageSetup], objectives.Objective]:
        return functools.partial(setup.language_setup, pairs=False), objectives.NextToken()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardConfig(_Stage[RewardAgent]):
    """Trains a decoder or an encoder, with a score head, to rank chosen answers above rejected."""

    margin: float | Schedule = setting(
        0.0, "By how much the chosen should win. A row's own margin is added.", NON_NEGATIVE
    )
    loss: Callable[..., Array] = setting(
        bradley_terry_loss, "A function (chosen, rejected, margin) of one pair's scores."
    )

    _kind, _coefficient_fields = "reward", ("margin",)

    def _recipe(self) -> tuple[Callable[..., setup.StageSetup], objectives.Objective]:
        return setup.reward_setup, objectives.RankedScores(self.loss)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DPOConfig(_Stage[LanguageAgent]):
    """Direct preference optimisation, with `model` as the start and as the reference."""

    learning_rate: float | Schedule = with_default(SupervisedSettings, "learning_rate", 1e-6)
    beta: float | Schedule = setting(0.1, "The higher, the nearer to the reference.", POSITIVE)
    loss: Callable[..., Array] = setting(
        dpo_loss, "A function (chosen, rejected, beta) of one pair's lm.Likelihoods."
    )

    _kind, _coefficient_fields = "dpo", ("beta",)

    def _recipe(self) -> tuple[Callable[..., setup.StageSetup], objectives.Objective]:
        language = functools.partial(setup.language_setup, pairs=True)
        return language, objectives.RankedLikelihoods(self.loss)


STAGES: dict[str, Any] = {"sft": SFTConfig, "reward": RewardConfig, "dpo": DPOConfig}
"""By the name that a TOML file and a run's record give."""
