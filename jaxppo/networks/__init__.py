"""The policy for envs, and the built-in networks for its trunks."""

from jaxppo.networks._policy import ActorCritic, Decision
from jaxppo.networks._settings import Head
from jaxppo.networks._specs import CNN, GRU, LSTM, MLP

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo._python_envs import MASK_KEY as MASK_KEY
from jaxppo.networks import normalizer as normalizer
from jaxppo.networks._actions import HugeBounds as HugeBounds
from jaxppo.networks._dependence import keys_for_acting as keys_for_acting
from jaxppo.networks._dependence import used_inputs as used_inputs
from jaxppo.networks._feed_forward import DQN_SMALLEST_SIDE as DQN_SMALLEST_SIDE
from jaxppo.networks._groups import GroupPolicy as GroupPolicy
from jaxppo.networks._groups import policy_for as policy_for
from jaxppo.networks._observations import blank as blank
from jaxppo.networks._observations import image_axes as image_axes
from jaxppo.networks._policy import EMPTY_MASK_MESSAGE as EMPTY_MASK_MESSAGE
from jaxppo.networks._settings import LOG_STD as LOG_STD
from jaxppo.networks._settings import check_heads as check_heads
from jaxppo.networks._settings import refuse_unused_options as refuse_unused_options
from jaxppo.networks._settings import unused_options as unused_options
from jaxppo.networks._specs import BUILT_IN as BUILT_IN
from jaxppo.networks._specs import Network as Network
from jaxppo.networks._specs import Recurrent as Recurrent
from jaxppo.networks._specs import from_table as from_table

__all__ = ["CNN", "GRU", "LSTM", "MLP", "ActorCritic", "Decision", "Head"]
