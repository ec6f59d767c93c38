"""Translates a traced JAX function, whose batch size is a symbol, into ONNX's operators.

jax2onnx would do this, but needs an older orbax than jaxppo does. This knows only what a policy's
forward pass is made of. Whatever does not depend on an input is computed here, and stored.
"""

import functools
import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxppo._tools.onnx import complex_numbers, rewrites
from jaxppo._tools.onnx.complex_numbers import Parts
from jaxppo._utils.messages import require

OPSET = 18
_SLICE_END = 2**62
_ELEMENTWISE = {
    **{x: x.capitalize() for x in ("abs", "add", "ceil", "cos", "cosh", "erf", "exp", "floor")},
    **{x: x.capitalize() for x in ("log", "max", "min", "mul", "neg", "pow", "round", "sign")},
    **{x: x.capitalize() for x in ("sin", "sinh", "sqrt", "sub", "tan", "tanh")},
    **{x: x.capitalize() for x in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
_LOGIC = ("and", "not", "or", "xor")
_REDUCTIONS = {f"reduce_{x}": f"Reduce{x.capitalize()}" for x in ("max", "min", "prod", "sum")}
_SCATTERS = {"scatter": "none", "scatter-add": "add"}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
_NO_OPS = ("copy", "name", "optimization_barrier", "stop_gradient")
# Runtimes lack most operators for these types, so each is computed in a wider one.
_WIDER = {
    **dict.fromkeys(("bfloat16", "float16"), "float32"),
    **dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32"),
    "uint32": "int64",
}
_TAKE_BOOL = (*_LOGIC, "select_n", "broadcast_in_dim", "concatenate", "reshape", "slice", "split")


class Graph:
    """Builds an ONNX graph. A value is a tensor's name, a constant array, or `Parts` of those."""

    def __init__(self, first_input: str, row_size: int) -> None:
        """Takes the batch size from an input that has `row_size` numbers in each row."""
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names = (f"t{number}" for number in itertools.count())
        (self.batch,) = jax.export.symbolic_shape("batch")
        self._first_input, self._row_size = first_input, row_size

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names, name = list(map(self._named, inputs)), name or next(self._names)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], **attributes))
        return name

    def cast(self, x: Any, dtype: Any, name: str = "") -> str:
        return self.op("Cast", x, to=self.type_of(dtype), name=name)

    def type_of(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def trace(self, function: Callable[..., Any], like: Sequence[Any], *inputs: Any) -> list[Any]:
        """Adds a JAX function of arrays that are `like` these, and returns its results."""
        program = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like))
        # This reaches into calls, where `_live_equations` does not.
        wanted = [True] * len(program.out_avals)
        jaxpr, used_constants, used = partial_eval.dce_jaxpr_consts(program.jaxpr, wanted)
        constants = list(itertools.compress(program.consts, used_constants))
        return self._call(core.ClosedJaxpr(jaxpr, constants), *itertools.compress(inputs, used))

    def prune(self, outputs: Sequence[str]) -> None:
        """Drops the nodes and the constants that no output depends on."""
        wanted, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                wanted.update(node.input)
                nodes.append(node)
        self.nodes, self.constants = nodes[::-1], [x for x in self.constants if x.name in wanted]

    def _call(self, program: Any, *inputs: Any) -> list[Any]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)

        def read(x: Any) -> Any:
            return np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]

        for eqn in _live_equations(jaxpr):
            values |= zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))), strict=True)
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params, like = eqn.primitive.name, eqn.params, [x.aval for x in eqn.invars]
        if name in _CALLS:
            return self._call(params.get("jaxpr") or params["call_jaxpr"], *inputs)
        if name in _NO_OPS:
            return inputs
        if all(x.aval.size == 0 and not _has_batch(x.aval.shape) for x in eqn.outvars):
            return [np.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
        if name == "dim_as_value":
            size = self.op("Squeeze", self._shape([params["dim"]]), _ints([0]))
            return [self.cast(size, eqn.outvars[0].aval.dtype)]
        varies = any(isinstance(x, str | Parts) for x in inputs)
        if not (varies or _has_batch(eqn.outvars[0].aval.shape)):
            outputs = eqn.primitive.bind(*inputs, **params)
            return list(map(_constant, outputs if eqn.primitive.multiple_results else [outputs]))
        if any(_is_complex(x.aval) for x in (*eqn.invars, *eqn.outvars)):
            return self._complex(eqn, inputs)
        if function := rewrites.decompose(eqn):
            return self.trace(function, like, *inputs)
        if name == "gather":
            return self._gather(like, *inputs, **params)
        if name in _SCATTERS:
            return self._scatter(_SCATTERS[name], like, *inputs, **params)
        if name == "convert_element_type":
            return [self._convert(inputs[0], like[0].dtype, params["new_dtype"])]
        return self._widened(eqn, inputs)

    def _complex(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        if not (function := complex_numbers.in_parts(eqn)):
            raise _untranslatable(f"JAX's operation {eqn.primitive.name!r} on complex numbers")
        pairs = zip(inputs, eqn.invars, strict=True)
        values = [Parts(x.real, x.imag) if _is_complex(y.aval) else x for x, y in pairs]
        leaves, given = jax.tree.flatten(values)
        like = jax.tree.leaves([_like_parts(x.aval) for x in eqn.invars])
        results = self.trace(lambda *x: function(*jax.tree.unflatten(given, x)), like, *leaves)
        made = jax.tree.structure([_like_parts(x.aval) for x in eqn.outvars])
        return jax.tree.unflatten(made, results)

    def _widened(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        def wider(x: Any) -> str | None:
            stays = x.aval.dtype == bool and eqn.primitive.name in _TAKE_BOOL
            return None if stays else _WIDER.get(x.aval.dtype.name)

        pairs = zip(inputs, map(wider, eqn.invars), strict=True)
        outputs = self._operator(eqn, [self._as(x, dtype) if dtype else x for x, dtype in pairs])
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        if not any(map(wider, eqn.invars)):
            return outputs
        return [self.cast(x, y.aval.dtype) for x, y in zip(outputs, eqn.outvars, strict=True)]

    def _operator(self, eqn: Any, inputs: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in _ELEMENTWISE:
            return self.op(_ELEMENTWISE[name], *inputs)
        if name in _LOGIC:
            is_bitwise = eqn.outvars[0].aval.dtype != bool
            return self.op("Bitwise" * is_bitwise + name.capitalize(), *inputs)
        if name in _REDUCTIONS:
            if not params["axes"]:  # ONNX would take that for all.
                return inputs[0]
            return self.op(_REDUCTIONS[name], *inputs, _ints(params["axes"]), keepdims=0)
        if rule := getattr(self, f"_of_{name}", None):
            return rule(*inputs, **params, eqn=eqn)
        raise _untranslatable(f"JAX's operation {name!r}")

    def _as(self, x: Any, dtype: Any) -> Any:
        return self.cast(x, dtype) if isinstance(x, str) else x.astype(dtype)

    @functools.cached_property
    def _batch_size(self) -> str:
        """The batch size, without `Shape`, which ONNX cannot convert to operator sets under 15."""
        return self.op("Div", self.op("Size", self._first_input), _ints([self._row_size]))

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = next(self._names)
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def _shape(self, shape: Sequence[Any]) -> Any:
        """Returns a shape as a tensor. Each symbolic size must be a multiple of the batch size."""
        if not _has_batch(shape):
            return _ints(shape)
        if any(
            _has_batch([n // self.batch]) or n % self.batch != 0 for n in shape if _has_batch([n])
        ):
            raise _untranslatable("a part of the batch")
        sizes = [
            self.op("Mul", self._batch_size, _ints([n // self.batch]))
            if _has_batch([n])
            else _ints([n])
            for n in shape
        ]
        return self.op("Concat", *sizes, axis=0)

    def _as_result(self, x: Any, *_: Any, eqn: Any, **__: Any) -> str:
        return self._reshape(x, eqn.outvars[0].aval.shape)

    def _reshape(self, x: Any, shape: Sequence[Any]) -> str:
        is_empty = any(n == 0 for n in shape)  # ONNX would copy the input's size for a 0.
        if sum(map(jax.export.is_symbolic_dim, shape)) == 1 and not is_empty:
            shape = [-1 if _has_batch([n]) else n for n in shape]
        return self.op("Reshape", x, self._shape(shape), allowzero=1 if is_empty else None)

    _of_squeeze = _of_expand_dims = _as_result

    def _of_reshape(self, x: Any, *, dimensions: Any, eqn: Any, **_: Any) -> str:
        if dimensions is not None:  # The order in which the axes are read, as for order="F".
            x = self.op("Transpose", x, perm=list(dimensions))
        return self._as_result(x, eqn=eqn)

    def _of_broadcast_in_dim(
        self, x: Any, *, shape: Any, broadcast_dimensions: Any, **more: Any
    ) -> str:
        sizes = dict(zip(broadcast_dimensions, more["eqn"].invars[0].aval.shape, strict=True))
        x = self._reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
        grown = [1 if sizes.get(axis) == n else n for axis, n in enumerate(shape)]
        return self.op("Expand", x, self._shape(grown)) if set(grown) - {1} else x

    def _of_transpose(self, x: str, *, permutation: Any, **_: Any) -> str:
        return self.op("Transpose", x, perm=list(permutation) or None)

    def _of_concatenate(self, *parts: Any, dimension: int, **_: Any) -> str:
        return self.op("Concat", *parts, axis=dimension)

    def _of_stack(self, *parts: Any, axis: int, **_: Any) -> str:
        return self.op(
            "Concat", *(self.op("Unsqueeze", x, _ints([axis])) for x in parts), axis=axis
        )

    def _of_unstack(self, x: str, *, axis: int, eqn: Any) -> list[str]:
        return [self.op("Gather", x, np.int64(i), axis=axis) for i in range(len(eqn.outvars))]

    def _of_slice(
        self, x: str, *, start_indices: Any, limit_indices: Any, strides: Any, eqn: Any
    ) -> str:
        def from_end(index: Any, size: Any) -> Any:
            """Counts from the end where that avoids the symbolic batch size."""
            if _has_batch([index]) and not _has_batch([index - size]):
                return index - size or _SLICE_END
            return index

        sizes = eqn.invars[0].aval.shape
        bounds = [self._shape([*map(from_end, x, sizes)]) for x in (start_indices, limit_indices)]
        axes = range(len(start_indices))
        return self.op("Slice", x, *bounds, _ints(axes), _ints(strides or [1] * len(axes)))

    def _of_split(self, x: str, *, sizes: Any, axis: int, **_: Any) -> list[str]:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.op("Slice", x, _ints([a]), _ints([b]), _ints([axis])) for a, b in bounds]

    def _gather(self, like: Sequence[Any], *inputs: Any, **params: Any) -> list[Any]:
        prepare = functools.partial(rewrites.gather, **params)
        x, indices, inside = self.trace(prepare, like, *inputs)
        of_x, of_indices, of_inside = jax.eval_shape(prepare, *like)
        *outer, axes = of_indices.shape
        picked = self.op("GatherND", x, self._as(indices, np.int64))
        of_picked = jax.ShapeDtypeStruct((*outer, *of_x.shape[axes:]), of_x.dtype)
        finish = functools.partial(rewrites.after_gather, **params)
        return self.trace(finish, [of_picked, of_inside], picked, inside)

    def _scatter(self, reduction: str, like: Sequence[Any], *inputs: Any, **params: Any) -> Any:
        prepare = functools.partial(rewrites.scatter, **params)
        flat, places, updates = self.trace(prepare, like, *inputs)
        places = self._as(places, np.int64)
        written = self.op("ScatterElements", flat, places, updates, reduction=reduction)
        without_spare = self.op("Slice", written, _ints([1]), _ints([_SLICE_END]))
        return [self._reshape(without_spare, like[0].shape)]

    def _convert(self, x: str, old: Any, new: Any) -> str:
        """Casts as JAX does and ONNX may not: NaN to 0, out of range to the nearest integer."""
        if not (jax.dtypes.issubdtype(old, np.floating) and np.issubdtype(new, np.integer)):
            return self.cast(x, new)
        real, whole = np.dtype(_WIDER.get(old.name, old)), np.dtype(_WIDER.get(new.name, new))
        x, limits = self.cast(x, real), np.iinfo(new)
        low, high = real.type(limits.min), real.type(limits.max)
        if int(high) > limits.max:
            high = np.nextafter(high, low)
        inside = self.op("Where", self.op("IsNaN", x), real.type(0), self.op("Clip", x, low, high))
        is_above = self.op("Greater", x, high)
        return self.cast(
            self.op("Where", is_above, whole.type(limits.max), self.cast(inside, whole)), new
        )

    def _of_iota(self, *, dtype: Any, shape: Any, dimension: int, **_: Any) -> str:
        size = self.op("Squeeze", self._shape([shape[dimension]]), _ints([0]))
        count = self.cast(self.op("Range", np.int64(0), size, np.int64(1)), dtype)
        upright = _ints([-1, *[1] * (len(shape) - dimension - 1)])
        return self.op("Expand", self.op("Reshape", count, upright), self._shape(shape))

    def _of_rev(self, x: str, *, dimensions: Any, **_: Any) -> str:
        start, end, stride = (_ints([n] * len(dimensions)) for n in (-1, -_SLICE_END, -1))
        return self.op("Slice", x, start, end, _ints(dimensions), stride)

    def _of_pad(self, x: Any, value: Any, *, padding_config: Any, **_: Any) -> str:
        low, high, _between = zip(*padding_config, strict=True)
        return self.op("Pad", x, self._shape([*low, *high]), value)

    def _of_select_n(self, condition: Any, no: Any, yes: Any, *, eqn: Any) -> str:
        if eqn.outvars[0].aval.dtype == bool:  # ONNX Runtime has no Where for those.
            otherwise = self.op("And", self.op("Not", condition), no)
            return self.op("Or", self.op("And", condition, yes), otherwise)
        return self.op("Where", condition, yes, no)

    def _of_div(self, a: Any, b: Any, *, eqn: Any) -> str:
        dtype = eqn.outvars[0].aval.dtype
        if not np.issubdtype(dtype, np.integer):
            return self.op("Div", a, b)
        # JAX's quotient by zero is -1, where a runtime stops.
        number = np.dtype(_WIDER.get(dtype.name, dtype)).type
        is_zero = self.op("Equal", b, number(0))
        quotient = self.op("Div", a, self.op("Where", is_zero, number(1), b))
        return self.op("Where", is_zero, number(-1), quotient)

    def _of_rem(self, a: Any, b: Any, *, eqn: Any) -> str:
        if not np.issubdtype(eqn.outvars[0].aval.dtype, np.integer):
            return self.op("Mod", a, b, fmod=1)
        return self.op("Sub", a, self.op("Mul", self._of_div(a, b, eqn=eqn), b))

    def _of_argmax(self, x: str, *, axes: Any, index_dtype: Any, eqn: Any) -> str:
        kind = {"argmax": "ArgMax", "argmin": "ArgMin"}[eqn.primitive.name]
        return self.cast(self.op(kind, x, axis=axes[0], keepdims=0), index_dtype)

    _of_argmin = _of_argmax

    def _of_cumsum(self, x: str, *, axis: int, reverse: bool, **_: Any) -> str:
        return self.op("CumSum", x, np.int64(axis), reverse=int(reverse))

    def _of_dot_general(self, a: Any, b: Any, *, dimension_numbers: Any, eqn: Any, **_: Any) -> str:
        (summed, summed_b), (batch, batch_b) = dimension_numbers
        rank, rank_b = (x.aval.ndim for x in eqn.invars)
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
        if params["batch_group_count"] > 1:
            raise _untranslatable("a convolution with batch_group_count")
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


def _untranslatable(what: str) -> ValueError:
    return ValueError(
        f"The network uses {what}, which jaxppo cannot write as ONNX. jax.export can store "
        "agent.apply as StableHLO instead."
    )


def _live_equations(jaxpr: Any) -> list[Any]:
    """Returns the equations on which an output depends, so not the critic's."""
    wanted, eqns = {x for x in jaxpr.outvars if isinstance(x, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if wanted.intersection(eqn.outvars):
            wanted.update(x for x in eqn.invars if isinstance(x, core.Var))
            eqns.append(eqn)
    return eqns[::-1]


def _is_complex(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, np.complexfloating)


def _like_parts(aval: Any) -> Any:
    if not _is_complex(aval):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return Parts(*[jax.ShapeDtypeStruct(aval.shape, np.finfo(aval.dtype).dtype)] * 2)


def _has_batch(shape: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _constant(x: Any) -> Any:
    """Random keys stay as they are. NumPy has no such type, and they only make other constants."""
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x if is_key else np.asarray(x)


def _ints(numbers: Any) -> np.ndarray:
    return np.array([int(n) for n in numbers], np.int64)
