"""Envs that Python steps. Worker processes import this package, so it must not import JAX."""

from jaxppo._python_envs.batch import PythonEnvs, View
from jaxppo._python_envs.checked import CheckedEnvs
from jaxppo._python_envs.episodes import Ending, Episode, Outcome, Tally
from jaxppo._python_envs.faults import EnvFault, naming, shown
from jaxppo._python_envs.generators import OwnGenerators, seed_globals
from jaxppo._python_envs.infos import MOST_NAMES, Columns, columns, row_of
from jaxppo._python_envs.local import is_one_env, local_envs
from jaxppo._python_envs.minigrid import MiniGrid
from jaxppo._python_envs.multi_agent import (
    AGENT_KEY,
    GROUP_KEY,
    OWN_KEY,
    STATE_KEY,
    AgentGrouping,
    Group,
    MultiAgentSpec,
    group_for,
)
from jaxppo._python_envs.playing import Actor, transitions
from jaxppo._python_envs.readers import DICT_MASK, stack_masks
from jaxppo._python_envs.registered import make_registered, require_packages
from jaxppo._python_envs.spaces import (
    MASK_KEY,
    as_actions,
    check_supported,
    is_nested,
    leaves,
    like,
    map_leaves,
    storage_dtype,
    to_json,
)
from jaxppo._python_envs.validator import ObservationValidator, Range
from jaxppo._python_envs.vector import VectorEnvs

__all__ = [
    "AGENT_KEY",
    "DICT_MASK",
    "GROUP_KEY",
    "MASK_KEY",
    "MOST_NAMES",
    "OWN_KEY",
    "STATE_KEY",
    "Actor",
    "AgentGrouping",
    "CheckedEnvs",
    "Columns",
    "Ending",
    "EnvFault",
    "Episode",
    "Group",
    "MiniGrid",
    "MultiAgentSpec",
    "ObservationValidator",
    "Outcome",
    "OwnGenerators",
    "PythonEnvs",
    "Range",
    "Tally",
    "VectorEnvs",
    "View",
    "as_actions",
    "check_supported",
    "columns",
    "faults",
    "group_for",
    "is_nested",
    "is_one_env",
    "leaves",
    "like",
    "local_envs",
    "make_registered",
    "map_leaves",
    "naming",
    "require_packages",
    "row_of",
    "seed_globals",
    "shown",
    "spaces",
    "stack_masks",
    "storage_dtype",
    "to_json",
    "transitions",
    "worker_count",
    "worker_pool",
]
