"""Turns a network into pure functions. Flax's objects go no further than this file."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxppo.networks import _orthogonal
from jaxppo.networks._feed_forward import FeedForward
from jaxppo.networks._specs import CNN, LSTM, MLP, Network, Recurrent
from jaxppo.types import Array, Tree


class Trunk:
    """Maps encoded observations to features, through a memory if the network has one."""

    def __init__(self, network: Network, example: Tree) -> None:
        self._recurrent = network if isinstance(network, Recurrent) else None
        encoder: Any = self._recurrent.encoder if self._recurrent else network
        self._encoder = _split_encoder(encoder, example)
        params = jax.eval_shape(lambda: _orthogonal.as_zeros(self._encoder.init(jax.random.key(0))))
        features = jax.eval_shape(self._encoder.apply, params, example)
        if getattr(features, "ndim", None) != 2:
            raise ValueError(f"network must return one array, [batch, features], not {features}.")
        self.size = features.shape[1]
        if self._recurrent:
            cell = nnx.OptimizedLSTMCell if isinstance(network, LSTM) else nnx.GRUCell
            inputs, self.size = self.size, self._recurrent.size
            self._cell = _split_nnx(lambda rngs: cell(inputs, self.size, rngs=rngs))

    def init(self, key: Array) -> dict[str, Tree]:
        """Returns new parameters, in which `_orthogonal.draw` must still make built-in kernels."""
        params = {"encoder": self._encoder.init(key)}
        if self._recurrent:
            params["memory"] = self._cell.init(jax.random.fold_in(key, 1 << 16))
        return params

    def blank_memory(self, rows: int) -> Tree:
        if not self._recurrent:
            return None
        shape = rows, self.size
        if isinstance(self._recurrent, LSTM):
            return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)
        return jnp.zeros(shape, jnp.float32)

    def encode(self, params: Tree, inputs: Tree) -> Array:
        """Applies the feed-forward encoder, which can take all time steps at once."""
        return self._encoder.apply(params["encoder"], inputs)

    def recur(self, params: Tree, memory: Tree, features: Array) -> tuple[Tree, Array]:
        """Takes one recurrent step, and returns the new memory and the trunk's output."""
        if not self._recurrent:
            return None, features
        return self._cell.apply(params["memory"], memory, features)


class _PureModule(NamedTuple):
    init: Callable[[Array], Tree]
    apply: Callable[..., Any]


def _split_encoder(encoder: Any, example: Tree) -> _PureModule:
    if isinstance(encoder, type) and issubclass(encoder, MLP | CNN | Recurrent | linen.Module):
        name = encoder.__name__
        raise ValueError(f"network is the class {name}; pass an instance, as in {name}().")
    if isinstance(encoder, MLP | CNN):
        network = FeedForward(encoder, example)
        return _PureModule(lambda _: network.init(), network.apply)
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
