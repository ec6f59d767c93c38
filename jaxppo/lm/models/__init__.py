"""Transformers: their layers, weights, adapters, sampling and export."""

from jaxppo.lm.models import cache, digests, head, packing, slots, token_rows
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
