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
from jaxppo.lm.stages.supervised.objectives import NextToken, RankedLikelihoods, RankedScores
from jaxppo.lm.stages.supervised.settings import SupervisedSettings
from jaxppo.lm.stages.supervised.setup import language_setup, reward_setup
from jaxppo.task import Task
from jaxppo.types import Array, Schedule

_Opened = contextlib.AbstractContextManager[Task]


@contextlib.contextmanager
def _opened(build: Callable[..., Task], *arguments: Any) -> Iterator[Task]:
    with printable_errors(), compiler.trimming_after_compilation():
        yield build(*arguments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFConfig(RLHFSettings):
    """What `train` needs to fine-tune a language model. Nothing is read until it builds its task.

    docs/reference/fields.md lists the fields.
    """

    def _open(self, stored: Mapping[str, Any] | None) -> _Opened:
        return _opened(build_task, self, stored)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedSettings[LanguageAgent]):
    """Supervised fine-tuning on texts, on completions, or on the assistant's turns in chats."""

    _kind = "sft"

    def _open(self, stored: Mapping[str, Any] | None) -> _Opened:
        return _opened(supervised.build_task, self, stored, language_setup, NextToken())


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedSettings[RewardAgent]):
    """Trains a decoder or an encoder, with a score head, to rank chosen answers above rejected."""

    margin: float | Schedule = setting(
        0.0, "By how much the chosen should win. A row's own margin is added.", NON_NEGATIVE
    )
    loss: Callable[..., Array] = setting(
        bradley_terry_loss, "A function (chosen, rejected, margin) of one pair's scores."
    )

    _kind, _coefficient_fields = "reward", ("margin",)

    def _open(self, stored: Mapping[str, Any] | None) -> _Opened:
        return _opened(supervised.build_task, self, stored, reward_setup, RankedScores(self.loss))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedSettings[LanguageAgent]):
    """Direct preference optimisation, with `model` as the start and as the reference."""

    learning_rate: float | Schedule = with_default(SupervisedSettings, "learning_rate", 1e-6)
    beta: float | Schedule = setting(0.1, "The higher, the nearer to the reference.", POSITIVE)
    loss: Callable[..., Array] = setting(
        dpo_loss, "A function (chosen, rejected, beta) of one pair's lm.Likelihoods."
    )

    _kind, _coefficient_fields = "dpo", ("beta",)

    def _open(self, stored: Mapping[str, Any] | None) -> _Opened:
        setup = functools.partial(language_setup, pairs=True)
        return _opened(supervised.build_task, self, stored, setup, RankedLikelihoods(self.loss))


STAGES: dict[str, Any] = {"sft": SFTConfig, "reward": RewardConfig, "dpo": DPOConfig}
"""By the name that a TOML file and a run's record give."""
