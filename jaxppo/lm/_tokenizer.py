"""Between text and padded token arrays, with transformers' tokenizers and chat templates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxppo.lm import _hub
from jaxppo.lm._prompts import Prompt

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


class TokenBatch(NamedTuple):
    tokens: np.ndarray
    """int32 [rows, time]."""
    mask: np.ndarray
    """bool [rows, time]: false on padding."""
    truncated: np.ndarray
    """bool [rows]: whether the row lost its beginning."""


def bucket(length: int) -> int:
    """The least of 8, 16, 24, 32, 48, 64, 96, 128, ... that holds `length`."""
    step = max(8, 1 << max((length - 1).bit_length() - 2, 0))
    return max(-(-length // step), 1) * step


def pad(rows: Sequence[Sequence[int]], length: int, *, left: bool) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and their mask, each [rows, length]. Padding is token 0; only the mask tells."""
    tokens, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        span = slice(length - len(row), None) if left else slice(len(row))
        tokens[index, span], mask[index, span] = row, True
    return tokens, mask


class Tokenizer:
    """A model's tokenizer. Text that is too long loses its beginning, never its end."""

    def __init__(self, source: _hub.Source, vocab_size: int | None = None):
        """`vocab_size` is the model's. JAX would clamp a token beyond it without a word."""
        # Without these files transformers makes an empty vocabulary and says nothing.
        if not any(_hub.find_file(source, name) for name in _VOCABULARY_FILES):
            raise FileNotFoundError(
                f"Found no tokenizer.json for the model '{source}'. Save its tokenizer into the "
                "same folder with tokenizer.save_pretrained."
            )
        self.source = source
        self.pretrained: Any = _hub.import_transformers().AutoTokenizer.from_pretrained(
            _hub.locate(source), trust_remote_code=False
        )
        self.pretrained.truncation_side = "left"
        self._vocab_size = vocab_size or len(self.pretrained)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    def stop_tokens(self, extra: Sequence[str | int] = (), *, own: bool = True) -> tuple[int, ...]:
        """The model's `own` end tokens and `extra` ones, each an id or the text of one token."""
        stops = {self.pretrained.eos_token_id}
        for name in ("generation_config.json", "config.json"):
            if path := _hub.find_file(self.source, name):
                declared = _hub.read_json(path).get("eos_token_id")
                if declared is not None:
                    stops.update(declared if isinstance(declared, list) else [declared])
                    break
        if not own:
            stops.clear()
        for stop in [extra] if isinstance(extra, str) else extra:
            ids = self._ids(stop, special=False) if isinstance(stop, str) else [int(stop)]
            if len(ids) != 1 or not 0 <= ids[0] < len(self.pretrained):
                raise ValueError(
                    f"The stop token {stop!r} is {ids} for '{self.source}'. Give text that is "
                    f"exactly one token, or an id below {len(self.pretrained)}."
                )
            stops.add(ids[0])
        return tuple(sorted(stops - {None}))

    def encode_prompts(self, prompts: Sequence[Prompt], max_length: int) -> TokenBatch:
        """Prompts ready for `generate`, padded on the left to a bucket, so that few shapes occur.

        Args:
            prompts: texts, or lists of chat messages, which get the assistant's opening.
            max_length: longer prompts keep their last `max_length` tokens.
        """
        encoded = [self.encode_prompt(prompt, max_length) for prompt in prompts]
        rows, truncated = [ids for ids, _ in encoded], [cut for _, cut in encoded]
        length = min(bucket(max(map(len, rows), default=1)), max_length)
        return TokenBatch(*pad(rows, length, left=True), np.array(truncated, bool))

    def encode_prompt(self, prompt: Prompt, max_length: int) -> tuple[list[int], bool]:
        text = prompt if isinstance(prompt, str) else self.render(prompt, reply_next=True)
        ids, cut = self.encode(text, max_length, special=isinstance(prompt, str))
        if not ids:
            raise ValueError(f"The prompt {prompt!r:.200} has no tokens; give the model some text.")
        if max(ids) >= self._vocab_size:
            raise ValueError(
                f"The prompt {prompt!r:.200} has the token {max(ids)}, but the model "
                f"'{self.source}' knows only {self._vocab_size}. Remove it, or use the tokenizer "
                "that the model was trained with."
            )
        return ids, cut

    def encode(self, text: str, max_length: int, *, special: bool) -> tuple[list[int], bool]:
        """Token ids, and whether the beginning was cut.

        `special` adds the tokenizer's opening and closing tokens, which survive the cut. Text from
        a chat template has them already.
        """
        added = self.pretrained.num_special_tokens_to_add() if special else 0
        if max_length <= added:
            raise ValueError(
                f"A length limit of {max_length} leaves '{self.source}' no room for text; "
                f"use at least {added + 1}."
            )
        ids = self._ids(text, special=special)
        if len(ids) <= max_length:
            return ids, False
        return self._ids(text, special=special, truncation=True, max_length=max_length), True

    def render(self, messages: Sequence[dict[str, Any]], *, reply_next: bool) -> str:
        """Chat messages as the text that the model was trained on."""
        from jinja2 import TemplateError

        if not self.has_chat_template:
            raise ValueError(
                f"The prompts are chat messages, but '{self.source}' has no chat template. Give "
                "plain text, or an instruction-tuned model."
            )
        try:
            return self.pretrained.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply_next
            )
        except TemplateError as error:
            raise ValueError(
                f"The chat template of '{self.source}' refuses {messages!r:.200}: {error}"
            ) from None

    def decode(
        self, tokens: ArrayLike, mask: ArrayLike, prompts: TokenBatch | None = None
    ) -> list[str]:
        """The text of each row's unmasked tokens, without special tokens.

        Give `prompts` to get completions that can be appended to them: SentencePiece tokenizers
        drop the space before a text's first word.
        """
        texts = []
        for index, (row, keep) in enumerate(zip(np.asarray(tokens), np.asarray(mask), strict=True)):
            ids = row[keep.astype(bool)].tolist()
            tail = prompts.tokens[index][prompts.mask[index]][-1:].tolist() if prompts else []
            before, joined = self._text(tail), self._text(tail + ids)
            texts.append(joined[len(before) :] if joined.startswith(before) else self._text(ids))
        return texts

    def _ids(self, text: str, *, special: bool, **options: Any) -> list[int]:
        return self.pretrained.encode(text, add_special_tokens=special, verbose=False, **options)

    def _text(self, ids: list[int]) -> str:
        return self.pretrained.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
