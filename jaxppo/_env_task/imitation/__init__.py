"""Learning from demonstrations, before PPO starts."""

from jaxppo._env_task.imitation.reference import WithReference
from jaxppo._env_task.imitation.settings import Imitation
from jaxppo._env_task.imitation.stage import Imitator
