"""Orthogonal initial weights (Saxe et al. 2014, arXiv:1312.6120)."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxppo.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class Orthogonal:
    """Stands for a kernel in a tree of parameters, until `draw` makes it. Outputs come last."""

    shape: tuple[int, ...]
    gain: float


def draw(params: Tree, key: Array) -> Tree:
    """Makes all kernels from one sample: a sample for each takes a second longer to compile."""
    leaves, structure = jax.tree.flatten(params)
    sizes = [math.prod(x.shape) if isinstance(x, Orthogonal) else 0 for x in leaves]
    parts = jax.lax.split(jax.random.normal(key, (sum(sizes),), jnp.float32), sizes)
    made = [
        _make(x, p) if isinstance(x, Orthogonal) else x for x, p in zip(leaves, parts, strict=True)
    ]
    return jax.tree.unflatten(structure, made)


def as_zeros(params: Tree) -> Tree:
    """Gives `draw`'s shapes, and is quicker to trace."""
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, jnp.float32) if isinstance(x, Orthogonal) else x, params
    )


def _make(kernel: Orthogonal, normal: Array) -> Array:
    inputs, outputs = math.prod(kernel.shape[:-1]), kernel.shape[-1]
    q, r = jnp.linalg.qr(normal.reshape(max(inputs, outputs), -1))
    # With these signs, every orthogonal matrix is as likely as any other.
    q = q * jnp.where(jnp.diag(r) < 0, -kernel.gain, kernel.gain)
    return (q.T if inputs < outputs else q).reshape(kernel.shape)
