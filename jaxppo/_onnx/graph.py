"""Translates a traced JAX function, whose batch size is a symbol, into ONNX's operators.

jax2onnx would do this, but needs an older orbax than jaxppo does. This knows only what a policy's
forward pass is made of. Whatever does not depend on an input is computed here, and stored.
"""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxppo._common import require

OPSET = 18
_SAME = {
    **{x: x.capitalize() for x in ("abs", "add", "and", "ceil", "cos", "div", "erf", "exp")},
    **{x: x.capitalize() for x in ("floor", "log", "max", "min", "mul", "neg", "not", "or")},
    **{x: x.capitalize() for x in ("pow", "round", "sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"},
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "checkpoint")
_ONE = np.float32(1)


class Graph:
    """A value is the name of a tensor, or a NumPy array if it is a constant."""

    def __init__(self, first_input: str) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names = (f"t{number}" for number in itertools.count())
        (self.batch,) = jax.export.symbolic_shape("batch")
        self._batch_size = self.op("Shape", first_input, start=0, end=1)

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names, name = list(map(self._named, inputs)), name or next(self._names)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], **attributes))
        return name

    def cast(self, x: Any, dtype: Any, name: str = "") -> str:
        return self.op("Cast", x, to=self.type_of(dtype), name=name)

    def type_of(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def call(self, program: Any, *inputs: Any) -> list[Any]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)

        def read(x: Any) -> Any:
            return np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]

        for step in _needed(jaxpr):
            values |= zip(
                step.outvars, self._apply(step, list(map(read, step.invars))), strict=True
            )
        return list(map(read, jaxpr.outvars))

    def _apply(self, step: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params, result = step.primitive.name, step.params, step.outvars[0].aval
        if name in _CALLS:
            return self.call(params.get("jaxpr") or params["call_jaxpr"], *inputs)
        if not (any(isinstance(x, str) for x in inputs) or _has_batch(result.shape)):
            outputs: Any = step.primitive.bind(*inputs, **params)
        elif name in _SAME:
            outputs = self.op(_SAME[name], *inputs)
        elif name in _REDUCTIONS:
            axes = _ints(params["axes"])
            outputs = self.op(_REDUCTIONS[name], *inputs, axes, keepdims=0, noop_with_empty_axes=1)
        elif rule := getattr(self, f"_of_{name}", None):
            outputs = rule(*inputs, **params, step=step)
        else:
            raise _untranslatable(f"JAX's operation {name!r}")
        outputs = outputs if step.primitive.multiple_results else [outputs]
        return [x if isinstance(x, str) else np.asarray(x) for x in outputs]

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = next(self._names)
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def _shape(self, shape: Sequence[Any]) -> Any:
        """A size that is no number is a multiple of the batch's."""
        if not _has_batch(shape):
            return _ints(shape)
        sizes = [
            self.op("Mul", self._batch_size, _ints([n // self.batch]))
            if _has_batch([n])
            else _ints([n])
            for n in shape
        ]
        return self.op("Concat", *sizes, axis=0)

    def _as_result(self, x: Any, *_: Any, step: Any, **__: Any) -> str:
        return self.op("Reshape", x, self._shape(step.outvars[0].aval.shape))

    _of_squeeze = _of_expand_dims = _as_result

    def _of_reshape(self, x: Any, *, dimensions: Any, step: Any, **_: Any) -> str:
        if dimensions is not None:  # The order in which the axes are read, as for order="F".
            x = self.op("Transpose", x, perm=list(dimensions))
        return self._as_result(x, step=step)

    def _of_broadcast_in_dim(
        self, x: Any, *, shape: Any, broadcast_dimensions: Any, **more: Any
    ) -> str:
        sizes = dict(zip(broadcast_dimensions, more["step"].invars[0].aval.shape, strict=True))
        x = self.op("Reshape", x, self._shape([sizes.get(axis, 1) for axis in range(len(shape))]))
        return self.op("Expand", x, self._shape(shape))

    def _of_transpose(self, x: str, *, permutation: Any, **_: Any) -> str:
        return self.op("Transpose", x, perm=list(permutation))

    def _of_concatenate(self, *parts: Any, dimension: int, **_: Any) -> str:
        return self.op("Concat", *parts, axis=dimension)

    def _of_stack(self, *parts: Any, axis: int, **_: Any) -> str:
        return self.op(
            "Concat", *(self.op("Unsqueeze", x, _ints([axis])) for x in parts), axis=axis
        )

    def _of_unstack(self, x: str, *, axis: int, step: Any) -> list[str]:
        return [self.op("Gather", x, np.int64(i), axis=axis) for i in range(len(step.outvars))]

    def _of_slice(
        self, x: str, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
    ) -> str:
        bounds = map(self._shape, (start_indices, limit_indices))
        axes = range(len(start_indices))
        return self.op("Slice", x, *bounds, _ints(axes), _ints(strides or [1] * len(axes)))

    def _of_split(self, x: str, *, sizes: Any, axis: int, **_: Any) -> list[str]:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.op("Slice", x, _ints([a]), _ints([b]), _ints([axis])) for a, b in bounds]

    def _of_gather(
        self, x: Any, indices: Any, *, dimension_numbers: Any, step: Any, **_: Any
    ) -> str:
        """Only a fixed slice, or `take` along one axis, which is also an embedding's look-up."""
        if not isinstance(indices, str) and indices.ndim == 1:
            axes = dimension_numbers.start_index_map
            ends = self._shape([step.params["slice_sizes"][axis] for axis in axes])
            ends = self.op("Add", ends, _ints(indices))
            return self._as_result(
                self.op("Slice", x, _ints(indices), ends, _ints(axes)), step=step
            )
        (axis, *others), rank = dimension_numbers.start_index_map, step.invars[0].aval.ndim
        around = (
            *range(axis),
            *range(axis + step.invars[1].aval.ndim - 1, step.outvars[0].aval.ndim),
        )
        if others or dimension_numbers.offset_dims != around or len(around) != rank - 1:
            raise _untranslatable("an index into several axes at once")
        return self.op("Gather", x, self.op("Squeeze", indices, _ints([-1])), axis=axis)

    def _of_iota(self, *, dtype: Any, shape: Any, dimension: int, **_: Any) -> str:
        after = range(1, len(shape) - dimension)
        count = np.expand_dims(np.arange(shape[dimension], dtype=dtype), tuple(after))
        return self.op("Expand", count, self._shape(shape))

    def _of_convert_element_type(self, x: str, *, new_dtype: Any, **_: Any) -> str:
        return self.cast(x, new_dtype)

    def _of_select_n(self, condition: Any, *cases: Any, step: Any) -> str:
        if step.invars[0].aval.dtype != bool:
            raise _untranslatable("a choice by index, as jnp.select makes")
        no, yes = cases
        if step.outvars[0].aval.dtype == bool:  # ONNX Runtime has no Where for those.
            otherwise = self.op("And", self.op("Not", condition), no)
            return self.op("Or", self.op("And", condition, yes), otherwise)
        return self.op("Where", condition, yes, no)

    def _of_argmax(self, x: str, *, axes: Any, index_dtype: Any, **_: Any) -> str:
        return self.cast(self.op("ArgMax", x, axis=axes[0], keepdims=0), index_dtype)

    def _of_dot_general(
        self, a: Any, b: Any, *, dimension_numbers: Any, step: Any, **_: Any
    ) -> str:
        (summed, summed_b), (batch, batch_b) = dimension_numbers
        rank, rank_b = (x.aval.ndim for x in step.invars)
        if (summed, summed_b, batch, rank_b) == ((rank - 1,), (0,), (), 2):
            return self.op("MatMul", a, b)
        left, shared = (
            string.ascii_lowercase[:rank],
            dict(zip(summed_b + batch_b, summed + batch, strict=True)),
        )
        right = "".join(left[shared[i]] if i in shared else "zyxwvuts"[i] for i in range(rank_b))
        free = [x for x in left + right if (x in left) != (x in right)]
        result = "".join([*(left[i] for i in batch), *free])
        return self.op("Einsum", a, b, equation=f"{left},{right}->{result}")

    def _of_conv_general_dilated(self, x: str, kernel: Any, **params: Any) -> str:
        of_x, of_kernel, of_result = map(list, params["dimension_numbers"])
        if max(params["lhs_dilation"]) > 1:
            raise _untranslatable("a transposed convolution")
        result = self.op(
            "Conv",
            self.op("Transpose", x, perm=of_x),
            self.op("Transpose", kernel, perm=of_kernel),
            strides=list(params["window_strides"]),
            pads=np.transpose(params["padding"]).ravel().tolist(),
            dilations=list(params["rhs_dilation"]),
            group=params["feature_group_count"],
        )
        return self.op("Transpose", result, perm=np.argsort(of_result).tolist())

    def _of_integer_pow(self, x: str, *, y: int, **_: Any) -> str:
        return self.op("Pow", x, np.float32(y))

    def _of_square(self, x: str, **_: Any) -> str:
        return self.op("Mul", x, x)

    def _of_rsqrt(self, x: str, **_: Any) -> str:
        return self.op("Reciprocal", self.op("Sqrt", x))

    def _of_expm1(self, x: str, **_: Any) -> str:
        return self.op("Sub", self.op("Exp", x), _ONE)

    def _of_log1p(self, x: str, **_: Any) -> str:
        return self.op("Log", self.op("Add", x, _ONE))

    def _of_erfc(self, x: str, **_: Any) -> str:
        return self.op("Sub", _ONE, self.op("Erf", x))

    def _of_ne(self, a: Any, b: Any, **_: Any) -> str:
        return self.op("Not", self.op("Equal", a, b))

    def _of_clamp(self, low: Any, x: Any, high: Any, **_: Any) -> str:
        return self.op("Min", self.op("Max", x, low), high)


def _untranslatable(what: str) -> ValueError:
    return ValueError(
        f"The network uses {what}, which jaxppo cannot write as ONNX. jax.export can store "
        "agent.apply as StableHLO instead."
    )


def _needed(jaxpr: Any) -> list[Any]:
    """Leaves out what no output depends on, such as the critic."""
    wanted, steps = {x for x in jaxpr.outvars if isinstance(x, core.Var)}, []
    for step in reversed(jaxpr.eqns):
        if wanted.intersection(step.outvars):
            wanted.update(x for x in step.invars if isinstance(x, core.Var))
            steps.append(step)
    return steps[::-1]


def _has_batch(shape: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _ints(numbers: Any) -> np.ndarray:
    return np.array([int(n) for n in numbers], np.int64)
