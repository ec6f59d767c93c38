"""Generated tokens as the text that they add to a prompt."""

import functools
import re
from collections.abc import Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CLOSING_TAG = re.compile(r"</\w{2,}>")


class Decoding:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained

    def spell(self, ids: Sequence[int], **options: Any) -> str:
        return self._pretrained.decode(list(ids), clean_up_tokenization_spaces=False, **options)

    def continuation(self, tail: list[int], ids: list[int]) -> str:
        """`tail` holds the token before `ids`, if there is one.

        Alone, `ids` could lose a first space, and after half a character their first bytes.
        """
        return self.after(tail if tail and self._is_whole(tail[0]) else self._any_whole, ids)

    def after(self, tail: list[int], ids: list[int], **options: Any) -> str:
        before, joined = self.spell(tail, **options), self.spell(tail + ids, **options)
        return joined[len(before) :] if joined.startswith(before) else self.spell(ids, **options)

    def only_ends(self, token: int) -> bool:
        """Whether a stop token is a signal, and no part of the text as `</answer>` would be."""
        is_tag = _CLOSING_TAG.fullmatch(self.spell([token]))
        return token == self._pretrained.eos_token_id or (token in self._special and not is_tag)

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
