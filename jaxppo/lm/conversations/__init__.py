"""Completions of many turns, between which an env or a tool answers."""

from jaxppo.lm.conversations.conversation import TextEnv
from jaxppo.lm.conversations.conversation_env import ConversationEnv, placeholders
from jaxppo.lm.conversations.rollout import Exchanges, converse

__all__ = [
    "ConversationEnv",
    "Exchanges",
    "TextEnv",
    "converse",
    "placeholders",
]
