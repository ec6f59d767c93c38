"""Fast, functional PPO in JAX.

The package has five layers, and each imports only from those before it:

    mathematics   types  masked  distributions  advantages  losses
    learning      descent  learner  method/  task/
    tasks         envs/  networks/  rollout/  _env_task/  lm/  dialogue/  convlab/
    runner        run/
    tools         _tools/  presets/  cli/

Names are imported on first use, so that an env worker process does not load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxppo._env_task import Agent as Agent
    from jaxppo._env_task import Config as Config
    from jaxppo._env_task import Imitation as Imitation
    from jaxppo._env_task import Scores as Scores
    from jaxppo._env_task import Team as Team
    from jaxppo._env_task import evaluate as evaluate
    from jaxppo._tools.load import load as load
    from jaxppo._tools.onnx import export_onnx as export_onnx
    from jaxppo._tools.plots import plot as plot
    from jaxppo._tools.plots import record_video as record_video
    from jaxppo._tools.sb3 import from_sb3 as from_sb3
    from jaxppo._tools.sweeps import Member as Member
    from jaxppo._tools.sweeps import SummaryRow as SummaryRow
    from jaxppo._tools.sweeps import SweepResult as SweepResult
    from jaxppo._tools.sweeps import sweep as sweep
    from jaxppo._utils.messages import TrainingWarning as TrainingWarning
    from jaxppo.advantages import discounted_returns as discounted_returns
    from jaxppo.advantages import gae as gae
    from jaxppo.method import Method as Method
    from jaxppo.run import Progress as Progress
    from jaxppo.run import Result as Result
    from jaxppo.run import dry_run as dry_run
    from jaxppo.run import train as train
    from jaxppo.task import Task as Task

__version__ = "0.1.0"

_HOMES = {
    "Agent": "_env_task",
    "Config": "_env_task",
    "Imitation": "_env_task",
    "Member": "_tools.sweeps",
    "Method": "method",
    "Progress": "run",
    "Result": "run",
    "Scores": "_env_task",
    "SummaryRow": "_tools.sweeps",
    "SweepResult": "_tools.sweeps",
    "Task": "task",
    "Team": "_env_task",
    "TrainingWarning": "_utils.messages",
    "discounted_returns": "advantages",
    "dry_run": "run",
    "evaluate": "_env_task",
    "export_onnx": "_tools.onnx",
    "from_sb3": "_tools.sb3",
    "gae": "advantages",
    "load": "_tools.load",
    "plot": "_tools.plots",
    "record_video": "_tools.plots",
    "sweep": "_tools.sweeps",
    "train": "run",
}
_MODULES = [
    *("advantages", "distributions", "envs", "learner", "losses", "masked", "networks"),
    *("convlab", "descent", "dialogue", "lm", "method", "presets", "rollout", "task", "types"),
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
