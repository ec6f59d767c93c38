"""Turns a network into pure functions. A user's Flax objects go no further than this file."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxppo._backends import backend
from jaxppo._backends.dense import stored, widened
from jaxppo.networks import _orthogonal
from jaxppo.networks._cells import Cell, cell_for
from jaxppo.networks._feed_forward import FeedForward
from jaxppo.networks._specs import CNN, MLP, Network, Recurrent
from jaxppo.types import Array, Tree


class Trunk:
    """Maps encoded observations to float32 features, through a memory if the network has one."""

    def __init__(self, network: Network, example: Tree, dtype: str) -> None:
        encoder: Any = network.encoder if isinstance(network, Recurrent) else network
        self._encoder = _split_encoder(encoder, example, dtype)
        params = jax.eval_shape(lambda: _orthogonal.as_zeros(self._encoder.init(jax.random.key(0))))
        features = jax.eval_shape(self._encoder.apply, params, example)
        if getattr(features, "ndim", None) != 2:
            raise ValueError(f"network must return one array, [batch, features], not {features}.")
        width = features.shape[1]
        self.cell = cell_for(network, width, dtype) if isinstance(network, Recurrent) else None
        self.size = self.cell.size if self.cell else width

    def init(self, key: Array) -> dict[str, Tree]:
        """Returns new parameters, in which `_orthogonal.draw` must still make built-in kernels."""
        params = {"encoder": self._encoder.init(key)}
        if self.cell:
            params["memory"] = self.cell.init(jax.random.fold_in(key, 1 << 16))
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


class _PureModule(NamedTuple):
    init: Callable[[Array], Tree]
    apply: Callable[..., Any]


def _split_encoder(encoder: Any, example: Tree, dtype: str) -> _PureModule:
    if isinstance(encoder, type) and issubclass(encoder, MLP | CNN | Recurrent | linen.Module):
        name = encoder.__name__
        raise ValueError(f"network is the class {name}; pass an instance, as in {name}().")
    if isinstance(encoder, MLP | CNN):
        network = FeedForward(encoder, example, dtype)
        return _PureModule(lambda _: network.init(), network.apply)
    module = _split_module(encoder, example)
    if dtype == "float32":
        return module

    def cast(x: Array) -> Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def apply(params: Tree, inputs: Tree) -> Tree:
        # Flax's layers compute in the type of their weights and inputs, unless told another.
        features = module.apply(*jax.tree.map(cast, (params, inputs)))
        return jax.tree.map(lambda x: stored(x, dtype), features)

    return _PureModule(module.init, apply)


def _split_module(encoder: Any, example: Tree) -> _PureModule:
    if isinstance(encoder, nnx.Module):
        return _split_nnx(lambda _: nnx.clone(encoder))
    if not isinstance(encoder, linen.Module):
        make: Any = encoder
        return _split_nnx(functools.partial(make, example))

    def init(key: Array) -> Tree:
        collections = dict(encoder.init(key, jax.tree.map(jnp.zeros_like, example)))
        params = collections.pop("params", {})
        if collections:
            raise ValueError(
                f"network has the Linen collections {sorted(collections)}; only 'params' is "
                "supported. Use LayerNorm in place of BatchNorm."
            )
        return params

    return _PureModule(init, lambda params, inputs: encoder.apply({"params": params}, inputs))


def _split_nnx(build: Callable[[nnx.Rngs], nnx.Module]) -> _PureModule:
    """Splits an NNX module into a flat dict of parameters and a function of them."""

    def parts(key: Array) -> Any:
        module = build(nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise ValueError(f"network made a {type(module).__name__}, not a flax.nnx.Module.")
        module.eval()  # Dropout would make the ratio differ from 1 before any learning.
        return nnx.split(module, nnx.Param, ...)

    graph, shapes, constants = jax.eval_shape(lambda: parts(jax.random.key(0)))
    if jax.tree.leaves(constants):
        constants = parts(jax.random.key(0))[2]
    names = ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(shapes)]
    structure = jax.tree.structure(shapes)

    def init(key: Array) -> Tree:
        return dict(zip(names, jax.tree.leaves(parts(key)[1]), strict=True))

    def apply(params: Tree, *inputs: Any) -> Any:
        state = jax.tree.unflatten(structure, [params[name] for name in names])
        return nnx.merge(graph, state, constants, copy=True)(*inputs)

    return _PureModule(init, apply)
