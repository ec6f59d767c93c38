"""The policy for envs, and the built-in networks for its trunks."""

from jaxppo.networks._policy import ActorCritic, Decision
from jaxppo.networks._settings import Head
from jaxppo.networks._specs import CNN, GRU, LSTM, MLP, Memory, MinGRU

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo._python_envs import MASK_KEY
from jaxppo.networks import normalizer
from jaxppo.networks._actions import HugeBounds
from jaxppo.networks._dependence import keys_for_acting, used_inputs
from jaxppo.networks._feed_forward import DQN_SMALLEST_SIDE
from jaxppo.networks._groups import GroupPolicy, policy_for
from jaxppo.networks._observations import blank, image_axes
from jaxppo.networks._policy import EMPTY_MASK_MESSAGE, in_float32
from jaxppo.networks._settings import (
    LOG_STD,
    check_heads,
    has_memory,
    refuse_unused_options,
    unused_options,
)
from jaxppo.networks._specs import BUILT_IN, DType, Network, Recurrent, from_table

__all__ = ["CNN", "GRU", "LSTM", "MLP", "ActorCritic", "Decision", "Head", "Memory", "MinGRU"]
