"""The one way from prompts to padded tokens and back, with transformers' tokenizers."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxppo.lm.data import chats, first_edition
from jaxppo.lm.data.chats import Message, Prompt
from jaxppo.lm.data.decoding import Decoding
from jaxppo.lm.data.encoding import Input, Token, Tokenized, tokenize_text, truncate
from jaxppo.lm.data.templates import ChatTemplate, with_defaults
from jaxppo.lm.data.tokenization_settings import TokenizationSettings
from jaxppo.lm.hub import (
    check_tool_template,
    declared_end_tokens,
    load_pretrained,
    model_files,
    stored_tokenization,
)


class TokenBatch(NamedTuple):
    tokens: np.ndarray
    """int32 [rows, time]."""
    mask: np.ndarray
    """bool [rows, time]: false on padding."""
    truncated: np.ndarray
    """bool [rows]: whether the row lost its beginning."""


def bucket(length: int) -> int:
    """Returns the least of 8, 16, 24, 32, 48, 64, 96, 128, ... that holds `length`."""
    step = max(8, 1 << max((length - 1).bit_length() - 2, 0))
    return max(-(-length // step), 1) * step


def pad(rows: Sequence[Sequence[int]], length: int, *, left: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns tokens and a mask, each [rows, length]. Padding is token 0, like a real one."""
    tokens, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        span = slice(length - len(row), None) if left else slice(len(row))
        tokens[index, span], mask[index, span] = row, True
    return tokens, mask


class Tokenizer:
    """A model's tokenizer. Text that is too long loses its beginning, never its end."""

    def __init__(
        self,
        source: model_files.Source,
        vocab_size: int | None = None,
        tokenization: TokenizationSettings | None = None,
        chat_template: Any = None,
    ):
        """`vocab_size` is the model's. JAX would clamp a token beyond it without a word."""
        self.source = model_files.snapshot(source)
        self.tokenization = tokenization or TokenizationSettings()
        self.pretrained: Any = load_pretrained(self.source)
        self.pretrained.chat_template = chat_template or self.pretrained.chat_template
        self._is_template_given = bool(chat_template)
        self.template_arguments: dict[str, Any] = {}
        """A model that is a run goes on with those that it was trained with."""
        for run in (layer.run for layer in reversed(self.source.layers) if layer.run):
            self.template_arguments |= stored_tokenization(run.stored)["chat_template_kwargs"]
        self.template_arguments |= self.tokenization.template_arguments
        self._templates: dict[str, ChatTemplate] = {}
        self.decoding = decoding = Decoding(self.pretrained)
        self.spell, self.is_control_token = decoding.spell, decoding.is_control_token
        self._vocab_size = vocab_size or len(self.pretrained)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    def for_export(self) -> Any:
        """Copies transformers' tokenizer, with the run's arguments as its templates' defaults."""
        pretrained, arguments = copy.deepcopy(self.pretrained), self.template_arguments
        if isinstance(own := pretrained.chat_template, dict):
            pretrained.chat_template = {name: with_defaults(own[name], arguments) for name in own}
        elif own:
            pretrained.chat_template = with_defaults(own, arguments)
        return pretrained

    def stop_tokens(self, extra: Sequence[str | int] = (), *, own: bool = True) -> tuple[int, ...]:
        """Returns the model's `own` end tokens and `extra` ones, given as ids or as texts."""
        ends = [self.pretrained.eos_token_id, *declared_end_tokens(self.source)] if own else []
        stops = {end for end in ends if end is not None}
        for stop in [extra] if isinstance(extra, str) else extra:
            ids = self._spelling(stop) if isinstance(stop, str) else [int(stop)]
            if len(ids) != 1 or not 0 <= ids[0] < len(self.pretrained):
                raise ValueError(
                    f"The stop token {stop!r} is {ids} for '{self.source}'. Give text that is "
                    f"exactly one token, or an id below {len(self.pretrained)}."
                )
            stops.add(ids[0])
        return tuple(sorted(stops))

    def _spelling(self, text: str) -> list[int]:
        """Encodes as in the middle of a text: at the start, SentencePiece adds a space."""
        ids = self.pretrained.encode(text, add_special_tokens=False, verbose=False)
        for token in [*ids[-1:], self.pretrained.convert_tokens_to_ids(text)]:
            if token is not None and self.decoding.continuation([], [token]) == text:
                return [token]
        return ids

    def encode_prompts(self, prompts: Sequence[Prompt], max_length: int) -> TokenBatch:
        """Encodes prompts for `generate`, padded on the left to a bucket, so few shapes occur.

        Args:
            prompts: texts, or lists of chat messages, which get the assistant's opening.
            max_length: longer prompts keep their BOS, and as many of their last tokens as fit.
        """
        encoded = [self.encode_prompt(prompt, max_length) for prompt in prompts]
        rows, truncated = [x.ids for x in encoded], [x.truncated for x in encoded]
        length = min(bucket(max(map(len, rows), default=1)), max_length)
        return TokenBatch(*pad(rows, length, left=True), np.array(truncated, bool))

    def encode_prompt(self, prompt: Prompt, max_length: int) -> Input:
        if not self.has_chat_template:
            prompt = getattr(prompt, "plain", None) or prompt
        if not isinstance(prompt, str):
            self.check_written(prompt)
            return self._fit(self._chat(prompt, None, max_length), max_length, prompt)
        text = self._texts([prompt], max_length)
        # After a closing token the model would begin a new text, and not go on with this one.
        return self._fit(
            text if self.tokenization.legacy else text._replace(closing=[]), max_length, prompt
        )

    def encode_scored(
        self, prompt: Prompt, completion: Any, max_length: int, *, pair: bool, eos: bool
    ) -> Input:
        """Encodes a reward model's input, as a `pair` of texts or as one, with `eos` or not.

        The completion is text, or after a chat it may be messages.
        """
        reply = [chats.assistant(completion)] if isinstance(completion, str) else completion
        if isinstance(prompt, str):
            text = self._texts([prompt, completion] if pair else [prompt + completion], max_length)
        elif self.has_chat_template and not pair:
            text = self._chat(prompt, reply, max_length)
        else:
            parts = [chats.as_text(prompt), chats.as_text(reply)]
            text = self._texts(parts if pair else ["\n\n".join(parts)], max_length)
        end, last = self.pretrained.eos_token_id, (text.closing or text.body)[-1:]
        if eos and [token.id for token in last] != [end]:
            text.closing.append(Token(end, last[0].type if last else 0, is_special=True))
        return self._fit(text, max_length, prompt, completion)

    def _texts(self, texts: Sequence[str], max_length: int) -> Tokenized:
        """Adds the tokenizer's opening and closing, unless the text spells them out itself."""
        opening, body, closing, shortened = tokenize_text(self.pretrained, texts, max_length)
        if not self.tokenization.legacy:
            opening = self._take_opening(body, opening) or opening
            if closing and [x.id for x in body[-len(closing) :]] == [x.id for x in closing]:
                del body[-len(closing) :]
        return Tokenized(opening, body, closing, shortened)

    def _chat(self, chat: Sequence[Any], reply: list[Message] | None, max_length: int) -> Tokenized:
        """Tokenises a chat with no special tokens added, as its template writes them all."""
        usual, body, _, shortened = tokenize_text(
            self.pretrained, [self.render(chat, reply)], max_length
        )
        if self.hides_control_tokens:
            body = list(map(Token, self.render(chat, reply, tokenize=True)))
        opening = [] if self.tokenization.legacy else self._take_opening(body, usual)
        return Tokenized(opening, body, [], shortened)

    def _take_opening(self, body: list[Token], usual: list[Token]) -> list[Token]:
        """Moves the usual opening, or else a BOS, out of a body that starts with it."""
        ids = [token.id for token in usual] or [self.pretrained.bos_token_id]
        if [token.id for token in body[: len(ids)]] != ids:
            return []
        return [body.pop(0)._replace(is_special=True) for _ in ids]

    def render(
        self, chat: Sequence[Any], reply: list[Message] | None = None, tokenize: bool = False
    ) -> Any:
        """Applies the template to a chat and a reply. None adds the generation prompt."""
        template, arguments = self._template_for(chat)
        messages = [*chat, *(reply or ())]
        if self.tokenization.edition > 1:
            messages = list(map(template.prepared, messages))
        elif not self.tokenization.legacy:
            messages = list(map(first_edition.for_template, messages))
        try:
            return template.apply(
                messages, **arguments, add_generation_prompt=reply is None, tokenize=tokenize
            )
        except Exception as error:  # A template is a program, and may raise anything.
            shown = f" with {arguments!r:.200}" if arguments else ""
            raise ValueError(
                f"The chat template of '{self.source}' refuses {chat!r:.200}{shown}: {error}"
            ) from None

    def check_written(
        self,
        chat: Sequence[Any],
        reply: list[Message] | None = None,
        keys_of: Message | None = None,
    ) -> None:
        """Refuses a chat if `render` would leave out a message, a call, a key or the tools.

        `keys_of` is an answer that is to follow.
        """
        if self.tokenization.edition == 1:
            return
        template, arguments = self._template_for(chat)
        arguments["add_generation_prompt"] = reply is None
        lost = keys_of and template.unknown_in(keys_of)
        if lost := lost or template.first_left_out([*chat, *(reply or ())], arguments):
            raise self.leaves_out(lost)

    def check_reply(self, reply: list[Message], written: str) -> None:
        """Refuses the template if `written`, its text for the reply, leaves out part of that."""
        if self.tokenization.edition > 1:
            reply = [message for message in reply if message["role"] == "assistant"]
            for message in reply:
                key = chats.reasoning_key(message)
                if key and not chats.is_within(str(message[key]), written):
                    raise self.leaves_out(f"an answer's {key!r}")
        if lost := chats.first_unwritten(reply, written):
            raise self.leaves_out(lost)

    def leaves_out(self, what: str) -> ValueError:
        return ValueError(
            f"the chat template of '{self.source}' leaves out {what}. Change the chat, or use a "
            "template that writes it."
        )

    def _template_for(self, chat: Sequence[Any]) -> tuple[ChatTemplate, dict[str, Any]]:
        """Returns the template and its arguments. A model may have another one for tools."""
        if not self.has_chat_template:
            raise ValueError(
                f"The rows are chat messages, but '{self.source}' has no chat template. Give "
                "plain text, an instruction-tuned model, or SFTConfig(chat_template=...)."
            )
        given = {**self.template_arguments, **chats.arguments_of(chat)}
        arguments = {} if self.tokenization.legacy else given
        if self.tokenization.edition > 1 and not arguments.get("tools"):
            arguments.pop("tools", None)  # Llama's would announce the tools of an empty list.
        if "tools" in arguments and not self._is_template_given:
            check_tool_template(self.source, self.pretrained)
        text = self.pretrained.get_chat_template(tools=arguments.get("tools"))
        if text not in self._templates:
            self._templates[text] = ChatTemplate(self.pretrained, text, self.tokenization.date)
        return self._templates[text], arguments

    def _fit(
        self, text: Tokenized, max_length: int, prompt: Prompt, completion: str | None = None
    ) -> Input:
        tokens = [*text.opening, *text.body, *text.closing]
        if max_length <= (special := sum(token.is_special for token in tokens)):
            raise ValueError(
                f"A length limit of {max_length} leaves '{self.source}' no room for text; "
                f"use at least {special + 1}."
            )
        fitted = truncate(tokens, max_length, text.shortened)
        if completion is None and not fitted.ids:
            raise ValueError(f"The prompt {prompt!r:.200} has no tokens; give the model some text.")
        if max(fitted.ids, default=0) >= self._vocab_size:
            scored = "" if completion is None else f" with the completion {completion!r:.200}"
            self.check_known(fitted.ids, f"The prompt {prompt!r:.200}{scored}")
        return fitted

    def check_known(self, ids: Sequence[int], holder: str) -> None:
        if (highest := max(ids, default=0)) >= self._vocab_size:
            raise ValueError(
                f"{holder} has the token {highest}, but the model '{self.source}' knows only "
                f"{self._vocab_size}. Remove {self.spell([highest])!r}, or use the tokenizer that "
                "the model was trained with."
            )

    def ids_of(self, texts: Sequence[str | list[int]]) -> list[list[int]]:
        """Tokenises texts in one call, adding no special tokens. Lists of ids stay as they are."""
        plain = [text for text in texts if isinstance(text, str)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        ids = iter(self.pretrained(plain, **options)["input_ids"] if plain else ())
        return [next(ids) if isinstance(text, str) else text for text in texts]

    @functools.cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text, such as a BOS."""
        return [token.id for token in tokenize_text(self.pretrained, ["a"], 8).opening]

    @property
    def hides_control_tokens(self) -> bool:
        """Whether a special token that a message spells out is read as plain text."""
        return (
            getattr(self.pretrained, "sanitize_control_tokens", False)
            and not self.tokenization.legacy
        )

    def decode(
        self,
        tokens: ArrayLike,
        mask: ArrayLike,
        prompts: TokenBatch | None = None,
        stop_tokens: Collection[int] = (),
    ) -> list[str]:
        """Returns the text that each row's unmasked tokens add to its prompt.

        Special tokens stay, but for one that stopped the row and is no tag of the text itself.
        """
        texts = []
        for index, (row, keep) in enumerate(zip(np.asarray(tokens), np.asarray(mask), strict=True)):
            ids = row[keep.astype(bool)].tolist()
            tail = prompts.tokens[index][prompts.mask[index]][-1:].tolist() if prompts else []
            texts.append(self.decode_after(tail, ids, stop_tokens))
        return texts

    def decode_after(self, tail: list[int], ids: list[int], stop_tokens: Collection[int]) -> str:
        """Decodes one row. `tail` holds the token before it, if there is one."""
        if self.tokenization.legacy:
            return self.decoding.after(tail, ids, skip_special_tokens=True)
        is_silent = ids and ids[-1] in stop_tokens and self.is_control_token(ids[-1])
        return self.decoding.continuation(tail, ids[:-1] if is_silent else ids)

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """The bytes of each token that the model has."""
        return self.decoding.spellings(self._vocab_size)
