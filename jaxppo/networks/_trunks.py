"""A network as pure functions: an encoder, and then any recurrent cell."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo._backends.dense import widened
from jaxppo.networks import _orthogonal
from jaxppo.networks._cells import Cell, cell_for
from jaxppo.networks._flax_cell import FlaxCell
from jaxppo.networks._modules import split_encoder
from jaxppo.networks._specs import Memory, Network, Recurrent
from jaxppo.types import Array, Tree


class Trunk:
    """Maps encoded observations to float32 features, through a memory if the network has one."""

    def __init__(self, network: Network, example: Tree, dtype: str) -> None:
        encoder: Any = network.encoder if isinstance(network, Recurrent) else network
        self._encoder = split_encoder(encoder, example, dtype)
        params = jax.eval_shape(lambda: _orthogonal.as_zeros(self._encoder.init(jax.random.key(0))))
        features = jax.eval_shape(self._encoder.apply, params, example)
        if getattr(features, "ndim", None) != 2:
            raise ValueError(f"network must return one array, [batch, features], not {features}.")
        width = features.shape[1]
        self.cell: Cell | None = None
        if isinstance(network, Memory):
            self.cell = FlaxCell.of(network.cell, width)
        elif isinstance(network, Recurrent):
            self.cell = cell_for(network, width, dtype)
        self.size = self.cell.size if self.cell else width

    def init(self, key: Array) -> dict[str, Tree]:
        """Returns new parameters, in which `_orthogonal.draw` must still make built-in kernels."""
        params = {"encoder": self._encoder.init(key)}
        if self.cell:
            params["memory"] = self.cell.init(jax.random.fold_in(key, 1 << 16))
        made = [x for x in jax.tree.leaves(params) if not isinstance(x, _orthogonal.Orthogonal)]
        if any(map(jnp.iscomplexobj, made)):
            raise ValueError(  # Optax would step along the conjugate of their gradient.
                "network has complex weights. Keep their real and imaginary parts as two real "
                "arrays, and join those with jax.lax.complex when it is called."
            )
        return params

    def blank_memory(self, rows: int) -> Tree:
        return self.cell.blank_memory(rows) if self.cell else None

    def encode(self, params: Tree, inputs: Tree) -> Array:
        """Applies the feed-forward encoder, which can take all time steps at once."""
        return self._encoder.apply(params["encoder"], inputs)

    def step(self, params: Tree, memory: Tree, inputs: Tree) -> tuple[Tree, Array]:
        """Returns the next memory, if there is one, and the trunk's output."""
        features = self.encode(params, inputs)
        if not self.cell:
            return None, widened(features)
        return self.cell.step(params["memory"], memory, features)


def unroll(
    trunks: Mapping[str, Trunk], params: Tree, memory: Tree, inputs: Tree, continues: Array
) -> dict[str, Array]:
    """Runs each trunk along the rows, and clears its memory after a step that does not continue.

    `continues` is `[rows, time]`, and inputs and outputs are `[rows * time, ...]`. The outputs and
    all other arguments are by role.
    """
    features = {role: trunk.encode(params[role], inputs[role]) for role, trunk in trunks.items()}
    cells = {role: trunk.cell for role, trunk in trunks.items() if trunk.cell}

    def by_time(x: Array) -> Array:
        return x.reshape(*continues.shape, -1).swapaxes(0, 1)

    each = [(params[role]["memory"], memory[role], by_time(features[role])) for role in cells]
    outputs = _unroll_cells(tuple(cells.values()), each, continues.T)
    for role, output in zip(cells, outputs, strict=True):
        features[role] = jax.lax.collapse(output.swapaxes(0, 1), 0, 2)
    return {role: widened(x) for role, x in features.items()}


def _unroll_cells(cells: tuple[Cell, ...], each: list[Tree], continues: Array) -> list[Array]:
    """While they learn, equal cells share a loop, because an accelerator waits for its launches.

    They stay apart otherwise, so that a rollout's values do not cost the actor's loop too.
    """

    def apart(each: list[Tree], continues: Array) -> list[Array]:
        pairs = zip(cells, each, strict=True)
        return [cell.unroll(params, memory, x, continues) for cell, (params, memory, x) in pairs]

    def together(each: list[Tree], continues: Array) -> list[Array]:
        params, memory, x = jax.tree.map(lambda *x: jnp.stack(x), *each)
        return list(jax.vmap(cells[0].unroll, (0, 0, 0, None))(params, memory, x, continues))

    if backend.on_cpu() or len(cells) < 2 or len(set(cells)) > 1:
        return apart(each, continues)
    either = jax.custom_jvp(apart)
    either.defjvp(functools.partial(jax.jvp, together))
    return either(each, continues)
