"""Turns an encoder or a Flax cell into pure functions. Flax objects go no further than this."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx

from jaxppo._backends.dense import stored
from jaxppo.networks._feed_forward import FeedForward
from jaxppo.networks._specs import CNN, MLP, Recurrent
from jaxppo.types import Array, Tree


class PureModule(NamedTuple):
    init: Callable[[Array], Tree]
    apply: Callable[..., Any]


def split_encoder(encoder: Any, example: Tree, dtype: str) -> PureModule:
    if isinstance(encoder, type) and issubclass(encoder, MLP | CNN | Recurrent | linen.Module):
        name = encoder.__name__
        raise ValueError(f"network is the class {name}; pass an instance, as in {name}().")
    if isinstance(encoder, linen.RNNCellBase | nnx.RNNCellBase):
        raise ValueError("network is a recurrent cell. Pass it as networks.Memory(cell).")
    if isinstance(encoder, MLP | CNN):
        network = FeedForward(encoder, example, dtype)
        return PureModule(lambda _: network.init(), network.apply)
    module = _split_module(encoder, example)
    if dtype == "float32":
        return module

    def cast(x: Array) -> Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def apply(params: Tree, inputs: Tree) -> Tree:
        # Flax's layers compute in the type of their weights and inputs, unless told another.
        features = module.apply(*jax.tree.map(cast, (params, inputs)))
        return jax.tree.map(lambda x: stored(x, dtype), features)

    return PureModule(module.init, apply)


def split_cell(cell: Any, example: Tree) -> PureModule:
    """Returns a Flax cell as `apply(params, carry, x, fresh) -> carry, output`.

    Where `fresh` is true, the cell starts from its `initialize_carry`. With None for `fresh`, it
    returns that first carry, and what a step makes of it.
    """

    def step(module: Any, carry: Tree, x: Array, fresh: Any) -> Any:
        # A fixed key, because acting and learning must start from the same carry.
        if isinstance(module, linen.RNNCellBase):
            first = module.initialize_carry(jax.random.key(0), x.shape)
        elif isinstance(module, nnx.RNNCellBase):
            if jax.tree.leaves(nnx.state(module, nnx.Cache)):
                raise ValueError(
                    "cell has an nnx.Cache, as attention with decode=True does, which would be "
                    "forgotten after every step. Keep the cache in the carry."
                )
            first = module.initialize_carry(x.shape, rngs=nnx.Rngs(0))
        else:
            raise ValueError(f"cell made a {type(module).__name__}, not a flax.nnx.RNNCellBase.")
        if fresh is None:
            return first, module(first, x)
        return module(jax.tree.map(functools.partial(jnp.where, fresh), first, carry), x)

    return _split_module(cell, example, step, lambda x: (None, x, None))


def _split_module(
    module: Any,
    example: Tree,
    call: Callable[..., Any] = lambda module, x: module(x),
    arguments: Callable[[Tree], tuple[Any, ...]] = lambda x: (x,),
) -> PureModule:
    """Returns `call(module, ...)` as a pure function. `arguments` makes its first from an input."""
    if isinstance(module, nnx.Module):
        return _split_nnx(lambda _: nnx.clone(module), call)
    if not isinstance(module, linen.Module):
        return _split_nnx(functools.partial(module, example), call)

    def init(key: Array) -> Tree:
        inputs = arguments(jax.tree.map(jnp.zeros_like, example))
        collections = dict(module.init(key, *inputs, method=call))
        params = collections.pop("params", {})
        if collections:
            raise ValueError(
                f"network has the Linen collections {sorted(collections)}; only 'params' is "
                "supported. Use LayerNorm in place of BatchNorm, and keep a cache in the carry."
            )
        return params

    def apply(params: Tree, *inputs: Any) -> Any:
        try:
            return module.apply({"params": params}, *inputs, method=call)
        except errors.InvalidRngError as error:
            raise ValueError(
                "network draws random numbers, so PPO's ratio would differ from 1 before any "
                "learning. Give its dropout deterministic=True, or a rate of 0."
            ) from error

    return PureModule(init, apply)


def _split_nnx(build: Callable[[nnx.Rngs], nnx.Module], call: Callable[..., Any]) -> PureModule:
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
        return call(nnx.merge(graph, state, constants, copy=True), *inputs)

    return PureModule(init, apply)
