"""The protocol for JAX envs, the built-in ones, and adapters for other libraries' envs."""

from jaxppo._python_envs import MiniGrid
from jaxppo.envs._brax import Brax
from jaxppo.envs._classic import Acrobot, CartPole, Pendulum
from jaxppo.envs._gymnax import Gymnax
from jaxppo.envs._pgx import Pgx
from jaxppo.envs._protocol import Env, Step
from jaxppo.envs._recall import Recall

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.envs._jaxmarl import agent_spec_of as agent_spec_of
from jaxppo.envs._jaxmarl import reward_of as reward_of
from jaxppo.envs._names import BUILT_IN as BUILT_IN
from jaxppo.envs._names import module_in as module_in
from jaxppo.envs._names import names_an_env as names_an_env
from jaxppo.envs._open import EnvLike as EnvLike
from jaxppo.envs._open import check_env as check_env
from jaxppo.envs._open import describe as describe
from jaxppo.envs._open import env_name as env_name
from jaxppo.envs._open import open_env as open_env
from jaxppo.envs._open import validator_for as validator_for
from jaxppo.envs._protocol import THIS_STEP as THIS_STEP
from jaxppo.envs._protocol import as_step as as_step
from jaxppo.envs._protocol import attribute_of as attribute_of
from jaxppo.envs._protocol import logged_info as logged_info
from jaxppo.envs._protocol import observed_like as observed_like
from jaxppo.envs._protocol import reset_batch as reset_batch
from jaxppo.envs._protocol import restart_batch as restart_batch
from jaxppo.envs._protocol import restarts as restarts
from jaxppo.envs._protocol import step_batch as step_batch
from jaxppo.envs._protocol import trajectory_info as trajectory_info
from jaxppo.envs._protocol import warp_data_in as warp_data_in
from jaxppo.envs._protocol import with_attributes as with_attributes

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
    "Step",
]
