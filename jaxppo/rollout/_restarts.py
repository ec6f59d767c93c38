"""Resets each env whose episode has ended, and computes few resets that are not used.

Random draws inside a loop are slow, so an env with a small state has a reset drawn in advance for
every step. In a larger env, a row's n-th end in a rollout takes the row's n-th key. Its reset is
then the same whether it is drawn on demand, which takes a loop that the data decide, or in advance
into a small reset pool, which takes none. An env's own `restart` is computed for all rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxppo._backends import backend, control_flow
from jaxppo.envs import Env, reset_batch, restart_batch, restarts, traced
from jaxppo.types import Array, Tree

_MOST_NUMBERS_OF_SMALL_ENV = 64
_STEPS_PER_POOLED_RESET = 16
_SMALLEST_POOL = 2
_BYTES_FOR_POOL = 1 << 30
_TURNS_TO_RESET_ALL = 8


def is_small(envs: Tree) -> bool:
    numbers = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(envs))
    return numbers <= _MOST_NUMBERS_OF_SMALL_ENV


def restarter(env: Env, start: Tree, keys: Array, pool_size: int | None) -> Callable[..., Tree]:
    """Returns a function that gives a new state and observation to the envs that have ended.

    `keys` is `[time, rows]`. A row may end only `pool_size` times.
    """
    own, small = restarts(env), is_small(start)
    draw, drawn = jax.vmap(functools.partial(reset_batch, env)), None
    if not own and (small or pool_size):
        drawn = draw(keys if small else keys[:pool_size])

    def restart(envs: Tree, ended: Array, step: Array, earlier_ends: Array) -> Tree:
        if own:
            return _by_the_env(env, envs, ended, keys[step])
        if small:
            take = functools.partial(jax.lax.dynamic_index_in_dim, index=step, keepdims=False)
            chosen = jax.tree.map(take, drawn)
        elif pool_size:
            place = earlier_ends, jnp.arange(len(ended))
            chosen = jax.tree.map(lambda x: x.at[place].get(mode="clip"), drawn)
        else:
            return _on_demand(env, keys, envs, ended, earlier_ends)
        return jax.vmap(control_flow.select)(ended, chosen, envs)

    return restart


def _by_the_env(env: Env, envs: Tree, ended: Array, keys: Array) -> Tree:
    restart = functools.partial(restart_batch, env, envs, ended, keys)
    if backend.branches_on_host():
        return restart()
    return jax.lax.cond(ended.any(), restart, lambda: envs)


def _on_demand(env: Env, keys: Array, envs: Tree, ended: Array, earlier_ends: Array) -> Tree:
    count = len(ended)

    def reset_some(carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        envs, waiting = carry
        # Unused indices point past the last row, so nothing is written for them.
        (rows,) = jnp.nonzero(waiting, size=-(-count // _TURNS_TO_RESET_ALL), fill_value=count)
        real = jnp.minimum(rows, count - 1)
        starts = reset_batch(env, keys[earlier_ends[real], real])
        return jax.tree.map(
            lambda x, new: x.at[rows].set(new, mode="drop"), (envs, waiting), (starts, False)
        )

    return jax.lax.while_loop(lambda carry: carry[1].any(), reset_some, (envs, ended))[0]


@dataclasses.dataclass(frozen=True)
class ResetPool:
    """How many resets to draw in advance for each row of an env with a large state."""

    count: int
    time: int
    """The rollout's length, which is always enough."""
    bytes_each: int
    """The size of one reset for each row of a device."""
    observation_bytes: int
    """The size of a device's rollout. One that holds that many images can hold as many again."""

    @classmethod
    def first(cls, env: Env, rows: int, time: int) -> "ResetPool | None":
        """Returns the first pool for one device's rows, or None if none is needed or fits."""
        env = traced(env)
        envs = jax.eval_shape(lambda: reset_batch(env, jax.random.split(jax.random.key(0), rows)))
        if is_small(envs) or restarts(env):
            return None
        none = cls(0, time, _bytes(envs), time * _bytes(envs[1]))
        return none._up_to(max(_SMALLEST_POOL, time // _STEPS_PER_POOLED_RESET), needed=1, runs=1)

    def grown(self, needed: int, runs: int) -> "ResetPool | None":
        """Returns a larger pool for one of a device's `runs`, with room: growth compiles again."""
        return self._up_to(2 * needed, needed, runs)

    def _up_to(self, wanted: int, needed: int, runs: int) -> "ResetPool | None":
        room = _BYTES_FOR_POOL // runs + self.observation_bytes
        count = min(wanted, self.time, room // self.bytes_each)
        return dataclasses.replace(self, count=count) if count >= needed else None


def _bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
