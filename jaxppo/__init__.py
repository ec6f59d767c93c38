"""Fast, functional PPO in JAX.

The package has five floors, and each imports only from those before it:

    mathematics   types  masked  distributions  advantages  losses
    learning      descent  learner  method/  task
    tasks         envs/  networks/  rollout/  _control/  lm/  dialogue/  convlab/
    runner        run/
    tools         _sweeps/  _plots/  _onnx/  presets/  cli/

Names are imported on first use, so that an env worker process does not load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxppo import _common

if TYPE_CHECKING:
    from jaxppo._common import TrainingWarning as TrainingWarning
    from jaxppo._control import Imitation as Imitation
    from jaxppo._control import Scores as Scores
    from jaxppo._control import Team as Team
    from jaxppo._control import evaluate as evaluate
    from jaxppo._load import load as load
    from jaxppo._onnx import export_onnx as export_onnx
    from jaxppo._plots import plot as plot
    from jaxppo._plots import record_video as record_video
    from jaxppo._sweeps import Member as Member
    from jaxppo._sweeps import SummaryRow as SummaryRow
    from jaxppo._sweeps import SweepResult as SweepResult
    from jaxppo._sweeps import sweep as sweep
    from jaxppo.advantages import discounted_returns as discounted_returns
    from jaxppo.advantages import gae as gae
    from jaxppo.agent import Agent as Agent
    from jaxppo.config import Config as Config
    from jaxppo.method import Method as Method
    from jaxppo.run import Progress as Progress
    from jaxppo.run import Result as Result
    from jaxppo.run import dry_run as dry_run
    from jaxppo.run import train as train
    from jaxppo.task import Task as Task

__version__ = "0.1.0"

_HOMES = {
    "Agent": "agent",
    "Config": "config",
    "Imitation": "_control",
    "Member": "_sweeps",
    "Method": "method",
    "Progress": "run",
    "Result": "run",
    "Scores": "_control",
    "SummaryRow": "_sweeps",
    "SweepResult": "_sweeps",
    "Task": "task",
    "Team": "_control",
    "TrainingWarning": "_common",
    "discounted_returns": "advantages",
    "dry_run": "run",
    "evaluate": "_control",
    "export_onnx": "_onnx",
    "gae": "advantages",
    "load": "_load",
    "plot": "_plots",
    "record_video": "_plots",
    "sweep": "_sweeps",
    "train": "run",
}
_MODULES = [
    *("advantages", "distributions", "envs", "learner", "losses", "masked", "networks"),
    *("convlab", "descent", "dialogue", "lm", "method", "presets", "rollout", "task", "types"),
]

__all__ = [*_HOMES, *_MODULES]

_common.forward_old_modules()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxppo.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxppo.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxppo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
