"""Passes arrays between JAX and a simulator's own library, such as torch, which is not imported.

DLPack shares an array where it is, and makes the reader's stream wait for the writer's.
"""

import collections
import contextlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxppo._python_envs import MOST_NAMES, EnvFault
from jaxppo.types import Array


def is_tensor(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__")


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    """The mode in which rsl_rl steps an env. Only in it can the env change what it made in it."""
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else contextlib.nullcontext()


class Tensors:
    """The library and the device of an env's tensors."""

    def __init__(self, example: Any) -> None:
        self._is_torch = not hasattr(example, "__array_namespace__")
        self.library = sys.modules["torch"] if self._is_torch else example.__array_namespace__()
        self.device = example.device
        self.on_host = str(self.device) == "cpu"
        """If so, arrays cross through NumPy, whose DLPack is far quicker than JAX's."""
        self._cards = [self.device] if self._is_torch and self.device.type == "cuda" else []
        self._lent: Any = None

    def jax_device(self) -> jax.Device:
        if self.on_host:
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave it out.
                return jax.local_devices(backend="cpu")[0]
            return jax.local_devices()[0]
        return self.to_jax(self.copy(np.zeros(1, np.float32))).device

    def copy(self, x: Any, dtype: Any = None) -> Any:
        """Returns a new tensor on the env's device."""
        return self.library.asarray(x, dtype=dtype, device=self.device, copy=True)

    def joined(self, parts: Sequence[Any], dtype: Any) -> Any:
        """Copies tensors of `[rows, ...]` into a new and compact one of `[rows, n]`."""
        flat = [x if x.ndim == 2 else x.reshape(x.shape[0], -1) for x in parts]
        whole = self.library.concat(flat, axis=1)
        return whole if whole.dtype == dtype else self.copy(whole, dtype)

    def to_jax(self, tensor: Any) -> Any:
        """Shares a compact tensor that nothing will write to. Keep it until JAX has read it."""
        if self.on_host:
            return np.from_dlpack(tensor)
        try:
            # torch shares only the tensors of its current card.
            with (
                self.library.cuda.device(*self._cards) if self._cards else contextlib.nullcontext()
            ):
                return jax.dlpack.from_dlpack(tensor)
        except (RuntimeError, TypeError) as error:
            raise EnvFault(
                f"the tensors are on {self.device}, where JAX cannot read them. For an NVIDIA "
                f"card, install jaxppo[cuda], and let JAX see that card. ({error})"
            ) from error

    def from_jax(self, array: Array | np.ndarray) -> Any:
        """Returns a copy, which the env may keep or write to."""
        if self.on_host:
            return self.library.asarray(np.array(array))
        self._lent = array  # A card may still be copying it, so JAX must not reuse its memory.
        return self.library.asarray(self.library.from_dlpack(array), copy=True)

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Restores the global generators, which all simulators in a process share."""
        with contextlib.ExitStack() as restoring:
            restoring.callback(random.setstate, random.getstate())
            restoring.callback(np.random.set_state, np.random.get_state())
            if self._is_torch:
                restoring.enter_context(self.library.random.fork_rng(self._cards))
            yield


class EnvLog:
    """Sums the entries of an env's `log` over a rollout, without waiting for its device."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])
        self._names: list[str] = []
        self._copies: list[Any] = []

    def add(self, log: Mapping[Any, Any]) -> None:
        on_device = []
        for name, x in log.items():
            name = str(name).strip("/")
            if isinstance(x, int | float | np.number | np.bool_):
                self._count(name, float(x), 1)
            elif is_tensor(x) and x.device != self._tensors.device:
                self._count(name, float(x.sum()), int(np.prod(x.shape)))
            elif is_tensor(x):
                self._count(name, 0.0, int(np.prod(x.shape)) if x.ndim else 1)
                self._names.append(name)
                on_device.append(x.sum() if x.ndim else x)
        if on_device:
            self._copies.append(self._tensors.library.stack(on_device))

    def sums(self) -> dict[str, list[float]]:
        """Returns each name's total, and of how many numbers. It ends the log."""
        totals = self._tensors.library.concat(self._copies).tolist() if self._copies else []
        for name, total in zip(self._names, totals, strict=True):
            self._count(name, total, 0)
        return dict([(name, x) for name, x in self._sums.items() if x[1]][: MOST_NAMES + 1])

    def _count(self, name: str, total: float, count: int) -> None:
        sums = self._sums[name]
        sums[0] += total
        sums[1] += count
