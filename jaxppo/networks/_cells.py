"""The built-in recurrent cells. Their memory and gates are float32, whatever the products' type."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxppo._backends import recurrence
from jaxppo._backends.dense import dense, product
from jaxppo.networks._specs import GRU, LSTM, MinGRU
from jaxppo.types import Array, Tree

_LONGEST_FIRST_MEMORY = 32  # In steps.


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """Pure functions from features to `size` outputs. Equal cells compute the same."""

    inputs: int
    size: int
    dtype: str

    @abc.abstractmethod
    def init(self, key: Array) -> dict[str, Array]: ...

    def blank_memory(self, rows: int) -> Tree:
        return jnp.zeros((rows, self.size), jnp.float32)

    @abc.abstractmethod
    def step(self, params: Tree, memory: Tree, features: Array) -> tuple[Tree, Array]:
        """Takes one step for `[rows, inputs]`, and returns the next memory and the output."""

    @abc.abstractmethod
    def unroll(self, params: Tree, memory: Tree, features: Array, continues: Array) -> Array:
        """Repeats `step` over `[time, rows, inputs]`, and clears the memory unless it continues."""


class _GatedCell(Cell):
    """A cell with Flax's equations, first weights and names, whose gates also read the memory."""

    @staticmethod
    @abc.abstractmethod
    def gates(memory: Tree, of_input: Array, of_memory: Array) -> Tree: ...

    def step(self, params: Tree, memory: Tree, features: Array) -> tuple[Tree, Array]:
        of_memory = product(recurrence.hidden(memory), params["dense_h/kernel"], self.dtype)
        memory = self.gates(memory, self._of_input(params, features), of_memory)
        return memory, recurrence.hidden(memory)

    def unroll(self, params: Tree, memory: Tree, features: Array, continues: Array) -> Array:
        kernel, of_input = params["dense_h/kernel"], self._of_input(params, features)
        return recurrence.gated(self.gates, self.dtype, kernel, memory, of_input, continues)

    def _of_input(self, params: Tree, features: Array) -> Array:
        bias = params.get("dense_i/bias", params.get("dense_h/bias"))  # Each cell has one of them.
        return dense(features, params["dense_i/kernel"], bias, self.dtype)

    def _init_as(self, flax_cell: type, key: Array) -> dict[str, Array]:
        state = nnx.state(flax_cell(self.inputs, self.size, rngs=nnx.Rngs(key)), nnx.Param)
        return {"/".join(map(str, path)): x[...] for path, x in nnx.to_flat_state(state)}


class GRUCell(_GatedCell):
    """Cho et al. 2014, arXiv:1406.1078, with the reset gate applied after the product."""

    def init(self, key: Array) -> dict[str, Array]:
        return self._init_as(nnx.GRUCell, key)

    @staticmethod
    def gates(memory: Tree, of_input: Array, of_memory: Array) -> Tree:
        x, h = jnp.split(of_input, 3, -1), jnp.split(of_memory, 3, -1)
        reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
        return (1 - update) * jnp.tanh(x[2] + reset * h[2]) + update * memory


class LSTMCell(_GatedCell):
    """Its memory is the cell state and then the hidden state."""

    def init(self, key: Array) -> dict[str, Array]:
        return self._init_as(nnx.OptimizedLSTMCell, key)

    def blank_memory(self, rows: int) -> Tree:
        return super().blank_memory(rows), super().blank_memory(rows)

    @staticmethod
    def gates(memory: Tree, of_input: Array, of_memory: Array) -> Tree:
        write, keep, candidate, read = jnp.split(of_input + of_memory, 4, -1)
        state = jax.nn.sigmoid(keep) * memory[0] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        return state, jax.nn.sigmoid(read) * jnp.tanh(state)


class MinGRUCell(Cell):
    """`h = (1 - z) * h + z * candidate`, where `z` and the candidate read only the features."""

    def init(self, key: Array) -> dict[str, Array]:
        kernel = jax.nn.initializers.lecun_normal()(key, (self.inputs, 2 * self.size), jnp.float32)
        # The units start with memories of many lengths (Tallec and Ollivier 2018).
        gate = jnp.linspace(0, -math.log(_LONGEST_FIRST_MEMORY - 1), self.size, dtype=jnp.float32)
        return {"kernel": kernel, "bias": jnp.concatenate([gate, jnp.zeros_like(gate)])}

    def step(self, params: Tree, memory: Tree, features: Array) -> tuple[Tree, Array]:
        decay, written = self._terms(params, features)
        memory = decay * memory + written
        return memory, memory

    def unroll(self, params: Tree, memory: Tree, features: Array, continues: Array) -> Array:
        return recurrence.linear(*self._terms(params, features), memory, continues)

    def _terms(self, params: Tree, features: Array) -> tuple[Array, Array]:
        both = dense(features, params["kernel"], params["bias"], self.dtype)
        gate, candidate = jnp.split(both, 2, -1)
        update = jax.nn.sigmoid(gate)
        return 1 - update, update * candidate


_CELLS: dict[type, type[Cell]] = {GRU: GRUCell, LSTM: LSTMCell, MinGRU: MinGRUCell}


def cell_for(network: Any, inputs: int, dtype: str) -> Cell:
    cell = next(cell for kind, cell in _CELLS.items() if isinstance(network, kind))
    return cell(inputs, network.size, dtype)
