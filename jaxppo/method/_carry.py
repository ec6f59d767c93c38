"""Holds what a user's code hands on between iterations to the form that it started with."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxppo.types import Array, Tree


def like(what: str, new: Tree, old: Tree) -> Tree:
    """Gives `new` the types of `old`, as a loop's carry needs, or says how they differ."""
    forms = [jax.tree.structure(x) for x in (new, old)]
    if forms[0] != forms[1]:  # type: ignore[operator]
        raise ValueError(f"{what} has the form {forms[0]}, but must keep its first, {forms[1]}.")

    def convert(path: Any, x: Any, first: Array) -> Array:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        is_float = [jnp.issubdtype(y.dtype, jnp.floating) for y in (x, first)]
        if x.shape != first.shape or is_float[0] > is_float[1]:
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"{what} has {x.dtype}{list(x.shape)}{where}, but must keep its first shape and "
                f"type, {first.dtype}{list(first.shape)}. Start a float as 0.0, not 0."
            )
        return x if x.dtype == first.dtype and not x.weak_type else x.astype(first.dtype)

    return jax.tree.map_with_path(convert, new, old)
