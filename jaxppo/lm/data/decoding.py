"""Decodes generated tokens into the text that they add to a prompt."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CLOSING_TAG = re.compile(r"</\w{2,}>")
# A byte-level vocabulary writes visible bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(x): x for x in _VISIBLE} | {
    chr(0x100 + n): x for n, x in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class Decoding:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained

    def spell(self, ids: Sequence[int], **options: Any) -> str:
        return self._pretrained.decode(list(ids), clean_up_tokenization_spaces=False, **options)

    def continuation(self, tail: list[int], ids: list[int]) -> str:
        """Decodes `ids` after `tail`, which holds the token before them if there is one.

        Alone, `ids` could lose a first space, and after half a character their first bytes.
        """
        tail = tail if tail and self._is_whole(tail[0]) else self._any_whole
        text = self.after(tail, ids)
        if "\ufffd" not in text:
            return text
        # For one stray byte, a byte-fallback decoder gives up on the whole characters around it.
        ends = [-1, *self._stray_bytes(ids), len(ids)]
        return "\ufffd".join(self.after(tail, ids[a + 1 : b]) for a, b in itertools.pairwise(ends))

    def after(self, tail: list[int], ids: list[int], **options: Any) -> str:
        before, joined = self.spell(tail, **options), self.spell(tail + ids, **options)
        return joined[len(before) :] if joined.startswith(before) else self.spell(ids, **options)

    def spellings(self, count: int) -> list[bytes]:
        """Returns the bytes that each of the first tokens adds, even if half a character."""
        known = list(range(min(count, len(self._pretrained))))
        tail, pieces = self._any_whole, self._pretrained.convert_ids_to_tokens(known)
        start = len(self.spell(tail))

        def spelling(token: int, piece: str) -> bytes:
            text = self.spell([*tail, token])[start:]
            if "\ufffd" in text and (byte := _BYTE_TOKEN.fullmatch(piece)):
                return bytes.fromhex(byte[1])
            if "\ufffd" in text and set(piece) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, piece))
            return text.encode()

        return [*map(spelling, known, pieces), *[b""] * (count - len(known))]

    def is_control_token(self, token: int) -> bool:
        """Returns whether a stop token is a control token, and not text such as `</answer>`."""
        is_tag = _CLOSING_TAG.fullmatch(self.spell([token]))
        return token == self._pretrained.eos_token_id or (token in self._special and not is_tag)

    @functools.cached_property
    def special_texts(self) -> list[str]:
        return [self.spell([token]) for token in self._special]

    def _stray_bytes(self, ids: list[int]) -> Iterator[int]:
        """Yields the positions of the byte tokens that are part of no whole character."""
        pieces = self._pretrained.convert_ids_to_tokens(ids)
        # An id past the tokenizer's vocabulary has no piece, and so divides nothing.
        known = [(index, _BYTE_TOKEN.fullmatch(x)) for index, x in enumerate(pieces) if x]
        data = bytes(int(byte[1], 16) if byte else 0 for _, byte in known)
        offset = 0
        for character in data.decode(errors="surrogateescape"):
            if "\udc80" <= character <= "\udcff":
                yield known[offset][0]
            offset += len(character.encode(errors="surrogateescape"))

    def _is_whole(self, token: int) -> bool:
        text, piece = self.spell([token]), self._pretrained.convert_ids_to_tokens(token)
        return bool(text) and "\ufffd" not in text and not _BYTE_TOKEN.fullmatch(piece)

    @functools.cached_property
    def _any_whole(self) -> list[int]:
        return next(([x] for x in range(len(self._pretrained)) if self._is_whole(x)), [])

    @functools.cached_property
    def _special(self) -> set[int]:
        added = self._pretrained.added_tokens_decoder.items()
        return {*self._pretrained.all_special_ids, *(id for id, token in added if token.special)}
