"""The one check of observations against their space, for training, evaluation and `Agent`.

It refuses what would reach the network as something else, and warns of what is only unusual.
"""

import functools
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxppo._python_envs import spaces
from jaxppo._python_envs.faults import EnvFault, sentence, shown
from jaxppo._utils.messages import Once

_ROUNDING = 1e-5


class Range(NamedTuple):
    """The bounds of a leaf space, with slack for rounding."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, leaf: Any) -> "Range":
        if isinstance(leaf, gymnasium.spaces.MultiBinary):
            return cls(np.array(0), np.array(1))
        if not isinstance(leaf, gymnasium.spaces.Box):
            sizes = spaces.choice_counts(leaf)
            return cls(np.array(leaf.start, int), np.array(sizes, int) - 1 + leaf.start)
        if leaf.dtype.kind != "f":
            return cls(leaf.low, leaf.high)
        low, high = (np.clip(x.astype(float), -1e38, 1e38) for x in (leaf.low, leaf.high))
        slack = _ROUNDING * np.maximum(np.minimum(abs(low), abs(high)), 1)
        low, high = low - slack - _ROUNDING * abs(low), high + slack + _ROUNDING * abs(high)
        low, high = np.where(low < -1e38, -np.inf, low), np.where(high > 1e38, np.inf, high)
        return cls(low.astype(np.float32), high.astype(np.float32))

    def limits(self, dtype: np.dtype) -> bool:
        """Says whether an array of this type can hold a value outside the bounds."""
        if dtype.kind in "iu":
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            least, most = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)  # type: ignore[assignment]
        return bool((self.low > least).any() or (self.high < most).any())


class ObservationValidator:
    """Checks batches of observations, and casts them to the types that a rollout holds.

    Args:
        space: the observation space.
        env: the name of the env that gives them, or None for what a user gives an agent.
        once: for the warnings. None: another validator gives them.
        strict: refuse NaN, infinity, and any value that the network would not get as it is, as an
            agent does. Training goes on where it can still tell the values apart.
    """

    def __init__(
        self, space: gymnasium.Space, env: str | None, once: Once | None, strict: bool = False
    ) -> None:
        self.space, self.env, self._once, self._strict = space, env, once, strict
        self._leaves: dict[str, Any] = {}
        self._first_outside: dict[tuple[str, int], float] = {}
        spaces.map_parts(self._leaves.__setitem__, space)
        self._ranges = {name: Range.of(leaf) for name, leaf in self._leaves.items()}
        self._limited = {
            name: self._ranges[name].limits(spaces.storage_dtype(leaf))
            for name, leaf in self._leaves.items()
        }
        # The shape of a plain, unbounded Box, as MuJoCo's are. Its checks would cost 1% of a run.
        leaf = self._leaves.get("observation")
        is_plain = leaf is not None and spaces.storage_dtype(leaf) == np.float32
        self._only_cast = is_plain and not (strict or self._limited["observation"]) and space.shape

    def validate(self, batch: Any, unread: Any = False) -> Any:
        """Returns the batch, checked and cast. Rows that are `unread` need only the right shape."""
        if self._only_cast and batch.shape[1:] == self._only_cast and batch.dtype.kind == "f":
            return batch.astype(np.float32, copy=False)
        return spaces.map_parts(functools.partial(self._validate_leaf, unread), self.space, batch)

    def _report_outside(self, name: str, value: Any, index: int) -> None:
        """Warns of or refuses a value outside the space, at a flat index of the leaf `name`."""
        leaf = self._leaves[name]
        clause = f"{_holds(name, leaf, value, index)}, which lies outside {_span(leaf, index)}."
        if not hasattr(leaf, "start"):
            advice = "It is used as it is; correct the space or the env."
            return self.warn(f"{name} outside", f"{clause} {advice}")
        # All such values are encoded alike, so only one can be told from the rest.
        clause += " The network sees no value there"
        if self._strict or self._first_outside.setdefault((name, index), value) != value:
            raise EnvFault(f"{clause}; widen the space.")
        self.warn(f"{name} outside", f"{clause}, and agent.act will refuse it; widen the space.")

    def out_of_bounds(self, name: str, value: float, index: int) -> None:
        """Reports a JAX env's value outside the space. It was not cast, so it may be a fraction."""
        leaf = self._leaves[name]
        if value % 1 and spaces.storage_dtype(leaf).kind != "f":
            clause = _is_no(name, leaf, value, index)
            if hasattr(leaf, "start"):  # One-hot encodes a fraction as nothing.
                raise EnvFault(f"{clause} Give whole numbers in {leaf}.")
            self.warn(f"{name} fraction", f"{clause} agent.act will refuse it. {_USE_FLOATS}")
        else:
            self._report_outside(name, value, index)

    def not_finite(self, name: str, _: float, index: int) -> None:
        self.warn(f"{name} not finite", _is_not_finite(name, self._leaves[name], index))

    def outlier(self, name: str, value: Any, index: int) -> None:
        self.warn(
            f"{name} outlier",
            f"{_holds(name, self._leaves[name], value, index)}, thousands of times as far from its "
            "mean as usual. The normaliser leaves out a few such values, but many would flatten "
            "all others. Bound it in the env.",
        )

    def unknown(self, keys: Any) -> None:
        if keys:
            clause = f"the observation space lacks {', '.join(keys)}, so the policy never sees it."
            self.warn("unknown keys", clause)

    def warn(self, kind: str, clause: str) -> None:
        if self._once is not None:
            self._once.warn(kind, sentence(self.env, clause))

    def _validate_leaf(self, unread: Any, name: str, leaf: Any, given: np.ndarray) -> np.ndarray:
        if given.shape[1:] != leaf.shape:
            raise spaces.wrong_shape(name, leaf, given.shape[1:])
        dtype, x = spaces.storage_dtype(leaf), given
        if given.dtype != dtype:
            given = _as_numbers(name, leaf, given)
            with np.errstate(invalid="ignore", over="ignore"):
                x = given.astype(dtype)
        if unread is True:
            return x
        if x is not given and dtype.kind != "f" and (found := _first(x != given, given, unread)):
            self._check_cast(name, given, x, unread, found)
        if self._strict and dtype.kind == "f" and (found := _first(~np.isfinite(x), given, unread)):
            too_large = np.isfinite(found[0]) and _is_no(name, leaf, *found)
            raise EnvFault(too_large or _is_not_finite(name, leaf, found[1]))
        if self._limited[name]:
            low, high = self._ranges[name]
            outside = (x < low) | (x > high)
            if np.count_nonzero(outside):
                self._check_range(name, x, outside & np.isfinite(x), unread)
        return x

    def _check_range(self, name: str, x: np.ndarray, outside: np.ndarray, unread: Any) -> None:
        while found := _first(outside, x, unread):
            self._report_outside(name, *found)
            if not hasattr(self._leaves[name], "start"):
                self._limited[name] = False  # One warning is enough, so stop looking.
                return
            outside = outside & (x != found[0])

    def _check_cast(self, name: str, given: Any, x: Any, unread: Any, found: Any) -> None:
        leaf, kind = self._leaves[name], f"{name} fraction"
        wrapped = _first(~(abs(given.astype(float) - x) < 1), given, unread)
        # Only resized pixels can lose their fractions, and not if they were scaled to 1. An env
        # that has shown larger ones is forgiven a dark frame.
        is_bright = abs(given).max() > 1 or (self._once is not None and kind in self._once)
        is_box = isinstance(leaf, gymnasium.spaces.Box)
        survives = is_bright and is_box and x.dtype == np.uint8 and (leaf.high == 255).all()
        if self._strict or wrapped or not survives:
            advice = f"Give whole numbers in {leaf}." if hasattr(leaf, "start") else _USE_FLOATS
            raise EnvFault(f"{_is_no(name, leaf, *(wrapped or found))} {advice}")
        loss = "Its fraction is cut off, and agent.act will refuse it."
        self.warn(kind, f"{_is_no(name, leaf, *found)} {loss} {_USE_FLOATS}")


_USE_FLOATS = "Use a Box of float32, or give whole numbers within the space."


def _as_numbers(name: str, leaf: Any, given: np.ndarray) -> np.ndarray:
    if given.dtype.kind in "biuf":
        return given
    try:
        if given.dtype.kind != "c":
            return given.astype(float)
    except (TypeError, ValueError, OverflowError):
        pass
    items = given.ravel().tolist()
    odd = next((x for x in items if not isinstance(x, int | float)), items[0])
    raise EnvFault(f"the {name} holds {shown(odd)}, which does not fit {leaf}.")


def _first(wrong: np.ndarray, values: np.ndarray, unread: Any) -> tuple[Any, int] | None:
    """Returns the first wrong value in a row that is read, and its flat index in that row."""
    if not np.count_nonzero(wrong):
        return None
    rows, indices = np.nonzero(wrong.reshape(len(wrong), -1) & ~np.reshape(unread, (-1, 1)))
    return (values[rows[0]].flat[indices[0]], int(indices[0])) if len(rows) else None


def place(name: str, leaf: Any, index: int) -> str:
    indices = [int(i) for i in np.unravel_index(index, leaf.shape)]
    return f"the {name}, at index {indices}," if np.prod(leaf.shape) > 1 else f"the {name}"


def _holds(name: str, leaf: Any, value: Any, index: int) -> str:
    return f"{place(name, leaf, index)} holds {float(value):.7g}"


def _is_not_finite(name: str, leaf: Any, index: int) -> str:
    return f"{place(name, leaf, index)} holds NaN or infinity."


def _is_no(name: str, leaf: Any, value: Any, index: int) -> str:
    return f"{_holds(name, leaf, value, index)}, which is no {spaces.storage_dtype(leaf)}."


def _span(leaf: Any, index: int) -> str:
    if isinstance(leaf, gymnasium.spaces.Box):
        return f"its Box's bounds, {leaf.low.flat[index]:g} to {leaf.high.flat[index]:g}"
    return str(leaf)
