"""JAX's operations that ONNX lacks, or defines otherwise, in terms of those that it has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxppo.types import Array


def decompose(eqn: Any) -> Callable[..., Any] | None:
    """Returns a function of an equation's inputs that gives its results, if ONNX needs one."""
    name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    if name in _OF_FLOATS or (
        name == "round" and params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
    ):
        function, wide = _OF_FLOATS.get(name, _round_away), jnp.promote_types(result.dtype, "f4")
        return lambda *xs: function(*(x.astype(wide) for x in xs)).astype(result.dtype)
    if name == "pad" and not all(min(x[:2]) >= 0 == x[2] for x in params["padding_config"]):
        return functools.partial(_pad, **params)
    if name == "conv_general_dilated" and (
        max(params["lhs_dilation"]) > 1 or np.min(params["padding"]) < 0
    ):
        return functools.partial(_convolve_padded, **params)
    if name == "select_n" and eqn.invars[0].aval.dtype != bool:
        return _select_by_index
    return functools.partial(_OTHERS[name], **params) if name in _OTHERS else None


def _round_away(x: Array) -> Array:
    """Rounds halves away from zero, not to even. Adding a half would round 0.49999997 up."""
    whole = jnp.floor(abs(x))
    return jnp.sign(x) * (whole + (abs(x) - whole >= 0.5))


def _log1p(x: Array) -> Array:
    """Computes log(1 + x), and makes up for rounding 1 + x (Goldberg 1991, theorem 4)."""
    rounded = 1 + x
    return jnp.where((rounded == 1) | (x == jnp.inf), x, jnp.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Array) -> Array:
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _atan2(y: Array, x: Array) -> Array:
    def is_negative(z: Array) -> Array:
        return (z < 0) | (1 / z < 0)  # Minus zero too.

    angle = jnp.arctan(jnp.where(y == 0, 0, abs(y / x)))
    angle = jnp.where(is_negative(x), np.pi - angle, angle)
    return jnp.where(is_negative(y), -angle, angle)


def _integer_pow(x: Array, *, y: int) -> Array:
    """Raises to a power by squaring, because ONNX's power goes through floating point."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = _integer_pow(x * x, y=y // 2)
    return even * x if y % 2 else even


def _select_by_index(index: Array, *cases: Array) -> Array:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = jnp.where(index >= number, case, result)
    return result


def _pad(x: Array, value: Array, *, padding_config: Sequence[Sequence[int]], **_: Any) -> Array:
    """Pads with interior padding, or with negative amounts, which crop."""
    for axis, (low, high, between) in enumerate(padding_config):
        if between:
            size = x.shape[axis] + max(x.shape[axis] - 1, 0) * between
            x = _pad_axis(jnp.expand_dims(x, axis + 1), value, axis + 1, 0, between)
            x = lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, size, axis=axis)
        if low or high:
            x = _pad_axis(x, value, axis, max(low, 0), max(high, 0))
            x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] - max(-high, 0), axis=axis)
    return x


def _pad_axis(x: Array, value: Array, axis: int, low: int, high: int) -> Array:
    return lax.pad(x, value, [(low, high, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])


def _convolve_padded(x: Array, kernel: Array, **params: Any) -> Array:
    amounts, axes = [(0, 0, 0)] * x.ndim, params["dimension_numbers"].lhs_spec[2:]
    for axis, ends, step in zip(axes, params["padding"], params["lhs_dilation"], strict=True):
        amounts[axis] = *ends, step - 1
    plain = {"padding": ((0, 0),) * len(axes), "lhs_dilation": (1,) * len(axes)}
    padded = lax.pad(x, np.zeros((), x.dtype), amounts)
    return lax.conv_general_dilated_p.bind(padded, kernel, **params | plain)


def _pool(combine: Callable[[Array, Array], Array], x: Array, **params: Any) -> Array:
    """Combines shifted slices, one axis at a time. ONNX's pooling takes only some windows."""
    neutral: Any = 0
    if combine is not lax.add:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        low, high = (-np.inf, np.inf) if is_float else _limits(x.dtype)
        neutral = low if combine is lax.max else high
    ends = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, np.array(neutral, x.dtype), [(*pair, step - 1) for pair, step in ends])
    names = "window_dimensions", "window_strides", "window_dilation"
    for axis, (size, stride, gap) in enumerate(zip(*(params[n] for n in names), strict=True)):
        if size > 1 or stride > 1:
            room = x.shape[axis] - (size - 1) * gap
            shifted = [
                lax.slice_in_dim(x, i * gap, i * gap + room, stride, axis) for i in range(size)
            ]
            x = functools.reduce(combine, shifted)
    return x


def _limits(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            start = jnp.clip(start, 0, x.shape[axis] - size)
            x = jnp.take(x, start + jnp.arange(size, dtype=start.dtype), axis, mode="clip")
    return x


def gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Sequence[Any], **_: Any
) -> tuple[Array, Array, Array]:
    """Prepares `lax.gather` for ONNX, which indexes leading axes, and fails on an index outside.

    Returns the array with its indexed axes first; indices into those, `[*batch, *window, axes]`,
    that stay inside; and whether each did so of itself, `[*batch]`.
    """
    numbers, batch = dimension_numbers, indices.shape[:-1]
    windows = [a for a in numbers.start_index_map if a not in numbers.collapsed_slice_dims]
    shape = *batch, *(slice_sizes[axis] for axis in windows)
    places, inside = {}, jnp.ones(batch, bool)
    for column, axis in enumerate(numbers.start_index_map):
        given = lax.index_in_dim(indices, column, len(batch), keepdims=False)
        given = given.astype(jnp.promote_types(given.dtype, "i4"))
        start = jnp.clip(given, 0, jnp.array(x.shape[axis]) - slice_sizes[axis])
        inside &= start == given
        places[axis] = lax.broadcast_in_dim(start, shape, range(len(batch)))
        if axis in windows:
            places[axis] += lax.broadcasted_iota("i4", shape, len(batch) + windows.index(axis))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    places |= {axis: lax.broadcasted_iota("i4", shape, along) for axis, along in pairs}
    rest = [axis for axis in range(x.ndim) if axis not in places]
    for axis in rest:
        if slice_sizes[axis] != x.shape[axis]:
            x = lax.slice_in_dim(x, 0, slice_sizes[axis], axis=axis)
    return x.transpose(*places, *rest), jnp.stack(list(places.values()), -1), inside


def after_gather(picked: Array, inside: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """Puts the axes of what `gather`'s indices picked in JAX's order, and fills as JAX does."""
    numbers, rank = dimension_numbers, len(params["slice_sizes"])
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    indexed = {*numbers.start_index_map, *numbers.operand_batching_dims}
    axes = [axis for axis in numbers.start_index_map if axis not in dropped]
    axes += [axis for axis in range(rank) if axis not in indexed]
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        kept = inside.reshape(*inside.shape, *[1] * len(axes))
        picked = jnp.where(kept, picked, np.array(params["fill_value"], picked.dtype))
    picked = picked.squeeze([inside.ndim + i for i, axis in enumerate(axes) if axis in dropped])
    targets = np.array(numbers.offset_dims, int)
    sources = inside.ndim + np.argsort([axis for axis in axes if axis not in dropped])
    return jnp.moveaxis(picked, sources.tolist(), targets.tolist())


def scatter(
    x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, mode: Any, **_: Any
) -> tuple[Array, Array, Array]:
    """Prepares `lax.scatter` for ONNX: the flat array, each update's place in it, and the updates.

    The places are gathered from the elements' numbers. What JAX drops goes to a spare element.
    """
    numbers = dimension_numbers
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    places = lax.gather(
        jnp.arange(1, x.size + 1, dtype="i4").reshape(x.shape),
        indices,
        lax.GatherDimensionNumbers(*numbers),  # The same five things, in the same order.
        [1 if axis in single else next(window) for axis in range(x.ndim)],
        mode="clip" if mode == lax.GatherScatterMode.CLIP else "fill",
        fill_value=0,
    )
    return jnp.concatenate([jnp.zeros(1, x.dtype), x.ravel()]), places.ravel(), updates.ravel()


_OF_FLOATS: dict[str, Callable[..., Array]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: 2.0**x,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # ONNX Runtime's Sigmoid is 0 below -18.
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "dynamic_slice": _dynamic_slice,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "ne": lambda a, b: ~(a == b),
    "reduce_and": lambda x, axes, **_: jnp.min(x.astype("i4"), axes).astype(bool),
    "reduce_or": lambda x, axes, **_: jnp.max(x.astype("i4"), axes).astype(bool),
    "reduce_window_max": functools.partial(_pool, lax.max),
    "reduce_window_min": functools.partial(_pool, lax.min),
    "reduce_window_sum": functools.partial(_pool, lax.add),
    "square": lambda x: x * x,
    "tile": lambda x, reps: functools.reduce(
        lambda x, axis: jnp.concatenate([x] * reps[axis], axis), range(x.ndim), x
    ),
}
