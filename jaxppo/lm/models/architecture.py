"""The static description of a transformer, read from its transformers config."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from jaxppo.lm.hub import model_files, refuse_lone_adapter
from jaxppo.lm.models.rope import ROPE_TYPES, Rope, make_rope

Params = dict[str, Any]
"""A nested dict of arrays with string keys."""

Head = Literal["language", "score", "none"]

DECODERS = {"gpt2": "GPT2", "llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ENCODERS = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta"}
COMPUTE_DTYPES = ("float32", "bfloat16")

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_CLASS_SUFFIXES = {
    "language": ("ForCausalLM", "LMHeadModel", "Model"),
    "score": ("ForSequenceClassification",),
}
# Settings that change a model's mathematics, with the one value of each that is implemented.
_FIXED_SETTINGS = {
    "add_cross_attention": False,
    "is_causal": True,
    "position_embedding_type": "absolute",
    "quantization_config": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}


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
    rope: Rope | None = None
    rms_norm: bool = False
    gated_mlp: bool = False
    query_key_norm: bool = False
    qkv_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    tied_head: bool = False
    labels: tuple[str, ...] = ()
    token_types: int = 0
    first_position: int = 0
    compute_dtype: str = "float32"
    """The type of the matrix products. Norms, softmaxes and the residual stream stay float32."""
    remat: bool = False
    """Whether the backward pass recomputes each layer instead of storing its activations."""

    @property
    def is_decoder(self) -> bool:
        return self.family in DECODERS


def read_config(source: model_files.Source, head: Head = "language") -> Any:
    """The transformers config of a supported model. Runs none of the model's own code."""
    from huggingface_hub.errors import StrictDataclassError

    refuse_lone_adapter(source)
    stored = model_files.read_json(model_files.require_file(source, "config.json"))
    families = DECODERS | ENCODERS if head == "score" else DECODERS
    family = stored.get("model_type", "")
    _require(source, "model_type", family, families)
    if head != "none":
        classes = [families[family] + suffix for suffix in _CLASS_SUFFIXES[head]]
        for name in stored.get("architectures") or []:
            _require(source, "architectures", name, classes)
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
) -> Architecture:
    """Describes a model without fetching its weights.

    Args:
        source: a hub name or a folder.
        head: "language" for a policy, "score" for a reward model, "none" for a decoder's trunk.
        compute_dtype: "float32" or "bfloat16".
        remat: whether to trade a second forward pass for the memory of the activations.

    Raises:
        ValueError: naming the architecture or the setting that is not supported.
    """
    if compute_dtype not in COMPUTE_DTYPES:
        raise ValueError(f"compute_dtype is {compute_dtype!r}; use one of {COMPUTE_DTYPES}.")
    config = read_config(source, head)
    family = config.model_type
    for name, value in _FIXED_SETTINGS.items():
        _require(source, name, getattr(config, name, value), [value])

    fields = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_size": config.hidden_size // config.num_attention_heads,
        "max_length": config.max_position_embeddings,
    }
    if family == "gpt2":
        fields |= _gpt2_fields(source, config)
    elif family in DECODERS:
        fields |= _llama_fields(source, config)
    else:
        fields |= _encoder_fields(source, config)
    if head == "score":
        fields["labels"] = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    return Architecture(
        family=family,
        head=head,
        tied_head=head == "language" and config.tie_word_embeddings,
        compute_dtype=compute_dtype,
        remat=remat,
        **fields,
    )


def _gpt2_fields(source: model_files.Source, config: Any) -> dict[str, Any]:
    return {
        "mlp_width": config.n_inner or 4 * config.n_embd,
        "activation": _activation(source, config, "activation_function"),
        "norm_epsilon": config.layer_norm_epsilon,
    }


def _llama_fields(source: model_files.Source, config: Any) -> dict[str, Any]:
    family, rope = config.model_type, config.rope_parameters
    _require(source, "rope_type", rope.get("rope_type"), ROPE_TYPES)
    _require(source, "partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), [1.0])
    for layer_type in getattr(config, "layer_types", None) or []:
        _require(source, "layer_types", layer_type, ["full_attention"])
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return {
        "mlp_width": config.intermediate_size,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size,
        "activation": _activation(source, config, "hidden_act"),
        "norm_epsilon": config.rms_norm_eps,
        "rope": make_rope(rope, head_size, config.max_position_embeddings),
        "rms_norm": True,
        "gated_mlp": True,
        "query_key_norm": family == "qwen3",
        "qkv_bias": family == "qwen2" or config.attention_bias,
        "attention_output_bias": family != "qwen2" and config.attention_bias,
        "mlp_bias": family == "llama" and config.mlp_bias,
    }


def _encoder_fields(source: model_files.Source, config: Any) -> dict[str, Any]:
    if config.model_type == "distilbert":
        return {
            "mlp_width": config.hidden_dim,
            "activation": _activation(source, config, "activation"),
            "norm_epsilon": 1e-12,
        }
    _require(source, "is_decoder", config.is_decoder, [False])
    # RoBERTa's positions start after its padding id, which shortens its context.
    first_position = config.pad_token_id + 1 if config.model_type == "roberta" else 0
    return {
        "mlp_width": config.intermediate_size,
        "activation": _activation(source, config, "hidden_act"),
        "norm_epsilon": config.layer_norm_eps,
        "token_types": config.type_vocab_size,
        "first_position": first_position,
        "max_length": config.max_position_embeddings - first_position,
    }


def _activation(source: model_files.Source, config: Any, setting: str) -> str:
    _require(source, setting, getattr(config, setting), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]


def _require(
    source: model_files.Source, setting: str, value: Any, supported: Collection[Any]
) -> None:
    if value not in list(supported):
        raise ValueError(
            f"The model '{source}' has {setting}={value!r}, which is not supported in this role. "
            f"Supported: {', '.join(map(repr, supported))}."
        )
