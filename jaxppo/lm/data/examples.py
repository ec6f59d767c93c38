"""A data set for a supervised stage: checked, tokenised once, and held as flat arrays."""

import array
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxppo.lm.data import chats, first_edition
from jaxppo.lm.data.columns import LEADING_COLUMNS, Columns, Row, UnclearColumns, UnusedColumn
from jaxppo.lm.data.encoding import Input, common_length
from jaxppo.lm.data.layouts import WITHOUT_PROMPT, read_row
from jaxppo.lm.data.prompts import TOKENS
from jaxppo.lm.data.row_parts import Example
from jaxppo.lm.data.sources import Source, open_source
from jaxppo.lm.data.tables import ReadOptions, column_key
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.data.turns import LossMasker, MaskedTokens, Turn

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 1 << 19
_EMPTY, _EQUAL, _NO_ROOM = "empty", "with equal answers", "with no room for an answer"

Placed = Sequence[tuple[str, Example]]
Encoder = Callable[[Placed], Iterator[list[list[MaskedTokens]]]]
"""Gives, for each example and each of its answers, the sequences that they make."""


@dataclasses.dataclass(frozen=True, repr=False)
class Examples:
    """Tokenised examples. Each has `sides` sequences: one, or the chosen and then the rejected."""

    sides: int
    tokens: np.ndarray
    trained: np.ndarray
    ends: np.ndarray
    """A 0, and then where each sequence ends."""
    margins: np.ndarray
    layouts: Mapping[str, int]
    unread_columns: Sequence[str]
    left_out: Mapping[str, int]
    """Rows, by the reason."""
    cut: int
    split: int
    """Chats that became several examples."""
    is_chat: bool

    def __len__(self) -> int:
        return len(self.margins)

    @property
    def longest(self) -> int:
        return int(np.diff(self.ends).max())

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self.ends, self.tokens, self.trained, self.margins):
            digest.update(part.astype(part.dtype.newbyteorder("<"), copy=False).data)
        return digest.hexdigest()

    def sequence(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(*self.ends[number : number + 2])
        return self.tokens[span], self.trained[span]

    def trained_in(self, indices: np.ndarray) -> int:
        starts, ends = (self.ends[(indices + x) * self.sides] for x in (0, 1))
        return sum(int(self.trained[a:b].sum()) for a, b in zip(starts, ends, strict=True))

    def padded(self, indices: Sequence[int], size: int, length: int) -> tuple[np.ndarray, ...]:
        """Returns tokens, their attention mask and their loss mask: `[size * sides, length]`."""
        tokens = np.zeros((size * self.sides, length), np.int32)
        exists, trained = np.zeros((2, *tokens.shape), bool)
        numbers = (index * self.sides + side for index in indices for side in range(self.sides))
        for row, (ids, marks) in enumerate(map(self.sequence, numbers)):
            tokens[row, : len(ids)], trained[row, : len(ids)] = ids, marks
            exists[row, : len(ids)] = True
        return tokens, exists, trained


def load_examples(
    given: Any,
    origin: str,
    encode: Encoder,
    *,
    pairs: bool,
    columns: Columns | None,
    limit: str = "max_length",
    edition: int = 2,
) -> Examples:
    """Reads a few hundred rows at a time, and keeps five bytes for each token.

    `limit` is what the user calls the encoder's limit on length. `columns` is None if the user
    cannot give any. `edition` is the `TokenizationSettings`'s.

    Raises:
        ValueError: naming the malformed row, or if nothing is left to train on.
    """
    headers = [column_key(x) for x in (columns or {}).values() if x] or LEADING_COLUMNS
    source = open_source(given, origin, ReadOptions(headers, first_edition=edition == 1))
    tokens, trained, ends = array.array("i"), bytearray(), array.array("q", [0])
    margins, unread, is_chat = array.array("f"), set[str](), False
    layouts, left_out, counts = (collections.Counter[str]() for _ in range(3))
    waiting = _read_examples(source, columns, pairs, edition == 1, unread, left_out)
    while chunk := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
        for (place, example), answers in zip(chunk, encode(chunk), strict=True):
            if pairs and max(map(len, answers)) > 1:
                raise ValueError(
                    f"{place}: an answer has several turns, and the chat template rewrites the "
                    "earlier ones. Give one answer, or another chat_template."
                )
            kept = [x for x in zip(*answers, strict=False) if all(1 in y.trained for y in x)]
            truncated = any(x.truncated for x in itertools.chain(*answers))
            if not kept or (pairs and kept[0][0].ids == kept[0][1].ids):
                left_out[_NO_ROOM if truncated else _EQUAL if kept else _EMPTY] += 1
                continue
            layouts[example.layout] += 1
            is_chat |= not isinstance(example.prompt, str)
            counts.update(cut=truncated, split=len(kept) > 1)
            margins.extend([example.margin] * len(kept))
            for sequence in itertools.chain(*kept):
                tokens.extend(sequence.ids)
                trained += sequence.trained
                ends.append(len(tokens))
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
    if not margins:
        raise ValueError(f"{source.name} holds nothing to train on ({reasons or 'no rows'}).")
    if counts["cut"] or left_out[_NO_ROOM]:
        warnings.warn(
            f"{source.name}: {counts['cut']:,} rows are longer than {limit} and are cut, and "
            f"{left_out[_NO_ROOM]:,} more are left out, because no answer would remain "
            "after the whole prompt.",
            stacklevel=2,
        )
    return Examples(
        sides=1 + pairs,
        tokens=np.frombuffer(tokens, np.int32),
        trained=np.frombuffer(trained, bool),
        ends=np.frombuffer(ends, np.int64),
        margins=np.frombuffer(margins, np.float32),
        layouts=dict(layouts),
        unread_columns=sorted(unread),
        left_out=dict(left_out),
        cut=counts["cut"],
        split=counts["split"],
        is_chat=is_chat,
    )


def _read_examples(
    source: Source,
    columns: Columns | None,
    pairs: bool,
    is_first_edition: bool,
    unread: set[str],
    left_out: collections.Counter[str],
) -> Iterator[tuple[str, Example]]:
    """Yields the examples that are not empty, and adds to `unread` and `left_out`."""
    for place, given in source.rows:
        if given is None or (isinstance(given, str) and not given.strip()):
            continue
        given, named = source.restored(given), columns
        if is_first_edition:
            given, named = first_edition.example_row(given, columns or {}, pairs), None
        with _naming(place, lambda error: _advice(error, columns is not None, pairs)):
            row = Row(given, named)
            example = read_row(row, "pair" if pairs else "answer", checked=not is_first_edition)
        unread.update(() if is_first_edition else row.unread())
        if _is_empty(example):
            left_out[_EMPTY] += 1
        else:
            yield place, example


def for_language_model(marker: LossMasker, tokenizer: Tokenizer) -> Encoder:
    """Returns an encoder that puts the loss on the answers' tokens."""

    def tokenised(
        rows: Sequence[tuple[str, list[list[Turn]]]],
    ) -> Iterator[list[list[MaskedTokens]]]:
        texts = [text for _, row in rows for turn in itertools.chain(*row) for text in turn[:2]]
        ids = iter(tokenizer.ids_of(texts))
        for place, answers in rows:
            with _naming(place):
                marked = [marker.marked(answer, ids) for answer in answers]
                for sequence in itertools.chain(*marked):
                    tokenizer.check_known(sequence.ids, "the row")
            yield marked

    def encode(chunk: Placed) -> Iterator[list[list[MaskedTokens]]]:
        waiting, characters = [], 0
        for place, example in chunk:
            with _naming(place):
                answers = [
                    marker.turns(example.prompt, x, in_one_row=len(example.answers) > 1)
                    for x in example.answers
                ]
            waiting.append((place, answers))
            characters += sum(len(turn.after) for turn in itertools.chain(*answers))
            if characters > _CHARACTERS_AT_ONCE:
                yield from tokenised(waiting)
                waiting, characters = [], 0
        yield from tokenised(waiting)

    return encode


def end_of_turn_tokens(tokenizer: Tokenizer) -> set[int]:
    """Returns the tokens at which a model with a template stops, once fine-tuned on chats."""
    try:
        encode = for_language_model(marker := LossMasker(tokenizer, TOKENS), tokenizer)
        list(encode([("", Example("", chats.Chat([chats.user("a")]), ([chats.assistant("a")],)))]))
    except ValueError:  # A template that cannot write a chat is refused when a row is one.
        return set()
    return marker.stop_tokens


def for_reward_model(encode_one: Callable[[Any, Any], Input], tokenizer: Tokenizer) -> Encoder:
    """Returns an encoder that adds one token for the score, and puts the loss on that."""

    def check(prompt: Any, reply: Any) -> None:
        if not tokenizer.has_chat_template:
            if any("tool_calls" in chats.for_template(message) for message in reply):
                raise ValueError("an answer calls a tool, so the model needs a chat_template.")
            key = next(filter(None, map(chats.reasoning_key, reply)), None)
            if key and tokenizer.tokenization.edition > 1:
                raise ValueError(f"an answer has {key!r}, so the model needs a chat_template.")
            return
        text = tokenizer.render(prompt, reply)
        start = common_length(text, tokenizer.render(prompt, []))
        tokenizer.check_reply(reply, text[start:])
        tokenizer.check_written(prompt, reply)

    def encode(chunk: Placed) -> Iterator[list[list[MaskedTokens]]]:
        for place, example in chunk:
            with _naming(place):
                for answer in () if isinstance(example.prompt, str) else example.answers:
                    check(example.prompt, answer)
                inputs = [encode_one(example.prompt, answer) for answer in example.answers]
            # A long text keeps its end, but a chat is never truncated: its score is masked.
            is_chat = not isinstance(example.prompt, str) and tokenizer.tokenization.edition > 1
            mark = bytes([not (is_chat and any(x.truncated for x in inputs))])
            yield [
                [MaskedTokens([*x.ids, 0], bytes(len(x.ids)) + mark, x.truncated)] for x in inputs
            ]

    return encode


def _is_empty(example: Example) -> bool:
    """Returns whether there is nothing to learn. One side of a pair may well be empty."""

    def says(part: Any, role: str | None = None) -> bool:
        if isinstance(part, str):
            return bool(part.strip())
        return any(not chats.is_silent(x) for x in part if role in (None, x["role"]))

    is_asked = example.layout in WITHOUT_PROMPT or says(example.prompt)
    return not (is_asked and any(says(answer, "assistant") for answer in example.answers))


def _advice(error: ValueError, has_columns: bool, pairs: bool) -> str:
    if not isinstance(error, UnclearColumns | UnusedColumn):
        return ""
    if not has_columns:
        return " Leave out or rename columns."
    if isinstance(error, UnusedColumn):
        return f' If the column means something else, set columns={{"{error.name}": None}}.'
    wanted = '"chosen": ..., "rejected"' if pairs else '"completion"'
    return f' Name the columns to read, as in columns={{"prompt": ..., {wanted}: ...}}.'


@contextlib.contextmanager
def _naming(place: str, advice: Callable[[ValueError], str] = lambda _: "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}{advice(error)}") from None
