"""Tokenises a model's input, and truncates it on the left while keeping its special tokens."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

# Of a long text only the head, where a BOS may be, and the end are tokenised.
_HEAD_CHARACTERS = 128
_EXTRA_TOKENS = 1024  # More than the head gives, so the seam is always among those dropped.
_CHARACTERS_PER_TOKEN = 16
_MAX_CHARACTERS = 1 << 20
_STRIDE = 3 << 10  # Leaving out a multiple of it keeps a run of digits or letters in step.


class Input(NamedTuple):
    ids: list[int]
    types: list[int]
    """For a pair of texts, which one each token belongs to, if the tokenizer tells."""
    truncated: bool = False


class Token(NamedTuple):
    id: int
    type: int = 0
    is_special: bool = False
    """Whether it opens, divides or closes the input, and so is never truncated."""
    is_second: bool = False
    """Whether it is of the second text of a pair."""


class Tokenized(NamedTuple):
    """A text's own tokens, and those that its tokenizer would put around them."""

    opening: list[Token]
    body: list[Token]
    closing: list[Token]
    shortened: bool = False
    """Whether the middle of the text was left out."""


def tokenize_text(pretrained: Any, texts: Sequence[str], max_length: int) -> Tokenized:
    """Tokenises one text or a pair, or as much as it takes to know the last `max_length`."""
    wanted = max_length + _EXTRA_TOKENS
    size = _CHARACTERS_PER_TOKEN * wanted
    while True:
        parts = [_without_middle(text, size) for text in texts]
        shortened = sum(map(len, parts)) < sum(map(len, texts))
        # As a batch, because otherwise a pair whose second text is empty counts as no pair.
        encoded = pretrained(
            *([part] for part in parts), return_special_tokens_mask=True, verbose=False
        )
        ids, added = encoded["input_ids"][0], encoded["special_tokens_mask"][0]
        if not shortened or len(ids) >= wanted or size >= _MAX_CHARACTERS:
            break
        size *= 4
    types = encoded["token_type_ids"][0] if "token_type_ids" in encoded else [0] * len(ids)
    tokens = list(map(Token, ids, types, map(bool, added)))
    own = [index for index, token in enumerate(tokens) if not token.is_special]
    if len(parts) == 2:
        second = pretrained.encode(parts[1], add_special_tokens=False, verbose=False)
        for index in own[len(own) - len(second) :]:
            tokens[index] = tokens[index]._replace(is_second=True)
    start, end = (own[0], own[-1] + 1) if own else (len(tokens), len(tokens))
    return Tokenized(tokens[:start], tokens[start:end], tokens[end:], shortened)


def _without_middle(text: str, size: int) -> str:
    skipped = max(len(text) - _HEAD_CHARACTERS - size, 0) // _STRIDE * _STRIDE
    return text[:_HEAD_CHARACTERS] + text[_HEAD_CHARACTERS + skipped :] if skipped else text


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two texts, or of two lists."""
    ends = range(1, min(len(first), len(second)) + 1)
    if first[: len(ends)] == second[: len(ends)]:
        return len(ends)
    return bisect.bisect(ends, False, key=lambda end: first[:end] != second[:end])


def truncate(tokens: Sequence[Token], max_length: int, shortened: bool) -> Input:
    """Drops the first tokens that are not special, until the rest fit.

    Of a pair the longer text gives way, as in transformers, so that neither is lost whole.
    """
    texts: tuple[list[int], list[int]] = [], []
    for index, token in enumerate(tokens):
        if not token.is_special:
            texts[token.is_second].append(index)
    shorter, longer = sorted(texts, key=len)
    room = max_length - (len(tokens) - len(shorter) - len(longer))
    share = min(len(shorter), room // 2)
    dropped = {*shorter[: len(shorter) - share], *longer[: max(len(longer) - (room - share), 0)]}
    kept = [token for index, token in enumerate(tokens) if index not in dropped]
    return Input([x.id for x in kept], [x.type for x in kept], shortened or bool(dropped))
