"""The shapes of a model's parameters, and reading them from safetensors."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jaxppo._devices import sharding as _sharding
from jaxppo.lm.hub import model_files, peft
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.attention import Dense
from jaxppo.lm.models.classifier import EncoderLayer
from jaxppo.lm.models.decoder import DecoderLayer
from jaxppo.lm.models.layers import norm
from jaxppo.lm.models.tensor_names import TRUNK_PREFIXES, StoredTensor, stored_tensor

_STORED_DTYPES = ("F64", "F32", "F16", "BF16")

Loader = Callable[[model_files.Source, Architecture], Params]


def parameter_shapes(model: Architecture, dtype: str = "float32") -> Params:
    """The tree that `load_params` returns, as `jax.ShapeDtypeStruct`s. Allocates nothing."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), _traced_shapes(model))


@functools.cache
def _traced_shapes(model: Architecture) -> Params:
    def zeros() -> Params:
        width, key = model.width, jax.random.key(0)
        x = jnp.zeros((1, 1, width))
        layer = (DecoderLayer if model.is_decoder else EncoderLayer)(model).init(
            key, x, jnp.zeros((1, 1), int), Dense(jnp.ones((1, 1, 1), bool)), slice(None)
        )
        params: Params = {
            "embedding": jnp.zeros((model.vocab_size, width)),
            "layers": {str(index): layer["params"] for index in range(model.layers)},
            "norm": norm(model).init(key, x)["params"],
        }
        if model.rope is None:
            params["positions"] = jnp.zeros((model.first_position + model.max_length, width))
        if model.token_types:
            params["token_types"] = jnp.zeros((model.token_types, width))
        if model.head == "language" and not model.tied_head:
            params["unembedding"] = jnp.zeros((model.vocab_size, width))
        if model.head == "score":
            params["score"] = {"kernel": jnp.zeros((len(model.labels), width))}
        if not model.is_decoder:
            params["pooler"] = {"kernel": jnp.zeros((width, width)), "bias": jnp.zeros(width)}
            params["score"]["bias"] = jnp.zeros(len(model.labels))
        return params

    return jax.eval_shape(zeros)


def load_params(
    source: model_files.Source,
    model: Architecture,
    *,
    dtype: str = "float32",
    sharding: jax.sharding.Sharding | Params | None = None,
) -> Params:
    """Reads the weights one tensor at a time, each straight onto its devices.

    Args:
        source: a hub name or a folder.
        model: from `read_architecture(source)`.
        dtype: the type to hold them in. Weights that are trained need float32.
        sharding: one for all, or a tree like `parameter_shapes(model)`; None is the default device.
    """
    shapes = flatten_dict(parameter_shapes(model, dtype))
    shardings = (
        flatten_dict(sharding) if isinstance(sharding, dict) else dict.fromkeys(shapes, sharding)
    )
    params = {}
    with contextlib.ExitStack() as open_files:
        checkpoint = _Checkpoint(model_files.snapshot(source), model, open_files)
        if model.tied_head:
            checkpoint.check_tied()
        for path, shape in shapes.items():
            array = np.ascontiguousarray(checkpoint.read(path, shape.shape), shape.dtype)
            if (target := shardings[path]) is None:
                placed = jax.device_put(array, may_alias=False)
            else:
                placed = jax.make_array_from_callback(array.shape, target, array.__getitem__)
            # Waiting keeps host copies from piling up behind the transfers.
            params[path] = placed.block_until_ready()
        checkpoint.check_adapter_is_applied()
    return unflatten_dict(params)


def load_sharded(
    source: model_files.Source, model: Architecture, mesh: Mesh, dtype: str = "float32"
) -> Params:
    sharding = _sharding.by_parameter(parameter_shapes(model, dtype), mesh)
    return load_params(source, model, dtype=dtype, sharding=sharding)


def narrowed(params: Params) -> Params:
    """With its matrices in bfloat16, if that changes no number, as for files of that type."""
    matrices = [x for x in jax.tree.leaves(params) if x.ndim == 2]
    if not all(map(_is_bfloat16, matrices)):
        return params
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim == 2 else x, params)


@jax.jit
def _is_bfloat16(x: jax.Array) -> jax.Array:
    # XLA may leave out a cast there and back.
    return ~(jax.lax.bitcast_convert_type(x, jnp.uint32) & 0xFFFF).any()


def blank_params(source: model_files.Source, model: Architecture) -> Params:
    """Stands in for a loader under `jax.eval_shape`."""
    return jax.tree.map(jnp.zeros_like, parameter_shapes(model))


def _open(path: Path) -> Any:
    try:
        # A memory map would count every page read towards the process's peak memory.
        return safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or incomplete ({error}). Download or save it again."
        ) from None


class _Checkpoint:
    """The tensors of all shards, looked up by our parameter paths."""

    def __init__(
        self, source: model_files.Source, model: Architecture, stack: contextlib.ExitStack
    ):
        self._source, self._model = source, model
        self._tensors: dict[str, tuple[Any, str]] = {}
        for path in model_files.weight_files(source):
            file = stack.enter_context(_open(path))
            names = file.keys()
            self._tensors |= {self._plain(name): (file, name) for name in names}
        self._adapter = peft.find_adapter(source)
        self._unapplied: set[str] = set()
        if self._adapter:
            file = stack.enter_context(_open(self._adapter.weights))
            # Besides its factors, it may hold whole tensors, such as a head, which replace ours.
            own = peft.names_in_model(file.keys())
            own_tensors = {self._plain(inner): (file, name) for inner, name in own.items()}
            self._tensors |= own_tensors
            self._unapplied = set(own_tensors)

    def _plain(self, name: str) -> str:
        """Drops what varies between checkpoints: the trunk's prefix, and old names for norms."""
        name = name.removeprefix(TRUNK_PREFIXES[self._model.family])
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def read(self, path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        stored = stored_tensor(self._model, path)
        if self._plain(stored.name) not in self._tensors:
            raise ValueError(
                f"The weights of '{self._source}' lack {stored.name}, which its config.json calls "
                "for. Save the whole model, with its head, with save_pretrained."
            )
        file, name = self._tensors[self._plain(stored.name)]
        header = file.get_slice(name)
        if header.get_dtype() not in _STORED_DTYPES:
            raise ValueError(
                f"{name} of '{self._source}' is stored as {header.get_dtype()}. Quantised weights "
                f"are not supported; use one of {', '.join(_STORED_DTYPES)}."
            )
        expected = list(shape[::-1] if stored.transposed else shape)
        if stored.third is not None:
            expected[-1] *= 3
        if header.get_shape() != expected:
            raise ValueError(
                f"{name} of '{self._source}' has shape {header.get_shape()}, but its config.json "
                f"calls for {expected}."
            )
        array = self._adapted(stored, self._take(self._plain(stored.name)))
        if stored.third is not None:
            array = np.split(array, 3, axis=-1)[stored.third]
        return array.T if stored.transposed else array

    def _take(self, plain: str) -> np.ndarray:
        self._unapplied.discard(plain)
        file, name = self._tensors[plain]
        return file.get_tensor(name)

    def _adapted(self, stored: StoredTensor, array: np.ndarray) -> np.ndarray:
        module, _, kind = stored.name.rpartition(".")
        factors = [self._plain(f"{module}.lora_{letter}.weight") for letter in "AB"]
        if not (self._adapter and kind == "weight" and all(x in self._tensors for x in factors)):
            return array
        change = self._adapter.change(module, *map(self._take, factors))
        change = change.T if stored.transposed else change
        if change.shape != array.shape:
            raise ValueError(
                f"The PEFT adapter in '{self._source}' is for another model: it changes {module} "
                f"by {change.shape}, and that has the shape {array.shape}."
            )
        return array.astype(np.float32) + change

    def check_adapter_is_applied(self) -> None:
        if self._unapplied:
            raise peft.unsupported(self._source, f"holds {min(self._unapplied)}")

    def check_tied(self) -> None:
        shape = (self._model.vocab_size, self._model.width)
        if "lm_head.weight" in self._tensors and not np.array_equal(
            self.read(("unembedding",), shape), self.read(("embedding",), shape)
        ):
            raise ValueError(
                f"The model '{self._source}' has tie_word_embeddings=True but stores an lm_head "
                "that differs from its embedding. Set it to false in config.json."
            )
