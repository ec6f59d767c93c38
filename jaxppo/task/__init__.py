"""A task: a policy, a collector and a learner, and the pure functions that they make."""

from jaxppo.task._learners import LearnerProtocol
from jaxppo.task._task import Task, TrainState

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.task._hooks import (
    AgentType,
    Check,
    Columns,
    Compilation,
    Envs,
    Evaluator,
    Footprint,
    Need,
    Pretraining,
    Reporting,
    ResetPoolSize,
    Screened,
    Shapes,
    Storage,
    TaskHooks,
    Transfer,
    Warn,
    Weights,
    plan_of,
)
from jaxppo.task._learners import has_field, optionals
from jaxppo.task._task import weights_of

__all__ = ["LearnerProtocol", "Task", "TrainState"]
