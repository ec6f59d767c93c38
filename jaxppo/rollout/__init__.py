"""The collectors that tasks on envs have, and rollouts of JAX envs as pure functions."""

from jaxppo.rollout._compiled import JaxCollector
from jaxppo.rollout._host import PythonCollector
from jaxppo.rollout._scan import Envs, Steps, reset, scan

__all__ = ["Envs", "JaxCollector", "PythonCollector", "Steps", "reset", "scan"]
