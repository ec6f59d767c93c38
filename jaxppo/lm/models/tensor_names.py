"""Where each of our parameters lies in a transformers checkpoint, for reading and writing."""

from typing import NamedTuple

from jaxppo.lm.models.architecture import Architecture

TRUNK_PREFIXES = {
    "gpt2": "transformer.",
    "llama": "model.",
    "qwen2": "model.",
    "qwen3": "model.",
    "bert": "bert.",
    "distilbert": "distilbert.",
    "roberta": "roberta.",
}

_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "layers": "h",
    "attention_norm": "ln_1",
    "query": "attn.c_attn",
    "key": "attn.c_attn",
    "value": "attn.c_attn",
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_LLAMA = {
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
_BERT = {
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
_DISTILBERT = _BERT | {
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
_TRUNKS = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _BERT,
}
_DECODER_HEADS = {"unembedding": "lm_head", "score": "score"}
_ENCODER_HEADS = {
    "bert": {"pooler": "bert.pooler.dense", "score": "classifier"},
    "distilbert": {"pooler": "pre_classifier", "score": "classifier"},
    "roberta": {"pooler": "classifier.dense", "score": "classifier.out_proj"},
}
_THIRDS = {"query": 0, "key": 1, "value": 2}


class StoredTensor(NamedTuple):
    name: str
    transposed: bool = False
    """Whether it is stored as [inputs, outputs], as in GPT-2; ours are the other way round."""
    third: int | None = None
    """Which third of the last axis is meant: GPT-2 stores query, key and value as one."""


def stored_tensor(model: Architecture, path: tuple[str, ...]) -> StoredTensor:
    """The tensor that holds the parameter at `path`."""
    suffix = "bias" if path[-1] == "bias" else "weight"
    heads = _ENCODER_HEADS.get(model.family, _DECODER_HEADS)
    if path[0] in heads:
        return StoredTensor(f"{heads[path[0]]}.{suffix}")

    names, prefix = _TRUNKS[model.family], TRUNK_PREFIXES[model.family]
    if path[0] != "layers":
        return StoredTensor(f"{prefix}{names[path[0]]}.{suffix}")
    name = f"{prefix}{names['layers']}.{path[1]}.{names[path[-2]]}.{suffix}"
    if model.family == "gpt2":
        return StoredTensor(name, path[-1] == "kernel", _THIRDS.get(path[-2]))
    return StoredTensor(name)
