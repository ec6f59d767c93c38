"""A sequence-classification checkpoint as a reward, or as the start of a critic."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._fields import POSITIVE, Checked, setting
from jaxppo.lm._architecture import (
    Architecture,
    Params,
    read_architecture,
    read_config,
)
from jaxppo.lm._classifier import classify
from jaxppo.lm._prompts import Prompt
from jaxppo.lm._tokenizer import Tokenizer, bucket, pad
from jaxppo.lm._weights import Loader, load_params, load_sharded, parameter_shapes


@dataclasses.dataclass(frozen=True)
class RewardModel(Checked):
    """Scores prompt and completion together with a classifier, through its own tokenizer.

    BERT, DistilBERT, RoBERTa, GPT-2, Llama, Qwen2 and Qwen3 are supported. Nothing is loaded until
    a run needs it.
    """

    model: str | os.PathLike[str] = setting(
        dataclasses.MISSING, "A hub name or a folder.", free_on_resume=True
    )
    label: str | int | None = setting(
        None, "The class to reward, by name or index. A model with a single output needs none."
    )
    _: dataclasses.KW_ONLY
    output: Literal["probability", "logit"] | None = setting(
        None, "None: the probability if a label is given, else the raw output."
    )
    max_length: int | None = setting(
        None, "Longer input keeps its end. None: as many tokens as the model takes.", POSITIVE
    )
    batch_size: int = setting(32, "The most rows scored at once.", POSITIVE, free_on_resume=True)
    dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "The type of its weights and products."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise ValueError("RewardModel.model is empty; give a hub name or a folder.")


class LoadedRewardModel:
    """A `RewardModel` with its tokenizer, and with its weights from their first use on."""

    def __init__(self, reward: RewardModel, mesh: Mesh | None = None):
        self._reward, self._mesh = reward, mesh
        self._model = read_architecture(reward.model, head="score", compute_dtype=reward.dtype)
        self._label = _label_index(reward, self._model.labels)
        self._tokenizer = Tokenizer(reward.model)
        room = min(self._model.max_length, self._tokenizer.pretrained.model_max_length)
        self._max_length = reward.max_length or room
        if self._max_length > self._model.max_length:
            raise ValueError(
                f"RewardModel.max_length is {reward.max_length}, but '{reward.model}' takes at "
                f"most {self._model.max_length} tokens."
            )
        config = read_config(reward.model, "score")
        self._pad_token = config.pad_token_id
        self._labels_are_independent = (
            len(self._model.labels) == 1 or config.problem_type == "multi_label_classification"
        )
        self.shapes = parameter_shapes(self._model, reward.dtype)

    @functools.cached_property
    def params(self) -> Params:
        source, dtype = self._reward.model, self._reward.dtype
        if self._mesh:
            return load_sharded(source, self._model, self._mesh, dtype)
        return load_params(source, self._model, dtype=dtype)

    def largest_batch(self, rows: int, tokens: int) -> tuple[Architecture, int, int]:
        """The model, and the shape of a batch when it scores `rows` texts of up to `tokens`."""
        size = min(self._reward.batch_size, bucket(rows))
        size += -size % (self._mesh.size if self._mesh else 1)  # An equal share for each device.
        return self._model, size, min(bucket(tokens), self._max_length)

    def score(
        self, prompts: Sequence[Prompt], completions: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score, and whether its input lost its beginning."""
        encoded = [self._encode(*pair) for pair in zip(prompts, completions, strict=True)]
        logits = self._logits([ids for ids, _ in encoded]).astype(np.float64)
        scores = logits[:, self._label]
        default = "logit" if self._reward.label is None else "probability"
        if (self._reward.output or default) == "probability":
            if self._labels_are_independent:
                scores = np.exp(-np.logaddexp(0, -scores))
            else:
                scores = np.exp(scores - np.logaddexp.reduce(logits, axis=1))
        return scores, np.array([cut for _, cut in encoded], bool)

    def _encode(self, prompt: Prompt, completion: str) -> tuple[list[int], bool]:
        special = True
        if isinstance(prompt, str):
            text = prompt + completion
        elif self._tokenizer.has_chat_template:
            chat = [*prompt, {"role": "assistant", "content": completion}]
            text, special = self._tokenizer.render(chat, reply_next=False), False
        else:
            text = "\n\n".join([*(message["content"] for message in prompt), completion])
        ids, cut = self._tokenizer.encode(text, self._max_length, special=special)
        # transformers reads, and so has trained, the score at the last token that is not its pad.
        while self._model.is_decoder and len(ids) > 1 and ids[-1] == self._pad_token:
            ids.pop()
        return ids, cut

    def _logits(self, rows: list[list[int]]) -> np.ndarray:
        """Scores rows of similar length together, in batches of a few fixed shapes."""
        _, size, _ = self.largest_batch(len(rows), self._max_length)
        order = np.argsort([len(row) for row in rows], kind="stable")
        logits = np.empty((len(rows), len(self._model.labels)), np.float32)
        for start in range(0, len(rows), size):
            indices = order[start : start + size]
            length = min(bucket(len(rows[indices[-1]])), self._max_length)
            batch = [rows[index] for index in indices] + [[]] * (size - len(indices))
            tokens, mask = pad(batch, length, left=self._model.is_decoder)
            scored = np.asarray(classify(self._model, self.params, tokens, mask))
            logits[indices] = scored[: len(indices)]
        return logits


def critic_architecture(
    reward: RewardModel, policy_tokenizer: Tokenizer, policy: Architecture
) -> Architecture:
    """The trunk of a decoder reward model, to be run as `policy` is. Reads no weights."""
    model = read_architecture(
        reward.model, head="score", compute_dtype=policy.compute_dtype, remat=policy.remat
    )
    if not model.is_decoder:
        raise ValueError(
            f"A critic cannot start from '{reward.model}': {model.family} sees later tokens. Use a "
            "reward model built on GPT-2, Llama or Qwen."
        )
    _label_index(reward, model.labels)
    theirs = Tokenizer(reward.model).pretrained.get_vocab()
    if not policy_tokenizer.pretrained.get_vocab().items() <= theirs.items():
        raise ValueError(
            f"A critic reads the policy's tokens, but '{reward.model}' and "
            f"'{policy_tokenizer.source}' have different vocabularies. Use critic='separate'."
        )
    return dataclasses.replace(model, head="none", labels=())


def load_critic(reward: RewardModel, load: Loader = load_params) -> tuple[Params, jax.Array]:
    """The trunk's weights, and a head [width] that maps a hidden state to the label's logit."""
    model = read_architecture(reward.model, head="score")
    params = load(reward.model, model)
    return params, params.pop("score")["kernel"][_label_index(reward, model.labels)]


def _label_index(reward: RewardModel, labels: tuple[str, ...]) -> int:
    if reward.label is None and len(labels) == 1:
        return 0
    if isinstance(reward.label, str) and reward.label in labels:
        return labels.index(reward.label)
    if str(reward.label) in map(str, range(len(labels))):  # A flag gives an index as text.
        return int(str(reward.label))
    raise ValueError(
        f"RewardModel.label is {reward.label!r}, but '{reward.model}' has the labels "
        f"{list(labels)}. Give one of them, or its index."
    )
