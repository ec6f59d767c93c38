"""A stand-in for cuDNN's attention, with its demands and its undefined results."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from jaxppo._backends import attention, backend

_xla_attention = jax.nn.dot_product_attention
# A part of every trace's key. Each use has its own value, so its calls are traced and listed.
_use = jax.make_user_context(None)


class Call(NamedTuple):
    query: tuple[int, ...]
    """[rows, time, heads, head_size]"""
    key: tuple[int, ...]
    structure: frozenset[str]


@jax.custom_vjp
def _with_undefined_gradient(x, defined):
    return x


_with_undefined_gradient.defvjp(
    lambda x, defined: (x, defined), lambda defined, d: (jnp.where(defined, d, jnp.nan), None)
)


def _defined(x, lengths):
    lengths = jnp.full(len(x), x.shape[1]) if lengths is None else lengths
    return (jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None]


@contextlib.contextmanager
def on_a_card(any_dtype=False):
    """Takes a GPU's path, and yields the kernel's calls. Padding gets NaN, in both directions.

    With `any_dtype` float32 goes to the kernel too, so that results can be compared closely.
    """
    calls = []

    def kernel(query, key, value, *, implementation, **structure):
        assert implementation == "cudnn"
        for x in (query, key, value):
            # It takes only arrays that the compiler has no choice in splitting.
            mesh = jax.typeof(x).sharding.mesh
            assert mesh.size <= 1 or mesh.manual_axes == mesh.axis_names
        given = frozenset(name for name, x in structure.items() if x is not None and x is not False)
        calls.append(Call(query.shape, key.shape, given))
        queries = _defined(query, structure.get("query_seq_lengths"))
        keys = _defined(key, structure.get("key_value_seq_lengths"))
        inputs = map(_with_undefined_gradient, (query, key, value), (queries, keys, keys))
        return jnp.where(queries, _xla_attention(*inputs, **structure), jnp.nan)

    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.assume("gpu"))
        stack.enter_context(_use(object()))
        stack.enter_context(mock.patch.object(jax.nn, "dot_product_attention", kernel))
        stack.enter_context(mock.patch.object(attention, "has_cudnn_attention", lambda: True))
        if any_dtype:
            stack.enter_context(mock.patch.object(attention, "is_fused", lambda *_: True))
        yield calls


def on(path):
    """`path` is "cpu", "gpu" (without the kernel) or "fused"."""
    return on_a_card(any_dtype=True) if path == "fused" else backend.assume(path)
