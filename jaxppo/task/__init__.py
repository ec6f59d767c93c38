"""A task: a policy, a collector and a learner, and the pure functions that they make."""

from jaxppo.task._task import Task, TrainState

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.task._hooks import AgentType as AgentType
from jaxppo.task._hooks import Check as Check
from jaxppo.task._hooks import Envs as Envs
from jaxppo.task._hooks import Footprint as Footprint
from jaxppo.task._hooks import Need as Need
from jaxppo.task._hooks import ResetPoolSize as ResetPoolSize
from jaxppo.task._hooks import Shapes as Shapes
from jaxppo.task._hooks import TaskHooks as TaskHooks
from jaxppo.task._hooks import Transfer as Transfer
from jaxppo.task._hooks import Warn as Warn
from jaxppo.task._hooks import Weights as Weights
from jaxppo.task._program_inputs import annealing_length as annealing_length
from jaxppo.task._program_inputs import without_inputs as without_inputs
from jaxppo.task._task import weights_of as weights_of

__all__ = ["Task", "TrainState"]
