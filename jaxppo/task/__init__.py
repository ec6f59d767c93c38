"""A task: a policy, a collector and a learner, and the pure functions that they make."""

from jaxppo.task._learners import LearnerProtocol
from jaxppo.task._task import Task, TrainState

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.task._hooks import AgentType as AgentType
from jaxppo.task._hooks import Check as Check
from jaxppo.task._hooks import Compilation as Compilation
from jaxppo.task._hooks import Envs as Envs
from jaxppo.task._hooks import Evaluator as Evaluator
from jaxppo.task._hooks import Footprint as Footprint
from jaxppo.task._hooks import Need as Need
from jaxppo.task._hooks import Pretraining as Pretraining
from jaxppo.task._hooks import Reporting as Reporting
from jaxppo.task._hooks import ResetPoolSize as ResetPoolSize
from jaxppo.task._hooks import Shapes as Shapes
from jaxppo.task._hooks import Storage as Storage
from jaxppo.task._hooks import TaskHooks as TaskHooks
from jaxppo.task._hooks import Transfer as Transfer
from jaxppo.task._hooks import Warn as Warn
from jaxppo.task._hooks import Weights as Weights
from jaxppo.task._hooks import plan_of as plan_of
from jaxppo.task._learners import has_field as has_field
from jaxppo.task._learners import optionals as optionals
from jaxppo.task._task import weights_of as weights_of

__all__ = ["LearnerProtocol", "Task", "TrainState"]
