"""The table of model families: how each one's config and tensors map to our one transformer."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """Stands for the value that a transformers config has under this name."""

    name: str


class Family(NamedTuple):
    title: str
    """How transformers' classes for it begin."""
    prefix: str
    """Of the tensors that are no head's."""
    tensors: Mapping[str, str]
    """The stored name of each of our modules. Those with one name are stored joined, in order."""
    traits: Mapping[str, Any]
    """Fields of `Architecture`, and `window` and `rotary`, which give each layer's attention. Each
    is a value, a `Setting` or a function of the config."""
    heads: Mapping[str, str] = {"unembedding": "lm_head", "score": "score"}
    language_class: str | None = None
    """If it is not the title and "ForCausalLM"."""
    transposed: bool = False
    """Whether a layer's matrices are stored as [inputs, outputs]."""
    joined_by_head: bool = False
    """Whether a joined matrix has one head's query, key and value, and then the next head's."""

    @property
    def classes(self) -> dict[str, str]:
        """The name of transformers' class for each kind of head."""
        language = self.language_class or f"{self.title}ForCausalLM"
        return {"language": language, "score": f"{self.title}ForSequenceClassification"}


_LLAMA_TENSORS = {
    "embedding": "embed_tokens",
    "norm": "norm",
    "layers": "layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NORMED_OUTPUT_TENSORS = _LLAMA_TENSORS | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_PHI3_TENSORS = _LLAMA_TENSORS | {
    **dict.fromkeys(["query", "key", "value"], "self_attn.qkv_proj"),
    **dict.fromkeys(["gate", "up"], "mlp.gate_up_proj"),
}
_GPT2_TENSORS = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "layers": "h",
    "attention_norm": "ln_1",
    **dict.fromkeys(["query", "key", "value"], "attn.c_attn"),
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_NEOX_TENSORS = _LLAMA_TENSORS | {
    "embedding": "embed_in",
    "norm": "final_layer_norm",
    **dict.fromkeys(["query", "key", "value"], "attention.query_key_value"),
    "output": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}
_BERT_TENSORS = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILBERT_TENSORS = _BERT_TENSORS | {
    "layers": "transformer.layer",
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}

_BIASES = dict.fromkeys(["qkv_bias", "attention_output_bias"], Setting("attention_bias"))
_WINDOW = {"window": Setting("sliding_window")}
_PLAIN = {
    "mlp_width": Setting("intermediate_size"),
    "activation": Setting("hidden_act"),
    "norm_epsilon": Setting("layer_norm_eps"),
}
_LLAMA = _PLAIN | {
    "pad_token": Setting("pad_token_id"),
    "kv_heads": Setting("num_key_value_heads"),
    "norm_epsilon": Setting("rms_norm_eps"),
    **dict.fromkeys(["rotary", "rms_norm", "gated_mlp"], True),
    **dict.fromkeys(["qkv_bias", "attention_output_bias", "mlp_bias"], False),
}
_BIASED_LLAMA = _LLAMA | _BIASES | {"mlp_bias": Setting("mlp_bias")}
_GEMMA3 = {
    "activation": Setting("hidden_activation"),
    "query_key_norm": "head",
    "output_norms": True,
    "norm_offset": 1.0,
    "embedding_scale": lambda config: config.hidden_size**0.5,
    "query_scale": lambda config: (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
}
_OLMO2 = {"query_key_norm": "whole", "input_norms": False, "output_norms": True}
_GPT2 = {
    "mlp_width": lambda config: config.n_inner or 4 * config.n_embd,
    "activation": Setting("activation_function"),
    "norm_epsilon": Setting("layer_norm_epsilon"),
}
_NEOX = {"rotary": "partly", "parallel_blocks": Setting("use_parallel_residual")}
_BERT = _PLAIN | {"token_types": Setting("type_vocab_size")}
_DISTILBERT = {
    "mlp_width": Setting("hidden_dim"),
    "activation": Setting("activation"),
    "norm_epsilon": 1e-12,
    "pooler_activation": "relu",
}

DECODERS = {
    "gemma3_text": Family(
        *("Gemma3Text", "model.", _NORMED_OUTPUT_TENSORS, _LLAMA | _BIASES | _WINDOW | _GEMMA3),
        language_class="Gemma3ForCausalLM",
    ),
    "gpt2": Family(
        *("GPT2", "transformer.", _GPT2_TENSORS, _GPT2),
        language_class="GPT2LMHeadModel",
        transposed=True,
    ),
    "gpt_neox": Family(
        *("GPTNeoX", "gpt_neox.", _NEOX_TENSORS, _PLAIN | _BIASES | _NEOX),
        heads={"unembedding": "embed_out", "score": "score"},
        joined_by_head=True,
    ),
    "llama": Family("Llama", "model.", _LLAMA_TENSORS, _BIASED_LLAMA),
    "mistral": Family("Mistral", "model.", _LLAMA_TENSORS, _LLAMA | _WINDOW),
    "olmo2": Family("Olmo2", "model.", _NORMED_OUTPUT_TENSORS, _LLAMA | _BIASES | _OLMO2),
    "phi3": Family("Phi3", "model.", _PHI3_TENSORS, _LLAMA | _WINDOW | {"rotary": "partly"}),
    "qwen2": Family("Qwen2", "model.", _LLAMA_TENSORS, _LLAMA | _WINDOW | {"qkv_bias": True}),
    "qwen3": Family(
        "Qwen3", "model.", _LLAMA_TENSORS, _LLAMA | _BIASES | _WINDOW | {"query_key_norm": "head"}
    ),
    "smollm3": Family("SmolLM3", "model.", _LLAMA_TENSORS, _BIASED_LLAMA | _WINDOW),
}
ENCODERS = {
    "bert": Family(
        *("Bert", "bert.", _BERT_TENSORS, _BERT),
        heads={"pooler": "bert.pooler.dense", "score": "classifier"},
    ),
    "distilbert": Family(
        *("DistilBert", "distilbert.", _DISTILBERT_TENSORS, _DISTILBERT),
        heads={"pooler": "pre_classifier", "score": "classifier"},
    ),
    # Its positions start after its padding id.
    "roberta": Family(
        *("Roberta", "roberta.", _BERT_TENSORS),
        _BERT | {"first_position": lambda config: config.pad_token_id + 1},
        heads={"pooler": "classifier.dense", "score": "classifier.out_proj"},
    ),
}
FAMILIES = DECODERS | ENCODERS
"""By transformers' `model_type`."""
