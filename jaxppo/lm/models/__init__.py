"""Transformers: their layers, weights, adapters, sampling and export."""

from jaxppo.lm.models.architecture import Architecture, Params, read_architecture, read_config
from jaxppo.lm.models.choosing import Cut
from jaxppo.lm.models.classifier import classify, pack_texts
from jaxppo.lm.models.completions import Context
from jaxppo.lm.models.export import save_pretrained
from jaxppo.lm.models.export_adapter import save_adapter
from jaxppo.lm.models.families import FAMILIES
from jaxppo.lm.models.lora import LoRA, init_adapters
from jaxppo.lm.models.policy import LanguagePolicy, own_params
from jaxppo.lm.models.sampler import Completions, Sampler, Samples, show
from jaxppo.lm.models.score_policy import ScorePolicy
from jaxppo.lm.models.weights import (
    Loader,
    blank_params,
    load_params,
    load_sharded,
    narrowed,
    parameter_shapes,
)

__all__ = [
    "FAMILIES",
    "Architecture",
    "Completions",
    "Context",
    "Cut",
    "LanguagePolicy",
    "LoRA",
    "Loader",
    "Params",
    "Sampler",
    "Samples",
    "ScorePolicy",
    "attention",
    "blank_params",
    "classify",
    "digests",
    "head",
    "init_adapters",
    "load_params",
    "load_sharded",
    "narrowed",
    "own_params",
    "pack_texts",
    "packing",
    "parameter_shapes",
    "read_architecture",
    "read_config",
    "save_adapter",
    "save_pretrained",
    "show",
    "slots",
    "turn_taking",
]
