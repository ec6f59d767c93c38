"""Prompts and chats, from files to tokens and back, and the presets' examples."""

from jaxppo.lm.data.encoding import Input
from jaxppo.lm.data.example_tasks import DATA, one_short_sentence
from jaxppo.lm.data.limits import COUNT, MAX_TOKENS_PER_ROLLOUT, RANK, ROWS, TOKENS
from jaxppo.lm.data.prompts import Prompts, load_prompts, names_files, stream_indices
from jaxppo.lm.data.reading import Reading
from jaxppo.lm.data.rows import Prompt
from jaxppo.lm.data.tokenizer import Tokenizer, bucket, pad

__all__ = [
    "COUNT",
    "DATA",
    "MAX_TOKENS_PER_ROLLOUT",
    "RANK",
    "ROWS",
    "TOKENS",
    "Input",
    "Prompt",
    "Prompts",
    "Reading",
    "Tokenizer",
    "bucket",
    "chats",
    "example_tasks",
    "load_prompts",
    "names_files",
    "one_short_sentence",
    "pad",
    "stream_indices",
]
