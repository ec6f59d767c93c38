"""Fast, functional PPO in JAX.

Names are imported on first use, so that an env worker process does not load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxppo._evaluation import Scores as Scores
    from jaxppo._evaluation import evaluate as evaluate
    from jaxppo._imitation.settings import Imitation as Imitation
    from jaxppo._load import load as load
    from jaxppo._study.plot import plot as plot
    from jaxppo._study.results import Member as Member
    from jaxppo._study.results import SummaryRow as SummaryRow
    from jaxppo._study.results import SweepResult as SweepResult
    from jaxppo._study.sweep import sweep as sweep
    from jaxppo._study.video import record_video as record_video
    from jaxppo._warn import TrainingWarning as TrainingWarning
    from jaxppo.advantages import discounted_returns as discounted_returns
    from jaxppo.advantages import gae as gae
    from jaxppo.agent import Agent as Agent
    from jaxppo.config import Config as Config
    from jaxppo.method import Method as Method
    from jaxppo.run._memory import dry_run as dry_run
    from jaxppo.run._progress import Progress as Progress
    from jaxppo.run._results import Result as Result
    from jaxppo.run._train import train as train
    from jaxppo.task import Task as Task

__version__ = "0.1.0"

_HOMES = {
    "Agent": "agent",
    "Config": "config",
    "Imitation": "_imitation.settings",
    "Member": "_study.results",
    "Method": "method",
    "Progress": "run._progress",
    "Result": "run._results",
    "Scores": "_evaluation",
    "SummaryRow": "_study.results",
    "SweepResult": "_study.results",
    "Task": "task",
    "TrainingWarning": "_warn",
    "discounted_returns": "advantages",
    "dry_run": "run._memory",
    "evaluate": "_evaluation",
    "gae": "advantages",
    "load": "_load",
    "plot": "_study.plot",
    "record_video": "_study.video",
    "sweep": "_study.sweep",
    "train": "run._train",
}
_MODULES = [
    *("advantages", "distributions", "envs", "learner", "losses", "masked", "networks"),
    *("descent", "dialogue", "lm", "method", "presets", "rollout", "task", "types"),
]

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxppo.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxppo.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxppo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
