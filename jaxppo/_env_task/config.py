"""The config of a run on an env."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxppo._env_task.agent import Agent
from jaxppo._env_task.build import open_task
from jaxppo._env_task.settings import EnvSettings
from jaxppo.task import Task

__all__ = ["Config"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(EnvSettings):
    """What `train` needs to learn a policy for an env. It is checked as soon as it is made.

    docs/reference/fields.md lists the fields.
    """

    def _open(
        self, stored: Mapping[str, Any] | None
    ) -> contextlib.AbstractContextManager[Task[Agent]]:
        return open_task(self, stored)
