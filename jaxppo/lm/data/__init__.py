"""Prompts, chats and pairs, from files to tokens and back, and the presets' examples."""

from jaxppo.lm.data import arithmetic, chats, example_tasks, support_replies
from jaxppo.lm.data.chats import Prompt
from jaxppo.lm.data.column_checks import refuse_quoted_flags
from jaxppo.lm.data.columns import COLUMNS, KNOWN_COLUMNS
from jaxppo.lm.data.encoding import Input, common_length
from jaxppo.lm.data.example_tasks import DATA, one_short_sentence
from jaxppo.lm.data.examples import (
    Examples,
    end_of_turn_tokens,
    for_language_model,
    for_reward_model,
    load_examples,
)
from jaxppo.lm.data.prompts import (
    MAX_COUNT,
    MAX_LORA_RANK,
    MAX_TOKENS_PER_ROLLOUT,
    ROWS,
    TOKENS,
    Prompts,
    load_prompts,
    stream_indices,
)
from jaxppo.lm.data.sources import is_pattern, names_files
from jaxppo.lm.data.tokenization_settings import TokenizationSettings
from jaxppo.lm.data.tokenizer import TokenBatch, Tokenizer, bucket, pad
from jaxppo.lm.data.turns import LossMasker
