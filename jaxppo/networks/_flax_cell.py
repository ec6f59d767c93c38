"""A user's Flax cell, with a memory of the form that the built-in cells have.

Everywhere else a memory is real arrays of `[rows, n]`, in which zeros start an episode. A carry may
have any shapes, types and first value. So the memory is a flag that says whether the episode
has begun, and then each array of the carry, flat. The cell sees each row as a batch of one.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo._backends import backend
from jaxppo._backends.dense import widened
from jaxppo.networks._cells import Cell
from jaxppo.networks._modules import PureModule, split_cell
from jaxppo.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class FlaxCell(Cell):
    module: PureModule
    carry: Tree = dataclasses.field(compare=False)
    """The shapes and types of one row's carry."""

    @classmethod
    def of(cls, cell: Any, inputs: int) -> Self:
        example = jax.ShapeDtypeStruct((1, inputs), jnp.float32)
        try:
            module = split_cell(cell, example)
            params = jax.eval_shape(module.init, jax.random.key(0))
            first, result = jax.eval_shape(module.apply, params, None, example, None)
        except TypeError as error:  # Python's for other arguments, and JAX's for other shapes.
            raise ValueError(
                f"cell fails on the encoder's {inputs} features: {error}. An NNX cell gets that "
                "width as in `lambda example, rngs: nnx.GRUCell(example.shape[-1], 64, rngs=rngs)`."
            ) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and getattr(result[1], "shape", ())[:-1] == (1,)):
            raise ValueError(
                f"cell must return its carry and one array, [batch, features], but for a batch "
                f"of 1 it returns {_shapes(result)}."
            )
        if _shapes(first) != _shapes(result[0]):
            raise ValueError(
                f"cell's carry must keep its shapes, but it starts as {_shapes(first)}, and is "
                f"{_shapes(result[0])} after a step."
            )
        # A step's types count: a carry may start as real zeros, and become complex.
        return cls(inputs, result[1].shape[1], "float32", module, result[0])

    def init(self, key: Array) -> dict[str, Array]:
        return self.module.init(key)

    def blank_memory(self, rows: int) -> Tree:
        row = jax.eval_shape(_as_memory, self.carry)
        return tuple(jnp.zeros((rows, *x.shape), x.dtype) for x in row)

    def step(self, params: Tree, memory: Tree, features: Array) -> tuple[Tree, Array]:
        def one_row(memory: Tree, x: Array) -> tuple[Tree, Array]:
            begun, *flat = memory
            carry = jax.tree.unflatten(jax.tree.structure(self.carry), flat)
            carry = jax.tree.map(_unflat, carry, self.carry)
            carry, output = self.module.apply(params, carry, x[None], begun[0] == 0)
            return _as_memory(carry), output[0].astype(jnp.float32)

        return jax.vmap(one_row)(memory, widened(features))

    def unroll(self, params: Tree, memory: Tree, features: Array, continues: Array) -> Array:
        def step(memory: Tree, now: tuple[Array, Array]) -> tuple[Tree, Array]:
            memory, output = self.step(params, memory, now[0])
            return masked.zero_out(memory, now[1]), output

        return jax.lax.scan(step, memory, (features, continues), unroll=backend.unroll())[1]


def _as_memory(carry: Tree) -> tuple[Array, ...]:
    return jnp.ones(1, jnp.float32), *map(_flat, jax.tree.leaves(carry))


def _flat(x: Array) -> Array:
    x = jnp.ravel(jax.random.key_data(x) if _is_key(x) else x)
    if jnp.iscomplexobj(x):
        x = jnp.concatenate([x.real, x.imag])
    return x if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(jnp.float32)


def _unflat(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    if _is_key(like):
        return jax.random.wrap_key_data(x.reshape(*like.shape, -1))
    if jnp.iscomplexobj(like):
        x = jax.lax.complex(*jnp.split(x, 2))
    return x.reshape(like.shape).astype(like.dtype)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: list(x.shape), tree)
