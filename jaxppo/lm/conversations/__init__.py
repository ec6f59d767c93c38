"""Completions of many turns, between which an env or a tool answers."""

from jaxppo.lm.conversations.conversation import TextEnv
from jaxppo.lm.conversations.conversation_env import ConversationEnv, placeholder_prompts
from jaxppo.lm.conversations.rollout import Transcripts, sample_conversations
