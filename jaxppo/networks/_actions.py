"""Action heads: how a network's outputs become a distribution, and a sample an env's action.

A policy's own actions are flat and start at 0, and a bounded Box is [-1, 1] to it.
"""

import abc
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo import distributions
from jaxppo._python_envs import is_nested, leaves, map_leaves
from jaxppo.types import Array, Tree

# Envs often write "no bound" as a huge number, which must not become the action's scale.
_HUGE, _LARGEST_AMOUNT, _INFINITE = 1e6, 1e9, 1e30
_MASK_LAYOUT = ": the masks of all parts that are no Box, end to end in the space's order"


class ActionHead(abc.ABC):
    space: Any
    outputs: int
    """How many numbers the network must produce."""
    mask_size: int = 0
    log_stds: int = 0
    """How many log-stds are parameters of their own."""
    initial_log_std: Tree = 0.0
    """Nested as the actions are."""

    def init(self) -> dict[str, Tree]:
        """Returns the output layer's bias, and any other parameters."""
        return {"bias": jnp.zeros(self.outputs, jnp.float32)}

    @abc.abstractmethod
    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        """`outputs` is `[..., outputs]`, and `mask` is `[..., mask_size]` or None."""

    @abc.abstractmethod
    def to_env(self, action: Tree) -> Tree:
        """Maps a batch of the policy's actions into the action space."""

    @abc.abstractmethod
    def from_env(self, action: Tree) -> Tree:
        """Undoes `to_env`."""

    def allows_no_action(self, mask: Any) -> Any:
        """Returns, for each mask of a batch, whether it forbids every action."""
        return mask.sum(-1) < 0

    def check_mask(self, shape: tuple[int, ...]) -> None:
        if not self.mask_size:
            raise ValueError(f"An action mask was given, but {self.space} cannot be masked.")
        if math.prod(shape) != self.mask_size:
            raise ValueError(
                f"The action mask has the shape {shape}, but {self.space} needs "
                f"{self.mask_size} entries{_MASK_LAYOUT * is_nested(self.space)}."
            )


class HugeBounds(NamedTuple):
    """Marks the flat Box actions whose bounds are finite, but a million or more in size."""

    literal: np.ndarray
    """Such as 0 to 1e6, an amount."""
    stands_for_infinity: np.ndarray
    """Such as -1e6 to 1e6, or 0 to 1e20, which more often stand for infinity."""

    @classmethod
    def of(cls, space: Any, squash: bool) -> "HugeBounds":
        if is_nested(space):
            parts = (cls.of(leaf, squash) for leaf in leaves(space))
            return cls(*map(np.concatenate, zip(*parts, strict=True)))
        if not isinstance(space, spaces.Box):
            return cls(np.zeros(0, bool), np.zeros(0, bool))
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        size = np.maximum(abs(low), abs(high))
        end = min(np.iinfo(space.dtype).max, _INFINITE) if space.dtype.kind in "iu" else _INFINITE
        huge = (size >= _HUGE) & (size < end)
        far_from_zero = (low >= _HUGE) | (high <= -_HUGE)
        literal = huge & (squash | far_from_zero | ((low != -high) & (size <= _LARGEST_AMOUNT)))
        return cls(literal, huge & ~literal)


def make_head(
    space: Any,
    initial_log_std: float | Sequence[float] | np.ndarray,
    state_dependent_std: bool,
    squash: bool,
    huge_bounds: bool = True,
) -> ActionHead:
    """Builds the head for a space. Without `huge_bounds`, bounds from a million up are infinite."""
    sizes = [math.prod(x.shape) if isinstance(x, spaces.Box) else 0 for x in leaves(space)]
    if np.shape(initial_log_std) not in ((), (sum(sizes),)):
        raise ValueError(
            f"initial_log_std is a list of {np.size(initial_log_std)}, but the actions have "
            f"{sum(sizes)} numbers in Boxes: {space}. Give one for each, or one number for all."
        )
    log_std = np.full(sum(sizes), initial_log_std, np.float32)
    options = state_dependent_std, squash, huge_bounds
    if is_nested(space):
        parts = zip(leaves(space), np.split(log_std, np.cumsum(sizes)[:-1]), strict=True)
        return _JointHead(space, [make_head(leaf, own, *options) for leaf, own in parts])
    if isinstance(space, spaces.Box):
        return _BoxHead(space, log_std, *options)
    if isinstance(space, spaces.Discrete):
        return _DiscreteHead(space)
    if isinstance(space, spaces.MultiDiscrete):
        return _MultiDiscreteHead(space)
    return _MultiBinaryHead(space)


class _DiscreteHead(ActionHead):
    def __init__(self, space: spaces.Discrete) -> None:
        self.space = space
        self.outputs = self.mask_size = int(space.n)

    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        return distributions.Categorical(outputs, mask)

    def to_env(self, action: Array) -> Array:
        return action + int(self.space.start)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        return (action - self.space.start).astype(np.int32)

    def allows_no_action(self, mask: Any) -> Any:
        return ~mask.any(-1)


class _MultiDiscreteHead(ActionHead):
    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self.space = space
        sizes = space.nvec.reshape(-1, 1).astype(int)
        self.outputs = self.mask_size = int(sizes.sum())
        # The outputs are laid out as a table with a padded row for each choice.
        options = np.arange(sizes.max())
        self._exists = options < sizes
        self._table = np.where(self._exists, sizes.cumsum(0) - sizes + options, 0)

    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        logits = outputs[..., self._table]
        allowed = self._exists if mask is None else self._exists & mask[..., self._table]
        return distributions.MultiCategorical(logits, jnp.broadcast_to(allowed, logits.shape))

    def to_env(self, action: Array) -> Array:
        return action.reshape(-1, *self.space.shape) + self.space.start.astype(np.int32)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        return (action - self.space.start).reshape(len(action), -1).astype(np.int32)

    def allows_no_action(self, mask: Any) -> Any:
        return ~(mask[..., self._table] & self._exists).any(-1).all(-1)


class _MultiBinaryHead(ActionHead):
    def __init__(self, space: spaces.MultiBinary) -> None:
        self.space = space
        self.outputs = self.mask_size = math.prod(space.shape)

    def init(self) -> dict[str, Tree]:
        # About one bit starts on. With half of them on, no single bit's effect can be felt.
        return {"bias": jnp.full(self.outputs, -math.log(self.outputs), jnp.float32)}

    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        return distributions.Bernoulli(outputs, mask)

    def to_env(self, action: Array) -> Array:
        return action.reshape(-1, *self.space.shape).astype(jnp.int8)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        return action.reshape(len(action), -1).astype(bool)


class _BoxHead(ActionHead):
    def __init__(
        self,
        space: spaces.Box,
        initial_log_std: np.ndarray,
        state_dependent_std: bool,
        squash: bool,
        huge_bounds: bool,
    ) -> None:
        self.space, self.initial_log_std = space, initial_log_std
        self._state_dependent_std, self._squash = state_dependent_std, squash
        self._size = math.prod(space.shape)
        self.outputs = self._size * (2 if state_dependent_std else 1)
        self.log_stds = 0 if state_dependent_std else self._size
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        self._low, self._high = (np.clip(b, -3e38, 3e38).astype(np.float32) for b in (low, high))
        bounded = (low > -_HUGE) & (high < _HUGE)
        bounded |= huge_bounds & HugeBounds.of(space, squash).literal
        if squash and not bounded.all():
            raise ValueError(f"squash_actions is True, which needs finite bounds, not {space}.")
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        # With one bound, start at the allowed value nearest 0, or every sample might be clipped.
        self._centre = np.clip((low + high) / 2, self._low, self._high).astype(np.float32)
        self._radius = ((high - low) / 2).astype(np.float32)

    def init(self) -> dict[str, Tree]:
        log_std = jnp.asarray(self.initial_log_std)
        if self._state_dependent_std:
            return {"bias": jnp.concatenate([jnp.zeros_like(log_std), log_std])}
        return super().init() | {"log_std": log_std}

    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        mean = outputs[..., : self._size]
        log_std = outputs[..., self._size :] if self._state_dependent_std else params["log_std"]
        kind = distributions.SquashedGaussian if self._squash else distributions.Gaussian
        return kind(mean, jnp.broadcast_to(log_std, mean.shape))

    def to_env(self, action: Array) -> Array:
        action = (jnp.tanh(action) if self._squash else action) * self._radius + self._centre
        action = jnp.clip(action, self._low, self._high).reshape(-1, *self.space.shape)
        return action if self.space.dtype.kind == "f" else jnp.round(action).astype(jnp.int32)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        radius = np.where(self._radius > 0, self._radius, 1)
        unit = ((action.reshape(len(action), -1) - self._centre) / radius).astype(np.float32)
        return np.arctanh(np.clip(unit, -0.999, 0.999)) if self._squash else unit


class _JointHead(ActionHead):
    """The heads of a Dict's or Tuple's parts. Outputs, masks and log-stds lie end to end."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, heads: list[ActionHead]) -> None:
        self.space, self._heads = space, heads
        self.outputs = sum(head.outputs for head in heads)
        self.mask_size = sum(head.mask_size for head in heads)
        self.log_stds = sum(head.log_stds for head in heads)
        self.initial_log_std = self._map(lambda head: head.initial_log_std)

    def init(self) -> dict[str, Tree]:
        parts = [head.init() for head in self._heads]
        names = {name for part in parts for name in part}
        return {name: jnp.concatenate([x[name] for x in parts if name in x]) for name in names}

    def distribution(self, params: Tree, outputs: Array, mask: Any) -> distributions.Distribution:
        slices = zip(
            self._split(params.get("log_std"), "log_stds"),
            self._split(outputs, "outputs"),
            self._split(mask, "mask_size"),
            strict=True,
        )

        def part(head: ActionHead) -> distributions.Distribution:
            log_std, *inputs = next(slices)
            return head.distribution({"log_std": log_std}, *inputs)

        return distributions.Joint(self._map(part))

    def to_env(self, action: Tree) -> Tree:
        return self._map(lambda head, x: head.to_env(x), action)

    def from_env(self, action: Tree) -> Tree:
        return self._map(lambda head, x: head.from_env(x), action)

    def allows_no_action(self, mask: Any) -> Any:
        pairs = zip(self._heads, self._split(mask, "mask_size"), strict=True)
        return sum(head.allows_no_action(own) for head, own in pairs if own is not None) > 0

    def _map(self, function: Callable[..., Any], *values: Tree) -> Tree:
        heads = iter(self._heads)
        return map_leaves(lambda _, *parts: function(next(heads), *parts), self.space, *values)

    def _split(self, whole: Any, size: str) -> list[Any]:
        """Splits the last axis by the heads' sizes of that name. An empty slice is None."""
        ends = itertools.accumulate((getattr(head, size) for head in self._heads), initial=0)
        return [
            whole[..., start:end] if whole is not None and end > start else None
            for start, end in itertools.pairwise(ends)
        ]
