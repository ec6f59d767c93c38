"""Shows a user's optimiser each layer's own matrices, and not the stacks that hold them."""

from typing import Any

import optax

from jaxppo._store.stack import restacked, unstacked
from jaxppo.types import Tree


def by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Muon, Adafactor, LAMB and masks for weight decay all depend on what a tensor is."""
    inner = optax.with_extra_args_support(optimizer)

    def update(gradient: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        if value_at := extra.get("value_fn"):
            extra["value_fn"] = lambda apart: value_at(restacked(gradient, apart))
        steps, state = inner.update(
            unstacked(gradient), state, unstacked(params), **unstacked(extra)
        )
        return restacked(gradient, steps), state

    return optax.GradientTransformationExtraArgs(lambda x: inner.init(unstacked(x)), update)
