"""Envs that Python steps. Worker processes import this package, so it must not import JAX."""

from jaxppo._python_envs import (
    api_checks,
    attributes,
    faults,
    infos,
    spaces,
    worker_count,
    worker_pool,
)
from jaxppo._python_envs.batch import (
    Actor,
    EnvGroup,
    PolicyInput,
    PythonEnvs,
    half_rows,
    transitions,
)
from jaxppo._python_envs.checked import CheckedEnvs
from jaxppo._python_envs.episodes import Episode, EpisodeEnd, EpisodeTracker, Outcome
from jaxppo._python_envs.faults import EnvFault, naming, shown
from jaxppo._python_envs.generators import OwnGenerators, seed_globals
from jaxppo._python_envs.infos import MOST_NAMES, Columns, columns, row_of
from jaxppo._python_envs.making import is_one_env, local_envs, make_registered, require_packages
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
from jaxppo._python_envs.readers import DICT_MASK, stack_masks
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
