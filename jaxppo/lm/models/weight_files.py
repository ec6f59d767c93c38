"""Reads a parameter from a model's files, through any adapters and runs on top of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors

from jaxppo.lm.hub import TrainedRun, model_files, peft
from jaxppo.lm.models import digests, token_rows
from jaxppo.lm.models.architecture import Architecture, read_config
from jaxppo.lm.models.families import FAMILIES
from jaxppo.lm.models.tensor_names import stored_tensor

_STORED_DTYPES = ("F64", "F32", "F16", "BF16")

Key = tuple[str, ...]
_EMBEDDING, _HEAD = ("embedding",), ("unembedding",)


class Weights(Protocol):
    def has(self, path: Key) -> bool: ...

    def read(self, path: Key, shape: tuple[int, ...]) -> np.ndarray: ...


def open_weights(
    source: model_files.Snapshot,
    model: Architecture,
    stack: contextlib.ExitStack,
    *,
    whole: bool = True,
) -> Weights:
    """Opens a model. If the `whole` is read, `stack` refuses an adapter with unread tensors."""

    def as_tied(layer: model_files.Snapshot, weights: Weights, own: _Tensors | None) -> Weights:
        is_tied = model.is_decoder and read_config(layer, "none").tie_word_embeddings
        return _Tied(layer, weights, own) if is_tied else weights

    if source.run:
        assert source.base
        base, run = source.base, source.run

        def open_base() -> Weights:
            if run.lora_scale:
                advice = f"The run {source} needs the original."
                digests.check_same_weights(run.stored["digests"], base, advice)
            return open_weights(base, model, stack, whole=whole)

        return as_tied(source, _Trained(run, functools.cache(open_base)), None)
    if source.base:
        below = open_weights(source.base, model, stack, whole=whole)
    else:
        stored = stored_tensors(source, model, stack)
        below = as_tied(dataclasses.replace(source, with_adapter=False), stored, stored)
    if not (adapter := peft.find_adapter(source)):
        return below
    own = adapter_tensors(source, adapter, model, stack)
    if whole:
        stack.push(lambda error, *_: None if error else own.check_all_were_read())
    return as_tied(source, _Adapted(adapter, own, below), own)


def stored_tensors(
    source: model_files.Source, model: Architecture, stack: contextlib.ExitStack
) -> "_Tensors":
    """Opens the tensors of the model under any runs and adapters."""
    files = [stack.enter_context(_open(path)) for path in model_files.weight_files(source)]
    return _Tensors(source, model, {x: (file, x) for file in files for x in file.keys()})  # noqa: SIM118


def adapter_tensors(
    source: model_files.Source,
    adapter: peft.Adapter,
    model: Architecture,
    stack: contextlib.ExitStack,
) -> "_Tensors":
    file = stack.enter_context(_open(adapter.weights))
    names = peft.names_in_model(file.keys())
    return _Tensors(source, model, {inner: (file, name) for inner, name in names.items()})


def _open(path: Path) -> Any:
    try:
        # A memory map would count every page read towards the process's peak memory.
        return safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or incomplete ({error}). Download or save it again."
        ) from None


class _Tensors:
    """The tensors of some safetensors files, looked up by our parameter paths."""

    def __init__(
        self, source: model_files.Source, model: Architecture, found: Mapping[str, tuple[Any, str]]
    ) -> None:
        self.source, self.model, self._family = source, model, FAMILIES[model.family]
        self._tensors = {self._plain(name): place for name, place in found.items()}
        self._unread = set(self._tensors)

    def has(self, path: Key) -> bool:
        return self._plain(stored_tensor(self.model, path).name) in self._tensors

    def read(self, path: Key, shape: tuple[int, ...]) -> np.ndarray:
        stored = stored_tensor(self.model, path)
        if not self.has(path):
            raise ValueError(
                f"The weights of '{self.source}' lack {stored.name}, which its config.json calls "
                "for. Save the whole model, with its head, with save_pretrained."
            )
        file, name = self._tensors[self._plain(stored.name)]
        header = file.get_slice(name)
        if header.get_dtype() not in _STORED_DTYPES:
            raise ValueError(
                f"{name} of '{self.source}' is stored as {header.get_dtype()}. Quantised weights "
                f"are not supported; use one of {', '.join(_STORED_DTYPES)}."
            )
        expected = list(stored.whole_shape(shape))[:: -1 if stored.transposed else 1]
        if header.get_shape() != expected:
            raise ValueError(
                f"{name} of '{self.source}' has shape {header.get_shape()}, but its config.json "
                f"calls for {expected}."
            )
        array = self._take(self._plain(stored.name))
        return stored.own(array.T if stored.transposed else array)

    def token_rows(self, module: str) -> np.ndarray | None:
        """Returns the rows that an adapter puts into a table."""
        name = self._plain(f"{module}.{peft.TOKEN_ROWS}")
        return self._take(name) if name in self._tensors else None

    def factors(self, module: str) -> list[np.ndarray]:
        """Returns an adapter's `down` and `up` for a stored module, or nothing."""
        names = [self._plain(f"{module}.lora_{letter}.weight") for letter in "AB"]
        return list(map(self._take, names)) if all(x in self._tensors for x in names) else []

    def check_all_were_read(self) -> None:
        model = self.model
        unwanted = ["unembedding"] * (model.head != "language") + ["score"] * model.new_head
        heads = tuple(f"{self._family.heads.get(x)}." for x in unwanted)
        if unread := [name for name in self._unread if not name.startswith(heads)]:
            raise peft.unsupported(self.source, f"holds {min(unread)}")

    def _take(self, plain: str) -> np.ndarray:
        self._unread.discard(plain)
        file, name = self._tensors[plain]
        return file.get_tensor(name)

    def _plain(self, name: str) -> str:
        """Drops what varies between checkpoints: the trunk's prefix, and other names for parts."""
        if name.startswith("lm_head."):
            name = name.replace("lm_head", self._family.heads.get("unembedding", "lm_head"))
        name = name.removeprefix(self._family.prefix)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class _Tied:
    """Weights whose embedding is the head too. Their `own` files may store it as either."""

    def __init__(self, source: model_files.Source, weights: Weights, own: _Tensors | None) -> None:
        self._source, self._weights, self._own = source, weights, own

    def has(self, path: Key) -> bool:
        return path in (_EMBEDDING, _HEAD) or self._weights.has(path)

    def read(self, path: Key, shape: tuple[int, ...]) -> np.ndarray:
        if path not in (_EMBEDDING, _HEAD):
            return self._weights.read(path, shape)
        names = [x for x in (_EMBEDDING, _HEAD) if self._own and self._own.has(x)] or [_EMBEDDING]
        table = self._weights.read(names[0], shape)
        own = self._own if len(names) == 2 else None
        if (
            own
            and own.model.head == "language"
            and (own.read(_HEAD, shape) != own.read(_EMBEDDING, shape)).any()
        ):
            raise ValueError(
                f"The model '{self._source}' has tie_word_embeddings=True but stores an lm_head "
                "that differs from its embedding. Set it to false in config.json."
            )
        return table


class _Adapted:
    """Weights under a PEFT adapter, which may also hold whole tensors, such as a head."""

    def __init__(self, adapter: peft.Adapter, own: _Tensors, below: Weights) -> None:
        self._adapter, self._own, self._below = adapter, own, below

    def has(self, path: Key) -> bool:
        return self._own.has(path) or self._below.has(path)

    def read(self, path: Key, shape: tuple[int, ...]) -> np.ndarray:
        array = (self._own if self._own.has(path) else self._below).read(path, shape)
        stored = stored_tensor(self._own.model, path)
        is_table = path in (_EMBEDDING, _HEAD)
        if is_table and (rows := self._own.token_rows(stored.module)) is not None:
            tokens = self._adapter.tokens(is_head=path == _HEAD)
            if rows.shape != (len(tokens), shape[1]) or not all(0 <= x < shape[0] for x in tokens):
                raise peft.unsupported(self._own.source, f"has rows that do not fit {stored.name}")
            array = array.astype(np.float32)
            array[tokens] = rows
        if not (stored.kind == "weight" and (factors := self._own.factors(stored.module))):
            return array
        down, up = self._adapter.scaled(stored.module, *factors)
        if (found := (len(up), down.shape[1])) != (whole := stored.whole_shape(shape)):
            raise ValueError(
                f"The PEFT adapter in '{self._own.source}' is for another model: it changes "
                f"{stored.module} by {found}, and that has the shape {whole}."
            )
        return array.astype(np.float32) + stored.own(up) @ down


class _Trained:
    """The weights of a run. One that trained them all needs none of its base's."""

    def __init__(self, run: TrainedRun, below: Callable[[], Weights]) -> None:
        self._run, self._arrays, self._below = run, run.read_weights(), below

    def has(self, path: Key) -> bool:
        return path in self._arrays or bool(self._run.lora_scale and self._below().has(path))

    def read(self, path: Key, shape: tuple[int, ...]) -> np.ndarray:
        array = self._arrays[path] if path in self._arrays else self._below().read(path, shape)
        if array.shape != shape:
            raise ValueError(
                f"The run {self._run.folder} has {'.'.join(path)} of shape {array.shape}, but the "
                f"model that it began with now calls for {shape}."
            )
        if (change := self._arrays.get((token_rows.ROWS, *path))) is not None:
            return token_rows.add_to_table(self._run.trained_tokens, array, change)
        module = path[:-1]
        if path[-1] != "kernel" or (*module, "lora_up") not in self._arrays:
            return array
        up = self._arrays[*module, "lora_up"] * self._run.lora_scale
        return array.astype(np.float32) + up @ self._arrays[*module, "lora_down"]
