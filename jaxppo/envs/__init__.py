"""The protocol for JAX envs, the built-in ones, and adapters for other libraries' envs."""

from jaxppo._python_envs import MiniGrid
from jaxppo.envs._brax import Brax
from jaxppo.envs._classic import Acrobot, CartPole, Pendulum
from jaxppo.envs._gymnax import Gymnax
from jaxppo.envs._pgx import Pgx
from jaxppo.envs._protocol import Env, Step
from jaxppo.envs._recall import Recall
from jaxppo.envs._rsl_rl import RslRl

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.envs._jaxmarl import agent_spec_of, reward_of
from jaxppo.envs._names import BUILT_IN, module_in, names_an_env
from jaxppo.envs._open import EnvLike, check_env, describe, env_name, open_env, validator_for
from jaxppo.envs._protocol import (
    THIS_STEP,
    as_step,
    attribute_of,
    logged_info,
    observed_like,
    reset_batch,
    restart_batch,
    restarts,
    step_batch,
    trajectory_info,
    warp_data_in,
    with_attributes,
)
from jaxppo.envs._rsl_rl import Packed, RslRlEnvs, vec_env_in
from jaxppo.envs._tensors import EnvLog, without_gradients
from jaxppo.envs._traced import runs_under_warp, traced

__all__ = [
    "Acrobot",
    "Brax",
    "CartPole",
    "Env",
    "Gymnax",
    "MiniGrid",
    "Pendulum",
    "Pgx",
    "Recall",
    "RslRl",
    "Step",
]
