"""The static description of a transformer, read from its transformers config."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from jaxppo._backends import backend
from jaxppo.lm.hub import model_files, stored_config
from jaxppo.lm.models.families import DECODERS, FAMILIES, Setting
from jaxppo.lm.models.rope import ROPE_TYPES, Rope, make_rope, positions_of

Params = dict[str, Any]
"""A nested dict of arrays with string keys."""

Head = Literal["language", "score", "none"]

COMPUTE_DTYPES = ("float32", "bfloat16")
SCORE_HEADS = ("pooler", "score")
"""The parameters that a classifier has on top of its trunk."""

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Settings that change a model's mathematics, with the one value of each that is implemented.
_FIXED_SETTINGS = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "position_embedding_type": "absolute",
    "quantization_config": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


class AttentionSpec(NamedTuple):
    """One layer's rotary embedding and sliding window."""

    rope: Rope | None = None
    window: int | None = None
    """A token sees so many positions, its own among them. None: all."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything about a model but its weights. Hashable, so it can be a static argument."""

    family: str
    head: Head
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    activation: str
    norm_epsilon: float
    attention_specs: tuple[AttentionSpec, ...] = (AttentionSpec(),)
    """One for each layer, or one for all."""
    rms_norm: bool = False
    gated_mlp: bool = False
    query_key_norm: Literal["head", "whole"] | None = None
    input_norms: bool = True
    output_norms: bool = False
    """Whether attention's and the MLP's results are normalised before they join the stream."""
    norm_offset: float = 0.0
    """Added to each stored scale of an RMS norm."""
    parallel_blocks: bool = False
    """Whether the MLP reads the layer's input, and not what attention made of it."""
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    pad_token: int | None = None
    """As in PyTorch, its embedding gets no gradient from where it is an input."""
    qkv_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    tied_head: bool = False
    trained_tokens: tuple[int, ...] = ()
    """The tokens, in order, whose rows in the tables are trained beside LoRA's adapters."""
    labels: tuple[str, ...] = ()
    new_head: bool = False
    """Whether the score head starts anew, because the files have none that fits."""
    token_types: int = 0
    first_position: int = 0
    """If not 0, the position before it is the pad token's, as in RoBERTa."""
    pooler_activation: Literal["tanh", "relu"] = "tanh"
    compute_dtype: str = "float32"
    """The type of the matrix products. Norms, softmaxes and the residual stream stay float32."""
    remat: bool = False
    """Whether the backward pass recomputes each layer instead of storing its activations."""

    @property
    def is_decoder(self) -> bool:
        return self.family in DECODERS

    @property
    def tables(self) -> tuple[str, ...]:
        """Names the parameters that have a row for each token. A language head reads the last."""
        has_own_head = self.head == "language" and not self.tied_head
        return ("embedding", "unembedding") if has_own_head else ("embedding",)

    @property
    def frozen_dtype(self) -> str | None:
        """The type in which to load frozen matrices. The products would read no more of them."""
        return None if self.compute_dtype == "float32" else self.compute_dtype

    @property
    def kinds(self) -> tuple[AttentionSpec, ...]:
        """The distinct kinds of attention among the layers."""
        return tuple(dict.fromkeys(self.attention_specs))

    @property
    def layer_kinds(self) -> tuple[int, ...]:
        """Each layer's place in `kinds`."""
        specs = self.attention_specs
        return tuple(map(self.kinds.index, specs)) * (self.layers // len(specs))

    @property
    def rope(self) -> Rope | None:
        """The first layer's rotary embedding, or None if positions are learned."""
        return self.attention_specs[0].rope


def resolve_dtype(dtype: str) -> str:
    """Replaces "auto" by this device's fastest type, which on a CPU is float32."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if backend.has_bfloat16() else "float32"


def read_config(
    source: model_files.Source, head: Head = "language", any_class: bool = False
) -> Any:
    """Reads the transformers config of a supported model. It runs none of the model's code."""
    from huggingface_hub.errors import StrictDataclassError

    stored = stored_config(source)
    family = stored.get("model_type", "")
    _require(source, "model_type", family, FAMILIES if head == "score" else DECODERS)
    if head != "none" and not any_class:
        trunk = [f"{FAMILIES[family].title}Model"] * (head == "language")
        for name in stored.get("architectures") or []:
            _require(source, "architectures", name, [FAMILIES[family].classes[head], *trunk])
    _require(source, "per_layer_config", stored.get("per_layer_config") or None, [None])
    try:
        return model_files.import_transformers().CONFIG_MAPPING[family].from_dict(stored)
    except (StrictDataclassError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"The config.json of '{source}' is not valid: {reason}") from None


def read_architecture(
    source: model_files.Source,
    *,
    head: Head = "language",
    compute_dtype: str = "float32",
    remat: bool = False,
    one_score: bool = False,
) -> Architecture:
    """Describes a model without fetching its weights.

    Args:
        source: a hub name or a folder.
        head: "language" for a policy, "score" for a reward model, "none" for a decoder's trunk.
        compute_dtype: "float32" or "bfloat16".
        remat: whether to trade a second forward pass for the memory of the activations.
        one_score: take any model of a family, and give it a score head if it has not just one.

    Raises:
        ValueError: naming the architecture or the setting that is not supported.
    """
    if compute_dtype not in COMPUTE_DTYPES:
        raise ValueError(f"compute_dtype is {compute_dtype!r}; use one of {COMPUTE_DTYPES}.")
    config = read_config(source, head, one_score)
    family = config.model_type
    fixed = _FIXED_SETTINGS | ({} if family in DECODERS else {"is_decoder": False})
    for name, value in fixed.items():
        _require(source, name, getattr(config, name, value), [value])

    heads = config.num_attention_heads
    fields = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": heads,
        "kv_heads": heads,
        "head_size": config.hidden_size // heads,
    }
    traits = FAMILIES[family].traits
    fields |= {name: _value(trait, config) for name, trait in traits.items()}
    _require(source, traits["activation"].name, fields["activation"], _ACTIVATIONS)
    fields["activation"] = _ACTIVATIONS[fields["activation"]]
    fields["max_length"] = config.max_position_embeddings - fields.get("first_position", 0)
    window, rotary = fields.pop("window", None), fields.pop("rotary", False)
    if rotary:
        fields |= _rotary_fields(source, config, fields, window, rotary == "partly")
    if head == "score":
        fields["labels"] = tuple(str(config.id2label[i]) for i in range(config.num_labels))
        scores = config.architectures in (None, [FAMILIES[family].classes["score"]])
        if one_score and not (scores and config.num_labels == 1):
            fields |= {"labels": ("LABEL_0",), "new_head": True}
    return Architecture(
        family=family,
        head=head,
        tied_head=head == "language" and config.tie_word_embeddings,
        compute_dtype=compute_dtype,
        remat=remat,
        **fields,
    )


def _value(trait: Any, config: Any) -> Any:
    if isinstance(trait, Setting):
        return getattr(config, trait.name)
    return trait(config) if callable(trait) else trait


def _rotary_fields(
    source: model_files.Source,
    config: Any,
    fields: dict[str, Any],
    window: int | None,
    partly: bool,
) -> dict[str, Any]:
    layers, positions = fields["layers"], fields["max_length"]
    head_size = getattr(config, "head_dim", None) or fields["head_size"]
    kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL] * layers
    rotates = getattr(config, "no_rope_layers", None) or [True] * layers  # It has 0 for none.
    specs, longest = [], positions
    for kind, rotated in zip(kinds[:layers], rotates, strict=False):
        _require(source, "layer_types", kind, [_FULL, *[_SLIDING] * bool(window)])
        settings = config.rope_parameters.get(kind, config.rope_parameters)
        _require(source, "rope_type", settings.get("rope_type"), ROPE_TYPES)
        share = settings.get("partial_rotary_factor", 1.0)
        _require(source, "partial_rotary_factor", share, [share if partly else 1.0])
        rope = make_rope(settings, int(head_size * share), positions)
        longest = min(longest, positions_of(settings, positions))
        limit = window if kind == _SLIDING and window and window < positions else None
        specs.append(AttentionSpec(rope if rotated else rope.without_rotation(), limit))
    same = len(set(specs)) == 1
    return {
        "head_size": head_size,
        "max_length": longest,
        "attention_specs": tuple(specs[:1] if same else specs),
    }


def _require(
    source: model_files.Source, setting: str, value: Any, supported: Collection[Any]
) -> None:
    if value not in list(supported):
        raise ValueError(
            f"The model '{source}' has {setting}={value!r}, which is not supported in this role. "
            f"Supported: {', '.join(map(repr, supported))}."
        )
