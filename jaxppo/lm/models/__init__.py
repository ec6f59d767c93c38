"""Transformers: their layers, weights, adapters, sampling and export."""

from jaxppo.lm.models.architecture import Architecture, Params, read_architecture, read_config
from jaxppo.lm.models.classifier import classify
from jaxppo.lm.models.export import save_pretrained
from jaxppo.lm.models.lora import LoRA, init_adapters
from jaxppo.lm.models.policy import Context, LanguagePolicy
from jaxppo.lm.models.sampler import Completions, Sampler, Samples, show
from jaxppo.lm.models.weights import (
    Loader,
    blank_params,
    load_params,
    load_sharded,
    parameter_shapes,
)

__all__ = [
    "Architecture",
    "Completions",
    "Context",
    "LanguagePolicy",
    "LoRA",
    "Loader",
    "Params",
    "Sampler",
    "Samples",
    "attention",
    "blank_params",
    "classify",
    "digests",
    "head",
    "init_adapters",
    "load_params",
    "load_sharded",
    "parameter_shapes",
    "read_architecture",
    "read_config",
    "save_pretrained",
    "show",
]
