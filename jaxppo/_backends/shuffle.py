"""Random permutations without a sort, which would take a fifth of a small run's time on a CPU."""

import jax
import jax.numpy as jnp

from jaxppo._backends import backend
from jaxppo.types import Array

# Two indices keep their distance only if they make the same choice in every round: 1 in 2^24.
_ROUNDS = 24


def permutations(key: Array, count: int, size: int) -> Array:
    """Returns `count` independent permutations of `range(size)`, `[count, size]`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012, arXiv:1208.1176). A round
    pairs each index with its mirror image about a random pivot, and a hash of the pair decides
    whether the two swap.
    """

    def one_round(index: Array, bits: Array) -> tuple[Array, None]:
        pivot, salt = bits
        partner = jnp.where(pivot >= index, pivot - index, pivot + size - index)
        mixed = (jnp.maximum(index, partner) ^ salt) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return jnp.where(mixed >> 31, partner, index), None

    bits = jax.random.bits(key, (_ROUNDS, 2, count, 1), jnp.uint32)
    identity = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    rounds = bits.at[:, 0].set(bits[:, 0] % size)
    # Written out, all rounds are one kernel on a GPU.
    shuffled, _ = jax.lax.scan(one_round, identity, rounds, unroll=not backend.on_cpu())
    return shuffled.astype(jnp.int32)
