"""A sequence-classification checkpoint as a reward, or as the start of a critic."""

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import backend
from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo.lm.data import Input, Prompt, TokenizationSettings, Tokenizer, bucket, chats
from jaxppo.lm.hub import model_files, peft
from jaxppo.lm.models import (
    FAMILIES,
    Architecture,
    Loader,
    Params,
    classify,
    load_params,
    pack_texts,
    packing,
    parameter_shapes,
    read_architecture,
    read_config,
)

# What sentence-transformers writes into a cross-encoder's config.
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")
# In the config of a model that jaxppo trained: how it read its input then.
_EOS_AFTER_TEXT, _MAX_LENGTH = "jaxppo_eos_after_text", "jaxppo_max_length"
_MIN_LENGTH, _CPU_BATCH_SLOTS = 128, 256


@dataclasses.dataclass(frozen=True)
class RewardModel(Checked):
    """Scores prompt and completion together with a classifier, through its own tokenizer.

    docs/models.md lists the families. Nothing is loaded until a run needs it.
    """

    model: str | os.PathLike[str] = setting(
        dataclasses.MISSING, "A hub name, a folder, or a RewardConfig's run.", free_on_resume=True
    )
    label: str | int | None = setting(
        None, "The class to reward, by name or index. A model with a single output needs none."
    )
    _: dataclasses.KW_ONLY
    revision: str | None = setting(
        None, "A hub model's branch, tag or commit, or a run's checkpoint.", free_on_resume=True
    )
    text_pair: bool = setting(
        False,
        "Give prompt and completion as a pair of texts. A cross-encoder's config may ask for it.",
    )
    append_eos: bool = setting(
        False, "End the input with the EOS token, for a model that was trained to score there."
    )
    output: Literal["probability", "logit"] | None = setting(
        None, "None: the probability if a label is given, else the raw output."
    )
    max_length: int | None = setting(
        None, "Longer input keeps its end. None: as in training, or all that fits.", POSITIVE
    )
    batch_size: int = setting(
        32,
        "The most rows scored at once. Short texts are packed into one row.",
        POSITIVE,
        free_on_resume=True,
    )
    dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "The type of its matrices and products."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise ValueError("RewardModel.model is empty; give a hub name or a folder.")
        if self.revision == "":
            raise ValueError("RewardModel.revision is empty; give a branch, a tag or a commit.")


class LoadedRewardModel:
    """A `RewardModel` with its tokenizer, and with its weights from their first use on."""

    def __init__(
        self,
        reward: RewardModel,
        mesh: Mesh | None = None,
        tokenization: TokenizationSettings | None = None,
        *,
        source: model_files.Snapshot | None = None,
        chat_template: Any = None,
        by_adapters: bool = False,
    ):
        """`source` is a model to train, `by_adapters` or whole. It gets a head with one score."""
        self._reward, self._mesh, to_train = reward, mesh, source is not None
        tokenization = tokenization or TokenizationSettings()
        source = source or tokenization.open(reward.model, reward.revision)
        self.model = read_architecture(
            source, head="score", compute_dtype=reward.dtype, one_score=to_train
        )
        self._label = _label_index(reward, self.model.labels)
        self.tokenizer = Tokenizer(source, self.model.vocab_size, tokenization, chat_template)
        if reward.append_eos and self.tokenizer.pretrained.eos_token_id is None:
            raise ValueError(f"RewardModel.append_eos is True, but '{source}' has no EOS token.")
        config = read_config(source, "score", to_train)
        keeps_pad = by_adapters and tokenization.edition > 1
        self.config_changes = self._changes_by_training(config, keeps_pad) if to_train else {}
        settings = config.to_dict() | self.config_changes
        room = min(self.model.max_length, self.tokenizer.pretrained.model_max_length)
        self._max_length = reward.max_length or settings.get(_MAX_LENGTH, room)
        if self._max_length > self.model.max_length:
            raise ValueError(
                f"RewardModel.max_length is {reward.max_length}, but '{reward.model}' takes at "
                f"most {self.model.max_length} tokens."
            )
        self._eos_after_text = settings.get(_EOS_AFTER_TEXT, False)
        is_cross_encoder = any(hasattr(config, name) for name in _CROSS_ENCODER_KEYS)
        if is_cross_encoder and _EOS_AFTER_TEXT not in settings and tokenization.edition > 1:
            self._reward = dataclasses.replace(reward, text_pair=True)
        self._pad_token = settings.get("pad_token_id")
        self._labels_are_independent = (
            len(self.model.labels) == 1 or config.problem_type == "multi_label_classification"
        )
        self.shapes = parameter_shapes(self.model, reward.dtype)
        self._rows = self._length = 0

    def _changes_by_training(self, config: Any, keeps_pad: bool) -> dict[str, Any]:
        """Returns changes to config.json, so that transformers scores where training did.

        PEFT reads an adapter with its base's config, so such a run keeps that one's pad token.
        """
        tokenizer, model = self.tokenizer.pretrained, self.model
        changes = peft.score_head_config(1) if model.new_head else {}
        changes["architectures"] = [FAMILIES[model.family].classes["score"]]
        changes[_MAX_LENGTH] = self._reward.max_length
        changes[_EOS_AFTER_TEXT] = model.is_decoder and tokenizer.eos_token_id is not None
        if model.is_decoder and not keeps_pad and (model.new_head or config.pad_token_id is None):
            known = (tokenizer.pad_token_id, tokenizer.eos_token_id)
            changes["pad_token_id"] = next((x for x in known if x is not None), None)
        return changes

    def with_params(self, params: Params) -> "LoadedRewardModel":
        other = copy.copy(self)
        other.params = params
        return other

    @functools.cached_property
    def params(self) -> Params:
        source, dtype = self.tokenizer.source, self.model.frozen_dtype
        return load_params(source, self.model, dtype=dtype, mesh=self._mesh)

    def expect(self, rows: int, tokens: int) -> None:
        """Fixes the batches' shape for up to `rows` texts of about `tokens`. It only ever grows."""
        self._rows = max(self._rows, bucket(rows))
        if tokens > self._length:
            # A long row packs well, and the margin saves a run a second compilation.
            self._length = max(min(bucket(tokens * 5 // 4), self._max_length), _MIN_LENGTH)

    @property
    def batch_shape(self) -> tuple[int, int]:
        """Rows, each of which may hold several texts, and their length."""
        devices = self._mesh.size if self._mesh else 1
        slots = _CPU_BATCH_SLOTS if backend.on_cpu() else packing.token_budget(None)
        rows = min(max(slots // self._length, 1) * devices, self._reward.batch_size, self._rows)
        return rows + -rows % devices, self._length

    def score(
        self, prompts: Sequence[Prompt], completions: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's score, and whether its input was truncated on the left."""
        encoded = [self.encode(*pair) for pair in zip(prompts, completions, strict=True)]
        logits = self._logits(encoded).astype(np.float64)
        scores = logits[:, self._label]
        default = "logit" if self._reward.label is None else "probability"
        if (self._reward.output or default) == "probability":
            if self._labels_are_independent:
                scores = np.exp(-np.logaddexp(0, -scores))
            else:
                scores = np.exp(scores - np.logaddexp.reduce(logits, axis=1))
        return scores, np.array([row.truncated for row in encoded], bool)

    def readable(self, prompt: Prompt, messages: list[Any]) -> Any:
        """Returns a conversation as a completion. Calls become text if the template has none."""
        if isinstance(prompt, str):
            return "".join(message["content"] for message in messages)
        if not (self._reward.text_pair or chats.unread(self.tokenizer.pretrained, ["tool_calls"])):
            return messages
        return [
            {
                "role": "user" if x["role"] == "tool" else x["role"],
                "content": (x.get("content") or "")
                + "".join(
                    json.dumps(call.get("function", call), ensure_ascii=False)
                    for call in x.get("tool_calls") or ()
                ),
            }
            for x in messages
        ]

    def encode(self, prompt: Prompt, completion: Any) -> Input:
        reward = self._reward
        is_text = isinstance(prompt, str) or not self.tokenizer.has_chat_template
        eos = reward.append_eos or (self._eos_after_text and is_text)
        row = self.tokenizer.encode_scored(
            prompt, completion, self._max_length, pair=reward.text_pair, eos=eos
        )
        if not reward.text_pair:
            row = row._replace(types=[0] * len(row.ids))
        if 0 < self.model.token_types <= max(row.types, default=0):
            raise ValueError(
                f"RewardModel.text_pair is True, but '{reward.model}' has no token type for a "
                "second text."
            )
        # transformers reads, and so has trained, the score at the last token that is not its pad.
        while self.model.is_decoder and len(row.ids) > 1 and row.ids[-1] == self._pad_token:
            del row.ids[-1], row.types[-1]
        return row

    def _logits(self, rows: list[Input]) -> np.ndarray:
        self.expect(len(rows), max((len(row.ids) for row in rows), default=1))
        size, length = self.batch_shape
        packed = pack_texts(self.model, rows, length)
        logits = np.empty((len(rows), len(self.model.labels)), np.float32)
        for start in range(0, len(packed.text), size):
            chosen = np.minimum(np.arange(start, start + size), len(packed.text) - 1)
            texts = jax.tree.map(lambda x, chosen=chosen: x[chosen], packed)
            scored = np.asarray(classify(self.model, self.params, texts))
            for row, scores in zip(texts.text, scored, strict=True):
                count = len(np.unique(row[row >= 0]))
                logits[row[:count]] = scores[:count]
        return logits


def critic_architecture(
    reward: RewardModel, policy_tokenizer: Tokenizer, policy: Architecture
) -> Architecture:
    """Returns a decoder reward model's trunk, to be run as `policy` is. Reads no weights."""
    source = model_files.snapshot(reward.model, reward.revision)
    model = read_architecture(
        source, head="score", compute_dtype=policy.compute_dtype, remat=policy.remat
    )
    if not model.is_decoder:
        raise ValueError(
            f"A critic cannot start from '{reward.model}': {model.family} sees later tokens. Use a "
            "reward model built on a decoder."
        )
    _label_index(reward, model.labels)
    ours = policy_tokenizer.pretrained.get_vocab()
    if model.vocab_size < (needed := min(max(ours.values()) + 1, policy.vocab_size)):
        raise ValueError(
            f"A critic reads the policy's {needed} tokens, but '{reward.model}' knows only "
            f"{model.vocab_size}. Use critic='separate'."
        )
    if not ours.items() <= Tokenizer(source).pretrained.get_vocab().items():
        raise ValueError(
            f"A critic reads the policy's tokens, but '{reward.model}' and "
            f"'{policy_tokenizer.source}' have different vocabularies. Use critic='separate'."
        )
    return dataclasses.replace(model, head="none", labels=())


def load_critic(
    reward: RewardModel,
    load: Loader = load_params,
    tokenization: TokenizationSettings | None = None,
) -> tuple[Params, jax.Array]:
    """Loads the trunk, and a head [width] that maps a hidden state to the label's logit."""
    source = (tokenization or TokenizationSettings()).open(reward.model, reward.revision)
    model = read_architecture(source, head="score")
    params = load(source, model)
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
