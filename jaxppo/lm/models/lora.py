"""Low-rank adapters (Hu et al., 2021), kept in a tree apart from the frozen base."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo._store.stack import Stack
from jaxppo.lm.data import MAX_LORA_RANK
from jaxppo.lm.models import token_rows
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.weights import tensor_shapes, tensors

TARGETS = ("query", "key", "value", "output", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class LoRA(Checked):
    """Trains W + (alpha / rank) up @ down in place of each targeted matrix W, which is frozen."""

    rank: int = setting(16, "The adapters' rank.", POSITIVE, most=MAX_LORA_RANK)
    _: dataclasses.KW_ONLY
    alpha: float = setting(32.0, "The adapters are scaled by alpha / rank.", POSITIVE)
    targets: tuple[str, ...] = setting(
        TARGETS, "Of attention: query, key, value, output. Of the MLP: gate, up, down."
    )
    added_tokens: bool = setting(
        True, "Also train a language model's rows for its end tokens and other added tokens."
    )

    def __post_init__(self) -> None:
        if isinstance(self.targets, str):
            object.__setattr__(self, "targets", (self.targets,))
        super().__post_init__()
        if not self.targets or not set(self.targets) <= set(TARGETS):
            raise ValueError(f"LoRA.targets is {self.targets}; choose from {TARGETS}.")


def init_adapters(lora: LoRA, model: Architecture, key: jax.Array) -> Params:
    """Draws float32 adapters that change nothing yet, because every `lora_up` is zero."""
    kernels = {
        path[2:-1]: shape.shape
        for path, shape in tensor_shapes(model).items()
        if path[-1] == "kernel" and path[-2] in lora.targets
    }
    if not kernels:
        raise ValueError(f"LoRA.targets is {lora.targets}, but {model.family} has no such matrix.")
    # One draw serves all, because each would be compiled apart.
    ends = np.cumsum([inputs for _, inputs in kernels.values()])
    drawn = jax.random.uniform(key, (model.layers, lora.rank, ends[-1]), jnp.float32, -1, 1)
    adapters = {}
    for end, (path, (outputs, inputs)) in zip(ends, kernels.items(), strict=True):
        adapters[*path, "lora_down"] = drawn[..., end - inputs : end] * inputs**-0.5
        adapters[*path, "lora_up"] = jnp.zeros((model.layers, outputs, lora.rank), jnp.float32)
    return {"layers": Stack(unflatten_dict(adapters), ())} | token_rows.init_rows(model)


def attach(lora: LoRA, base: Params, trained: Params) -> Params:
    """Returns parameters that run as the adapted model, and share the base's arrays.

    The adapters of a joined matrix are joined too, into one of their ranks' sum.
    """
    layers: Stack = base["layers"]
    arrays, adapters = flatten_dict(layers.arrays), flatten_dict(trained["layers"].arrays)
    for block, module, _ in [path for path in arrays if path[-1] == "kernel"]:
        outputs, end, downs, ups = arrays[block, module, "kernel"].shape[1], 0, [], []
        for name, size in dict(layers.joined).get(module, [(module, outputs)]):
            start, end = end, end + size
            if (block, name, "lora_up") in adapters:
                up = adapters[block, name, "lora_up"] * (lora.alpha / lora.rank)
                ups.append(jnp.pad(up, [(0, 0), (start, outputs - end), (0, 0)]))
                downs.append(adapters[block, name, "lora_down"])
        if downs:
            arrays[block, module, "lora_down"] = jnp.concatenate(downs, axis=1)
            arrays[block, module, "lora_up"] = jnp.concatenate(ups, axis=2)
    return base | trained | {"layers": Stack(unflatten_dict(arrays), layers.joined)}


def merged(layers: Params, dtype: str) -> Params:
    """Adds any attached adapters into their matrices, for one layer's weights or all layers'."""
    arrays = flatten_dict(layers)
    for module in [path[:-1] for path in arrays if path[-1] == "lora_down"]:
        up, down = (arrays.pop((*module, x)).astype(dtype) for x in ("lora_up", "lora_down"))
        kernel = arrays[*module, "kernel"].astype(np.float32)
        if dtype == "float32":
            arrays[*module, "kernel"] = kernel + up @ down
        else:
            change = jnp.matmul(up, down, preferred_element_type=jnp.float32)
            arrays[*module, "kernel"] = _dithered(kernel + change)
    return unflatten_dict(arrays)


def _dithered(matrix: jax.Array) -> jax.Array:
    """Rounds to bfloat16 without bias, by a fixed pattern.

    The base is in bfloat16 already, so the nearest number would undo an adapter's small changes.
    """
    rows, columns = (jax.lax.broadcasted_iota(jnp.uint32, matrix.shape, axis) for axis in (0, 1))
    # These steps spread the pattern evenly over any part of the plane (Roberts's R2 sequence).
    dither = (rows * np.uint32(0xC13FA9A9) + columns * np.uint32(0x91E10DA5)) >> 16
    return ((matrix.view(jnp.uint32) + dither) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def merged_on_host(model: Architecture, params: Params) -> dict[tuple[str, ...], np.ndarray]:
    """Returns what `tensors` does, with any attached adapters merged in float32."""
    layers: Stack = jax.tree.map(np.asarray, params["layers"])
    params = params | {"layers": Stack(merged(layers.arrays, "float32"), layers.joined)}
    for table, change in params.pop(token_rows.ROWS, {}).items():
        params[table] = token_rows.add_to_table(model.trained_tokens, params[table], change)
    return tensors(params)
