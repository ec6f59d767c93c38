"""The policy for envs, and the built-in networks for its trunks."""

from jaxppo.networks._policy import ActorCritic, Decision
from jaxppo.networks._settings import Head
from jaxppo.networks._specs import CNN, GRU, LSTM, MLP

__all__ = ["CNN", "GRU", "LSTM", "MLP", "ActorCritic", "Decision", "Head"]
