"""The collectors that tasks on envs have, and rollouts of JAX envs as pure functions."""

from jaxppo.rollout._compiled import JaxCollector
from jaxppo.rollout._python import PythonCollector
from jaxppo.rollout._scan import Envs, Steps, reset, scan

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.rollout import observation_checks
from jaxppo.rollout._actor import placement_for
from jaxppo.rollout._compiled import MOST_ENDS
from jaxppo.rollout._player import check_choice
from jaxppo.rollout._python import env_seeds
from jaxppo.rollout._restarts import ResetPool
from jaxppo.rollout._rsl_rl import RslRlCollector
from jaxppo.rollout._stepped import SteppedJaxEnvs
from jaxppo.rollout._trajectories import trajectory_shapes

__all__ = ["Envs", "JaxCollector", "PythonCollector", "Steps", "reset", "scan"]
