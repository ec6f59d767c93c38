"""Which tokens' rows a run trains beside its adapters."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxppo.lm.data import Tokenizer
from jaxppo.lm.models import Architecture, LoRA, token_rows
from jaxppo.task import Task, Transfer, Weights


def with_trained_tokens(
    model: Architecture, lora: LoRA | None, tokenizer: Tokenizer, stored: Mapping[str, Any] | None
) -> Architecture:
    """Sets the tokens whose rows LoRA trains. A run with a `stored` record keeps its own."""
    if stored:
        return dataclasses.replace(model, trained_tokens=tuple(stored["trained_tokens"] or ()))
    if lora and lora.added_tokens:
        return dataclasses.replace(model, trained_tokens=token_rows.added_tokens(tokenizer, model))
    return model


def _adopt(
    task: Task, record: Mapping[str, Any], read: Callable[..., Weights], like: Weights
) -> tuple[Weights, None]:
    """Reads `init_from`'s weights. Rows that the other run did not train start unchanged."""
    actor, theirs = dict(like.params["actor"]), record["agent"].get("trained_tokens")
    if not (rows := actor.pop(token_rows.ROWS, None)):
        return read(like), None
    if theirs:
        if theirs != list(task.hooks.storage.record()["trained_tokens"]):
            raise ValueError(
                "init_from's run trained the rows of other added tokens than this model has. Give "
                "that run as the model instead."
            )
        return read(like), None
    weights = read(like._replace(params=like.params | {"actor": actor}))
    zeros = {token_rows.ROWS: jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), rows)}
    params = weights.params | {"actor": weights.params["actor"] | zeros}
    return weights._replace(params=params), None


TRANSFER = Transfer(meaning=("lora",), adopt=_adopt)
