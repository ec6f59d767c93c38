"""Tiny random models with tiny tokenizers, written as folders, without torch or downloads."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxppo._store.stack import restacked, stand_in, unstacked
from jaxppo.lm.hub import model_files as hub
from jaxppo.lm.models.architecture import read_architecture
from jaxppo.lm.models.export import checkpoint_tensors
from jaxppo.lm.models.families import DECODERS, FAMILIES
from jaxppo.lm.models.weights import load_params, parameter_shapes

STOP = "<|endoftext|>"
STOP_ID = 0
LETTERS = "abcdefghijklmnopqrstuvwxyz.,:!?"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + STOP + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WORDS = ["the", "film", "was", "good", "bad", "very", "and", "a", "b", "c", "."]
# What sets each family apart, at a size at which short texts meet it.
MIXED_LAYERS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
PECULIAR = {
    "gemma3_text": MIXED_LAYERS | {"query_pre_attn_scalar": 5},
    "gpt_neox": {"num_attention_heads": 2, "rotary_pct": 0.5},
    "mistral": {"sliding_window": 4},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.75},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def letter_tokenizer(chat=True):
    """One token a character (a-z, space, a little punctuation). Token 0 both stops and pads."""
    vocab = {token: index for index, token in enumerate([STOP, "Ġ", *LETTERS])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hub.import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=STOP,
        pad_token=STOP,
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def word_tokenizer():
    """One token a word of WORDS, between [CLS] and [SEP]."""
    vocab = {token: i for i, token in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    return hub.import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, cls_token="[CLS]", sep_token="[SEP]", pad_token="[PAD]"
    )


def tiny_config(family, labels=None, **settings):
    """The content of config.json; `settings` override it."""
    if family == "gpt2":
        config = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128}
    elif family == "distilbert":
        config = {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
    else:
        config = {"hidden_size": 16, "intermediate_size": 24}
        config |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        config["max_position_embeddings"] = 128
    if family in DECODERS.keys() - {"gpt2", "gpt_neox"}:
        config |= {"num_key_value_heads": 2, "head_dim": 8}
    config |= PECULIAR.get(family, {})
    if family in DECODERS:
        config |= {"vocab_size": 2 + len(LETTERS), "bos_token_id": STOP_ID}
        config |= {"eos_token_id": STOP_ID, "pad_token_id": STOP_ID}
    else:
        config |= {"vocab_size": 4 + len(WORDS), "pad_token_id": 1}
    if labels:
        config["architectures"] = [FAMILIES[family].classes["score"]]
        config["id2label"] = dict(enumerate(labels))
    return config | {"model_type": family} | settings


def write_config(folder, family, labels=None, **settings):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tiny_config(family, labels, **settings)))
    return folder


def write_model(folder, family="llama", *, labels=None, seed=0, scale=0.3, chat=True, **settings):
    """Writes a language model, or with `labels` a classifier, and returns its folder."""
    folder = write_config(folder, family, labels, **settings)
    model = read_architecture(folder, head="score" if labels else "language")
    random = np.random.default_rng(seed)
    shapes = parameter_shapes(model)
    params = jax.tree.map_with_path(
        lambda path, leaf: (path[-1].key == "scale") + random.normal(0, scale, leaf.shape),
        unstacked(shapes, stand_in),
    )
    params = restacked(shapes, params)
    safetensors.numpy.save_file(checkpoint_tensors(model, params), folder / "model.safetensors")
    (letter_tokenizer(chat) if family in DECODERS else word_tokenizer()).save_pretrained(folder)
    return folder


def load(folder, **options):
    """(architecture, params) of a folder."""
    model = read_architecture(folder, **options)
    return model, load_params(folder, model)
