"""Each operation that an export translates, at its edges, in ONNX Runtime against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen
from jax import lax
from onnx_files import session_for

from jaxppo._tools.onnx.graph import OPSET, Graph

EDGES = [-2.5, -1.5, -0.5, -0.0, 0.0, 0.49999997, 0.5, 1.5, 2.5, 1e-9, -1e-9, 3e-5]
EDGES += [-30.0, 30.0, 7.0, -7.0, 255.5, 300.0, -129.0, 8388609.0, 3e9, -3e9, 1.0, -1.0]
FLOATS = np.float32(EDGES).reshape(3, 8)
ENDLESS = np.float32([[np.inf, -np.inf, np.nan, 1.0]] * 3)
WHOLE = np.int32([[-7, 7, 0, 1, -1, 2, 100, -128], [3, -3, 5, 0, 2, 9, -9, 127], [2**31 - 1] * 8])
IMAGES = np.random.default_rng(0).normal(-1, 1, (3, 7, 6, 2)).astype("f4")
KERNEL = np.random.default_rng(1).normal(size=(3, 2, 2, 4)).astype("f4")
TABLE = np.arange(30, dtype="f4").reshape(5, 6)


def convolve(x, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, KERNEL, (2, 1), dimension_numbers=layout, **options)


def arithmetic(x):
    y = x[:, ::-1]
    results = [x + y, x * y, -x, abs(x), x // y, x % y, lax.div(x, y), lax.rem(x, y), x**3]
    results += [x & y, x | y, x ^ y, ~x, jnp.maximum(x, y), jnp.minimum(x, y), jnp.sign(x)]
    results += [x < y, x != y, jnp.where(x > 2, x, y), x.max(1), x.min(1), x.argmax(1), x.argmin(1)]
    return [*results, jnp.pad(x, ((0, 0), (1, 1))), x[:, np.array([2, 0])]]


def logic(x):
    a, b = x > 0, x[:, ::-1] > 1
    results = [a & b, a | b, a ^ b, ~a, a == b, a < b, jnp.maximum(a, b), a.any(1), a.all(1)]
    return [*results, a.argmax(1), a.sum(1), jnp.where(a, b, ~b), jnp.pad(a, ((0, 0), (1, 0)))]


def writes(i):
    table = jnp.array(TABLE)
    results = [table.at[i[0]].set(-1), table.at[i, i].add(1), (table > 9).at[:, i[3]].set(False)]
    return [*results, lax.dynamic_update_slice(table, -table[:2, :3], (i[0], i[1]))]


def complex_arithmetic(x):
    z = lax.complex(x[..., 0], x[..., 1])
    results = [z * z[:, ::-1], z / (z + 9), jnp.exp(1j * z), z.conj() - 1, z @ (TABLE.T + 2j)]
    results += [jnp.where(z.real > 0, z, 1j).sum(1), jnp.concatenate(jnp.split(-z, 2, 2), 1)]
    results += [z**2, jnp.square(z), (z + 9) ** -3, z.at[:, 1].add(z[:, 2])]
    return [abs(z), *(part for x in results for part in (x.real, x.imag))]


UNARY = ["abs", "ceil", "floor", "sign", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt"]
UNARY += ["square", "tanh", "arctan", "arcsinh"]
ACTIVATIONS = ["celu", "elu", "hard_swish", "leaky_relu", "log_sigmoid", "mish", "relu6", "selu"]
ACTIVATIONS += ["soft_sign", "softplus"]
CASES = {
    "round": (FLOATS, lambda x: [lax.round(x), jnp.round(x), jnp.trunc(x)]),
    "unary": (FLOATS, lambda x: [getattr(jnp, name)(x) for name in UNARY]),
    "unary without end": (ENDLESS, lambda x: [getattr(jnp, name)(x) for name in UNARY]),
    "angles": (IMAGES, lambda x: [f(x) for f in (jnp.sin, jnp.tan, jnp.arccos, jnp.cosh)]),
    "activations": (FLOATS, lambda x: [getattr(jax.nn, name)(x) for name in ACTIVATIONS]),
    "tails": (FLOATS, lambda x: [jnp.log(jax.nn.sigmoid(x.clip(-50))), lax.rsqrt(x)]),
    "not finite": (ENDLESS, lambda x: [jnp.isfinite(x), jnp.nan_to_num(x), x.astype("i4"), x != x]),
    "binary": (FLOATS, lambda x: [f(x, x[:, ::-1]) for f in (jnp.arctan2, jnp.fmod, jnp.mod)]),
    "powers": (FLOATS, lambda x: [x**0, x**3, x**-2, x**0.5, x**2.0, 2.0**x]),
    "casts": (FLOATS, lambda x: [x.astype(t) for t in ("i1", "u1", "i2", "i4", "u4", "?", "f2")]),
    **{t: (WHOLE.astype(t), arithmetic) for t in ("int32", "int8", "uint8", "int16", "uint32")},
    "bool": (FLOATS, logic),
    "bfloat16": (TABLE, lambda x: abs(x.astype("bfloat16") / 16 - 1).sum(1).astype("f4")),
    "sums": (TABLE, lambda x: [x.cumsum(1), lax.cumsum(x, 1, reverse=True), x.prod(1), x.max(())]),
    "select": (FLOATS, lambda x: jnp.select([x > 1, x < 0], [x, -x], 5.0)),
    "max pool": (IMAGES, lambda x: linen.max_pool(x, (3, 2), (2, 2), "SAME")),
    "min pool": (IMAGES, lambda x: linen.pooling.min_pool(x, (2, 2))),
    "mean pool": (IMAGES, lambda x: linen.avg_pool(x, (3, 3), (2, 1), "SAME", False)),
    "dilated pool": (
        IMAGES,
        lambda x: lax.reduce_window(
            x, 0.0, lax.add, (1, 2, 2, 2), (1, 3, 1, 1), "VALID", (1, 1, 2, 1), (1, 2, 1, 1)
        ),
    ),
    "pad": (
        TABLE,
        lambda x: [
            jnp.pad(x, ((0, 0), (2, 3)), m) for m in ("constant", "edge", "wrap", "reflect")
        ],
    ),
    "pad between": (
        IMAGES,
        lambda x: lax.pad(x, 9.0, [(0, 0, 0), (-1, 2, 2), (1, -2, 0), (0, 0, 1)]),
    ),
    "checkpoint": (TABLE, jax.checkpoint(lambda x: jnp.sin(x) * x)),
    "transposed convolution": (
        IMAGES,
        lambda x: convolve(x, padding=[(2, 1), (0, 1)], lhs_dilation=(2, 3)),
    ),
    "cropping convolution": (
        IMAGES,
        lambda x: convolve(x, padding=[(-1, 0), (1, -1)], rhs_dilation=(1, 2)),
    ),
    "look-up": (
        WHOLE,
        lambda i: [
            jnp.take(TABLE, i, 0),
            jnp.take(TABLE, i, 1, mode="clip"),
            jnp.array(TABLE)[i, i],
        ],
    ),
    "indices": (
        IMAGES,
        lambda x: [
            x[:, 1],
            x[:, -1, ::2],
            x[..., np.array([1, 0])],
            x[:, 1:3, None, -1],
            x[:, ::-2],
        ],
    ),
    "along an axis": (IMAGES, lambda x: jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2)),
    "by row": (TABLE, lambda x: x[jnp.arange(x.shape[0]), x.argmin(1)]),
    "windows": (
        WHOLE,
        jax.vmap(lambda i: lax.dynamic_slice(jnp.array(TABLE), (i[0], i[1]), (2, 3))),
    ),
    "writes": (WHOLE, jax.vmap(writes)),
    "fixed writes": (IMAGES, lambda x: [x.at[:, 2].set(1), x.at[:, 1:3, ::2].add(x[:, :2, :3])]),
    "complex": (IMAGES, complex_arithmetic),
    "shapes": (
        TABLE,
        lambda x: [jnp.tile(x, (1, 2)), jnp.repeat(x, 2, 1), jnp.roll(x, 2, 1), x[:, :0, None]],
    ),
    "products": (
        IMAGES,
        lambda x: [jnp.einsum("bhwc,bhvc->bwv", x, x), jnp.einsum("bhwc,bhwc->b", x, x)],
    ),
}


def translated(function, x):
    graph, helper = Graph("x", x[0].size), onnx.helper
    results = graph.trace(
        function, [jax.ShapeDtypeStruct((graph.batch, *x.shape[1:]), x.dtype)], "x"
    )
    outputs = [onnx.ValueInfoProto(name=graph.op("Identity", result)) for result in results]
    given = helper.make_tensor_value_info("x", graph.type_of(x.dtype), ["batch", *x.shape[1:]])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "case", [given], outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=8,
    )
    onnx.save(onnx.shape_inference.infer_shapes(model, True, True), "case.onnx")
    return session_for("case.onnx").run(None, {"x": x})


@pytest.mark.parametrize("case", CASES)
def test_an_operation_gives_what_jax_gives(case):
    x, function = CASES[case]
    pairs = zip(translated(function, x), jax.tree.leaves(jax.jit(function)(x)), strict=True)
    for number, (result, expected) in enumerate(pairs):
        options = {"err_msg": f"result {number}", "strict": True}
        if expected.dtype.kind != "f" or case == "round":
            np.testing.assert_array_equal(result, np.array(expected), **options)
        else:
            slack = 1e-5 if x is IMAGES else 1e-30  # Sums of such numbers cancel.
            np.testing.assert_allclose(result, np.array(expected), 2e-5, slack, **options)


def test_halves_round_away_from_zero():
    (result,) = translated(lax.round, np.float32([[2.5, -2.5, 0.5]]))
    assert result.tolist() == [[3, -3, 1]]


def test_a_part_of_the_batch_is_refused():
    with pytest.raises(ValueError, match="a part of the batch"):
        translated(lambda x: x.sum() * jnp.ones(x.shape[0] + 1), TABLE)
