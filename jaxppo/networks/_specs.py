"""The built-in networks, as settings that a run can store."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from flax import linen, nnx

from jaxppo._config.fields import POSITIVE, Checked, setting, with_default
from jaxppo._config.overrides import changed_by_table
from jaxppo._utils.messages import suggest

Activation: TypeAlias = Literal["tanh", "relu", "elu", "gelu", "silu"]
DType: TypeAlias = Literal["float32", "bfloat16"]
_MAX_WIDTH, _MAX_DEPTH, _MAX_WEIGHTS = 1_000_000, 1_000, 1_000_000_000


@dataclasses.dataclass(frozen=True)
class MLP(Checked):
    """Dense layers. Images first pass through the convolutions of a default `CNN`."""

    hidden: tuple[int, ...] = setting(
        (64, 64), "The widths of the dense layers.", POSITIVE, most=_MAX_WIDTH
    )
    activation: Activation = setting("tanh", "The activation after each dense layer.")
    layer_norm: bool = setting(
        False,
        "Give each dense layer's outputs mean 0 and std 1, before the activation.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_size("hidden", self.hidden, [a * b for a, b in itertools.pairwise(self.hidden)])


@dataclasses.dataclass(frozen=True)
class CNN(Checked):
    """ReLU convolutions on each image, then dense layers on those and all other inputs."""

    hidden: tuple[int, ...] = with_default(MLP, "hidden", (512,))
    activation: Activation = with_default(MLP, "activation", "relu")
    convolutions: tuple[tuple[int, ...], ...] | None = setting(
        None,
        "(channels, kernel, stride) for each layer. None: the three layers of DQN for images "
        "of at least 36 pixels a side, else one of 16 channels, 3 by 3.",
    )
    layer_norm: bool = with_default(MLP, "layer_norm", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(layer) != 3 or min(layer) < 1 for layer in self.convolutions or ()):
            raise ValueError(
                f"convolutions is {self.convolutions}, but each layer must be three positive "
                "numbers: (channels, kernel, stride)."
            )
        _check_size("hidden", self.hidden, [a * b for a, b in itertools.pairwise(self.hidden)])
        layers = itertools.pairwise([(1,), *(self.convolutions or ())])
        weights = [before[0] * channels * kernel**2 for before, (channels, kernel, _) in layers]
        _check_size("convolutions", self.convolutions, weights)


def _check_size(field: str, value: Any, weights: list[int]) -> None:
    if len(value or ()) > _MAX_DEPTH:
        raise ValueError(f"{field} has {len(value):,} layers, but the limit is {_MAX_DEPTH:,}.")
    if sum(weights) > _MAX_WEIGHTS:
        raise ValueError(
            f"{field} is {value}, which makes {sum(weights):,} weights, but the limit is "
            f"{_MAX_WEIGHTS:,}."
        )


Encoder: TypeAlias = MLP | CNN | linen.Module | nnx.Module | Callable[[Any, nnx.Rngs], nnx.Module]


class Recurrent(Checked):
    """An encoder, then a recurrent cell."""

    encoder: Encoder


@dataclasses.dataclass(frozen=True)
class _BuiltInCell(Recurrent):
    size: int = setting(64, "The width of the memory.", POSITIVE, most=10_000)
    encoder: Encoder = setting(
        MLP((64,)), "The feed-forward network before the memory.", read=lambda x, _: from_table(x)
    )


@dataclasses.dataclass(frozen=True)
class GRU(_BuiltInCell):
    """An encoder, then a gated recurrent unit whose memory is cleared when an episode ends."""


@dataclasses.dataclass(frozen=True)
class LSTM(_BuiltInCell):
    """An encoder, then a long short-term memory that is cleared when an episode ends."""


@dataclasses.dataclass(frozen=True)
class MinGRU(_BuiltInCell):
    """An encoder, then a GRU whose gate reads only its input, and so learns by a parallel scan.

    Feng et al. 2024, arXiv:2410.01201. Its memory is cleared when an episode ends.
    """


@dataclasses.dataclass(frozen=True)
class Memory(Recurrent):
    """An encoder, then any Flax cell, which starts each episode from its `initialize_carry`."""

    cell: linen.RNNCellBase | nnx.RNNCellBase | Callable[[Any, nnx.Rngs], nnx.RNNCellBase] = (
        setting(dataclasses.MISSING, "A Flax RNNCellBase, or a function that makes an NNX one.")
    )
    encoder: Encoder = with_default(_BuiltInCell, "encoder", MLP((64,)))

    def __post_init__(self) -> None:
        super().__post_init__()
        cell = self.cell
        if isinstance(cell, type) and issubclass(cell, linen.Module):
            raise ValueError(f"cell is the class {cell.__name__}; pass an instance of it.")
        is_cell = isinstance(cell, linen.RNNCellBase | nnx.RNNCellBase)
        if isinstance(cell, linen.Module | nnx.Module) and not is_cell:
            raise ValueError(f"cell is a {type(cell).__name__}, but must derive from RNNCellBase.")


Network: TypeAlias = Encoder | GRU | LSTM | MinGRU | Memory

BUILT_IN = {network.__name__: network for network in (MLP, CNN, GRU, LSTM, MinGRU)}


def from_table(table: Any, base: Any = MLP()) -> Network:
    """Builds a network from `{"type": name, **fields}`. With no type, the fields change `base`."""
    base = MLP() if base is None else base
    table = {"type": table} if isinstance(table, str) else table
    if not isinstance(table, dict):
        return table
    fields = dict(table)
    name = fields.pop("type", None)
    if name is not None:
        known = {known.upper(): network for known, network in BUILT_IN.items()}
        if (name := str(name).upper()) not in known:
            raise ValueError(f"The network type {name!r} is not known. {suggest(name, BUILT_IN)}")
        base = known[name]()
    return changed_by_table(base, fields)
