"""Completions of many turns, between which an env or a tool answers."""

from jaxppo.lm.conversations.conversation import TextEnv
from jaxppo.lm.conversations.exchange import Exchanges, converse
from jaxppo.lm.conversations.partner import Partner, placeholders

__all__ = [
    "Exchanges",
    "Partner",
    "TextEnv",
    "converse",
    "placeholders",
]
