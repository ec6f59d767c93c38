"""The config of an RLHF run."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxppo._backends import compiler
from jaxppo._utils.messages import printable_errors
from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.build import build_task
from jaxppo.lm.stages.settings import RLHFSettings
from jaxppo.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLHFConfig(RLHFSettings):
    """What `train` needs to fine-tune a language model. Nothing is read until it builds its task.

    docs/reference/fields.md lists the fields.
    """

    @contextlib.contextmanager
    def _open(self, stored: Mapping[str, Any] | None) -> Iterator[Task[LanguageAgent]]:
        with printable_errors(), compiler.trimming_after_compilation():
            yield build_task(self, stored)
