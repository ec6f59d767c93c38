"""Operations on complex numbers, which ONNX lacks, as operations on their two parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp


class Parts(NamedTuple):
    """A complex array. Its fields are named as an array's, so that either can be split."""

    real: Any
    imag: Any


# These treat the real and the imaginary parts alike.
_LINEAR = (
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "pad", "rev", "tile"),
    *("broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose", "slice", "split"),
    *("concatenate", "stack", "unstack", "dynamic_slice", "gather", "scatter", "scatter-add"),
)


def in_parts(eqn: Any) -> Callable[..., list[Any]] | None:
    """Returns a function that gives an equation's results. Complex arrays are `Parts` to it."""
    name, params = eqn.primitive.name, eqn.params

    def on_reals(*inputs: Any) -> Any:
        real = {"preferred_element_type": None} if name == "dot_general" else {}
        return eqn.primitive.bind(*inputs, **params | real)

    def linear(*inputs: Any) -> list[Any]:
        real, imag = (
            on_reals(*(x[part] if isinstance(x, Parts) else x for x in inputs)) for part in (0, 1)
        )
        many = eqn.primitive.multiple_results
        return list(map(Parts, real, imag)) if many else [Parts(real, imag)]

    def convert(x: Any) -> list[Any]:
        real = jnp.finfo(params["new_dtype"]).dtype
        x = Parts(*(part.astype(real) for part in _parts(x)))
        return [x if jnp.iscomplexobj(eqn.outvars[0].aval) else x.real]

    if name in ("mul", "dot_general"):
        return lambda a, b: [_product(on_reals, _parts(a), _parts(b))]
    if name in ("integer_pow", "square"):
        return lambda x: [_power(x, params.get("y", 2))]
    if name in _OTHERS:
        return lambda *inputs: [_OTHERS[name](*inputs)]
    return linear if name in _LINEAR else convert if name == "convert_element_type" else None


def _parts(x: Any) -> Parts:
    return x if isinstance(x, Parts) else Parts(x, jnp.zeros_like(x))


def _product(times: Callable[[Any, Any], Any], a: Parts, b: Parts) -> Parts:
    real = times(a.real, b.real) - times(a.imag, b.imag)
    return Parts(real, times(a.real, b.imag) + times(a.imag, b.real))


def _quotient(a: Parts, b: Parts) -> Parts:
    norm = b.real**2 + b.imag**2
    return _product(jnp.multiply, a, Parts(b.real / norm, -b.imag / norm))


def _power(x: Parts, exponent: int) -> Parts:
    result = one = _parts(jnp.ones_like(x.real))
    for _ in range(abs(exponent)):
        result = _product(jnp.multiply, result, x)
    return _quotient(one, result) if exponent < 0 else result


_OTHERS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: jnp.sqrt(x.real**2 + x.imag**2),
    "complex": lambda real, imag: Parts(*jnp.broadcast_arrays(real, imag)),
    "conj": lambda x: Parts(x.real, -_parts(x).imag),
    "div": _quotient,
    "exp": lambda x: Parts(jnp.exp(x.real) * jnp.cos(x.imag), jnp.exp(x.real) * jnp.sin(x.imag)),
    "imag": lambda x: x.imag,
    "real": lambda x: x.real,
}
