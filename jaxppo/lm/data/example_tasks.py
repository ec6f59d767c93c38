"""The presets' model-written prompts, and the rule that rewards answers to the chat requests."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxppo.lm.data.chats import Prompt

DATA = Path(__file__).parent
FILM_REVIEWS = DATA / "film_reviews_train.txt"
FILM_REVIEWS_HELD_OUT = DATA / "film_reviews_held_out.txt"
CHAT_REQUESTS = DATA / "chat_requests_train.jsonl"
CHAT_REQUESTS_HELD_OUT = DATA / "chat_requests_held_out.jsonl"

_SENTENCE_END = re.compile(r"[.!?](?=\s|$)")
_FEWEST_WORDS, _MOST_WORDS, _WORDS_TO_ZERO = 4, 12, 16


def one_short_sentence(
    prompts: Sequence[Prompt], completions: Sequence[str], topic: Sequence[str]
) -> list[float]:
    """From 0 to 1: how nearly each answer is one short sentence about its topic.

    Half is for being a single finished sentence. The other half is for brevity: all of it up to 12
    words, none from 28. An answer of under 4 words, or without its topic, earns nothing, so that
    falling silent does not pay.
    """
    return [_score(text.strip(), name) for text, name in zip(completions, topic, strict=True)]


def _score(answer: str, topic: str) -> float:
    words = len(answer.split())
    if words < _FEWEST_WORDS or not re.search(rf"\b{re.escape(topic)}", answer, re.IGNORECASE):
        return 0.0
    first_end = _SENTENCE_END.search(answer)
    is_one_sentence = first_end is not None and first_end.end() == len(answer)
    brevity = 1 - min(max(words - _MOST_WORDS, 0) / _WORDS_TO_ZERO, 1)
    return (is_one_sentence + brevity) / 2
