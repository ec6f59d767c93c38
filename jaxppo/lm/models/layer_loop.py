"""A loop over a model's layers, which compiles one of them, and copies only that one's weights.

A CPU has code for each size of part, and cannot afford to unroll a deep model in each. The usual
scan over stacked weights would hold the model twice. Here a turn takes its weights from where they
are, and a stack, whose numbers nothing reads, only says where their gradient goes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxppo.lm.models.architecture import Params
from jaxppo.types import Array, Tree

_STACK = "stack"


def stacked(trained: Params) -> Params:
    """What to differentiate in place of `trained`, which may hold several models."""

    def stack(layers: Params) -> Params:
        return {_STACK: jax.tree.map(lambda *each: jnp.stack(each), *_in_order(layers))}

    return _map_layers(stack, trained)


def joined(stacks: Params, trained: Params) -> Params:
    """Parameters that run as `trained` does, and send their gradient to `stacks`."""
    return _map_layers(lambda stack, layers: jax.lax.stop_gradient(layers) | stack, stacks, trained)


def unstacked(gradient: Params, trained: Params) -> Params:
    def unstack(stack: Params, layers: Params) -> Params:
        return {n: jax.tree.map(lambda x, n=n: x[int(n)], stack[_STACK]) for n in layers}

    return _map_layers(unstack, gradient, trained)


def scan(
    layer: Callable[[Params, Array, Array], tuple[Array, Tree]],
    layers: Params,
    x: Array,
    checkpoint: Callable[[Callable], Callable],
) -> tuple[Array, Tree]:
    """Applies `layer(weights, x, index)` for each, and stacks what else it returns.

    `checkpoint` must not keep the weights, which the backward pass then takes anew.
    """
    each = _in_order(layers)

    def turn(x: Array, item: tuple[Array, Params]) -> tuple[Array, Tree]:
        index, trained = item
        picks = [functools.partial(lambda weights: weights, weights) for weights in each]
        weights = flatten_dict(jax.lax.switch(index, picks))
        for path, stand_in in flatten_dict(trained).items():
            weights[path] = _with_tangent_of(weights[path], stand_in)
        return layer(unflatten_dict(weights), x, index)

    return jax.lax.scan(checkpoint(turn), x, (jnp.arange(len(each)), layers.get(_STACK, {})))


@jax.custom_jvp
def _with_tangent_of(value: Array, other: Array) -> Array:
    return value


_with_tangent_of.defjvp(lambda values, tangents: (values[0], tangents[1]))


def _in_order(layers: Params) -> list[Params]:
    return [layers[name] for name in sorted(layers.keys() - {_STACK}, key=int)]


def _map_layers(change: Callable[..., Params], tree: Tree, *others: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    deeper = functools.partial(_map_layers, change)
    return {
        name: (change if name == "layers" else deeper)(x, *(other[name] for other in others))
        for name, x in tree.items()
    }
