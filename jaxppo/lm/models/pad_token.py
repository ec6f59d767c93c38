"""The pad token of an exported decoder with a score head.

transformers reads the score at the last token that is not its config's pad token. So that token
decides what is scored, and the tokenizer has to pad with no other.
"""

from typing import Any

from jaxppo.lm.data import Tokenizer

_NEW = "<|pad|>"


def may_end_a_text(tokenizer: Tokenizer, token: int | None) -> bool:
    """Whether it is an end token, or one that the chat template writes."""
    pretrained = tokenizer.pretrained
    if token is None or not 0 <= token < len(pretrained):
        return False
    text = pretrained.convert_ids_to_tokens(token)
    return token in tokenizer.stop_tokens() or text in str(pretrained.chat_template or "")


def padding_with(tokenizer: Tokenizer, token: int | None) -> Any:
    """A copy of transformers' tokenizer, which pads with the `token` that training skipped.

    If training skipped none, it pads with one that ends no text. That may be new to the model.
    """
    pretrained = tokenizer.for_export()
    if token in pretrained.added_tokens_decoder:
        pretrained.pad_token = pretrained.convert_ids_to_tokens(token)
    elif token is not None and 0 <= token < len(pretrained):
        pretrained.pad_token = None  # As a special token, an ordinary one would split texts anew.
    elif pretrained.pad_token is None or may_end_a_text(tokenizer, pretrained.pad_token_id):
        pretrained.add_special_tokens({"pad_token": _NEW})
    return pretrained
