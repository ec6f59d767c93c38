"""Envs that Python steps. Worker processes import this package, so it must not import JAX."""

from jaxppo._python_envs.batch import EnvList, PythonEnvs, View
from jaxppo._python_envs.checked import CheckedEnvs
from jaxppo._python_envs.door import Door, Range
from jaxppo._python_envs.episodes import Ending, Episode, Outcome, Tally
from jaxppo._python_envs.faults import EnvFault, naming, shown
from jaxppo._python_envs.infos import MOST_NAMES, Columns, columns, row_of
from jaxppo._python_envs.playing import Actor, transitions
from jaxppo._python_envs.readers import DICT_MASK, stack_masks
from jaxppo._python_envs.registered import make_registered, require_packages
from jaxppo._python_envs.spaces import (
    as_actions,
    check_supported,
    is_nested,
    leaves,
    map_leaves,
    storage_dtype,
    to_json,
)
from jaxppo._python_envs.vector import VectorEnvs

__all__ = [
    "DICT_MASK",
    "MOST_NAMES",
    "Actor",
    "CheckedEnvs",
    "Columns",
    "Door",
    "Ending",
    "EnvFault",
    "EnvList",
    "Episode",
    "Outcome",
    "PythonEnvs",
    "Range",
    "Tally",
    "VectorEnvs",
    "View",
    "as_actions",
    "check_supported",
    "columns",
    "faults",
    "is_nested",
    "leaves",
    "make_registered",
    "map_leaves",
    "naming",
    "require_packages",
    "row_of",
    "shown",
    "spaces",
    "stack_masks",
    "storage_dtype",
    "to_json",
    "transitions",
    "worker_pool",
]
