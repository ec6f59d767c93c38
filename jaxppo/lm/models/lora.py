"""Low-rank adapters (Hu et al., 2021), kept in a tree apart from the frozen base."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxppo._common import POSITIVE, Checked, setting
from jaxppo.lm.data import RANK
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.weights import parameter_shapes

TARGETS = ("query", "key", "value", "output", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class LoRA(Checked):
    """Trains W + (alpha / rank) up @ down in place of each targeted matrix W, which is frozen."""

    rank: int = setting(16, "The adapters' rank.", POSITIVE, most=RANK)
    _: dataclasses.KW_ONLY
    alpha: float = setting(32.0, "The adapters are scaled by alpha / rank.", POSITIVE)
    targets: tuple[str, ...] = setting(
        TARGETS, "Of attention: query, key, value, output. Of the MLP: gate, up, down."
    )

    def __post_init__(self) -> None:
        if isinstance(self.targets, str):
            object.__setattr__(self, "targets", (self.targets,))
        super().__post_init__()
        if not self.targets or not set(self.targets) <= set(TARGETS):
            raise ValueError(f"LoRA.targets is {self.targets}; choose from {TARGETS}.")


def init_adapters(lora: LoRA, model: Architecture, key: jax.Array) -> Params:
    """float32 adapters that change nothing yet, because every `lora_up` is zero."""
    kernels = {
        path[:-1]: shape.shape
        for path, shape in flatten_dict(parameter_shapes(model)).items()
        if path[-1] == "kernel" and path[-2] in lora.targets
    }
    if not kernels:
        raise ValueError(f"LoRA.targets is {lora.targets}, but {model.family} has no such matrix.")
    adapters = {}
    for index, (path, (outputs, inputs)) in enumerate(kernels.items()):
        bound = inputs**-0.5
        adapters[*path, "lora_down"] = jax.random.uniform(
            jax.random.fold_in(key, index), (lora.rank, inputs), jnp.float32, -bound, bound
        )
        adapters[*path, "lora_up"] = jnp.zeros((outputs, lora.rank), jnp.float32)
    return unflatten_dict(adapters)


def attach(lora: LoRA, base: Params, adapters: Params) -> Params:
    """Parameters that run as the adapted model. The base's arrays are shared, not copied."""
    scaled = {
        path: array * (lora.alpha / lora.rank) if path[-1] == "lora_up" else array
        for path, array in flatten_dict(adapters).items()
    }
    return unflatten_dict(flatten_dict(base) | scaled)


def merged_on_host(params: Params) -> dict[tuple[str, ...], np.ndarray]:
    """float32 arrays by path, with any attached adapters added into their matrices."""
    arrays = {path: np.asarray(array, np.float32) for path, array in flatten_dict(params).items()}
    for module in [path[:-1] for path in arrays if path[-1] == "lora_down"]:
        change = arrays.pop((*module, "lora_up")) @ arrays.pop((*module, "lora_down"))
        arrays[*module, "kernel"] = arrays[*module, "kernel"] + change
    return arrays
