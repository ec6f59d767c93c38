"""Transformers: their layers, weights, adapters, sampling and export."""

from jaxppo.lm.models.architecture import (
    Architecture,
    Params,
    read_architecture,
    read_config,
    resolve_dtype,
)
from jaxppo.lm.models.classifier import classify, pack_texts
from jaxppo.lm.models.completions import Context
from jaxppo.lm.models.export import save_pretrained
from jaxppo.lm.models.export_adapter import save_adapter
from jaxppo.lm.models.families import FAMILIES
from jaxppo.lm.models.generation import Generation
from jaxppo.lm.models.lora import LoRA
from jaxppo.lm.models.policy import LanguagePolicy, ScorePolicy, own_params
from jaxppo.lm.models.sampler import (
    Completions,
    Sampler,
    Samples,
    empty_batch,
    jitted,
    show,
    take_turn,
)
from jaxppo.lm.models.token_sampling import TopKTopP
from jaxppo.lm.models.weights import Loader, by_layer, load_params, parameter_shapes, read_params

__all__ = [
    "FAMILIES",
    "Architecture",
    "Completions",
    "Context",
    "Generation",
    "LanguagePolicy",
    "LoRA",
    "Loader",
    "Params",
    "Sampler",
    "Samples",
    "ScorePolicy",
    "TopKTopP",
    "by_layer",
    "cache",
    "classify",
    "digests",
    "empty_batch",
    "head",
    "jitted",
    "load_params",
    "own_params",
    "pack_texts",
    "packing",
    "parameter_shapes",
    "read_architecture",
    "read_config",
    "read_params",
    "resolve_dtype",
    "save_adapter",
    "save_pretrained",
    "show",
    "slots",
    "take_turn",
    "token_rows",
]
