"""A rollout of JAX envs as one scan."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo._backends import backend
from jaxppo.envs import Env, observed_like, reset_batch, step_batch
from jaxppo.rollout._restarts import is_small, restarter
from jaxppo.types import Array, Tree


class Envs(NamedTuple):
    """A batch of envs between two steps. Every array is `[rows, ...]`."""

    state: Tree
    observation: Tree


class Steps(NamedTuple):
    """What happened in a rollout. Every array is `[rows, time, ...]`."""

    observation: Tree
    action: Tree
    reward: Array
    next_observation: Tree
    """The true one, which at an episode's end is not the next step's `observation`."""
    terminated: Array
    truncated: Array
    info: dict[str, Array]
    extras: Tree
    """Whatever `act` returned beside the action."""


def reset(env: Env, key: Array, rows: int) -> Envs:
    """Starts `rows` envs."""
    return Envs(*reset_batch(env, jax.random.split(key, rows)))


def scan(
    env: Env, act: Callable[[Tree, Array], tuple[Tree, Tree]], envs: Envs, key: Array, time: int
) -> tuple[Envs, Steps]:
    """Takes `time` steps in each env, and starts a new episode wherever one ends.

    Args:
        env: a JAX env.
        act: maps a batch of observations and a key to the actions, `[rows, ...]`, and to any
            pytree of `[rows, ...]` arrays to keep, such as log-probs.
        envs: from `reset`, or from the rollout before.
        key: the randomness of actions, steps and resets.
        time: the number of steps.
    """
    rows = len(jax.tree.leaves(envs.observation)[0])
    envs, _, steps = scan_with_memory(
        env,
        lambda observation, _, key: (*act(observation, key), None),
        envs,
        None,
        *split_keys(key, time, rows),
    )
    return envs, steps


def split_keys(key: Array, time: int, rows: int) -> tuple[Array, Array]:
    """Returns a key for each step's actions, and the envs' keys for `scan_with_memory`."""
    act_key, env_key = jax.random.split(key)
    return jax.random.split(act_key, time), jax.random.split(env_key, (time, rows, 2))


def scan_with_memory(
    env: Env,
    act: Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Tree]],
    envs: Envs,
    memory: Tree,
    noise: Tree,
    keys: Array,
    pool_size: int | None = None,
) -> tuple[Envs, Tree, Steps]:
    """Rolls out as `scan` does, for `act(observation, memory, noise) -> action, extras, memory`.

    `noise` is `[time, ...]`, and `keys`, for steps and resets, is `[time, rows, 2]`. `restarter`
    explains `pool_size`.
    """
    restart = restarter(env, envs, keys[..., 1], pool_size)

    def one_step(carry: Tree, inputs: Tree) -> tuple[Tree, Steps]:
        (state, observation), memory, index, earlier_ends = carry
        noise, step_keys = inputs
        action, extras, memory = act(observation, memory, noise)
        step = step_batch(env, state, action, step_keys)
        ended = jnp.logical_or(step.terminated, step.truncated)
        shown = observed_like(step.observation, observation, env)
        after = Envs(*restart((step.state, shown), ended, index, earlier_ends))
        ends = step.terminated, step.truncated
        record = Steps(observation, action, step.reward, shown, *ends, step.info, extras)  # type: ignore[arg-type]
        return (after, masked.zero_out(memory, ~ended), index + 1, earlier_ends + ended), record

    start: Tree = envs, memory, 0, jnp.zeros(keys.shape[1], jnp.int32)
    # A large env's step has many kernels of its own, and copies of it would be slow to compile.
    unroll = backend.unroll() if is_small(envs) else 1
    (envs, memory, *_), steps = jax.lax.scan(one_step, start, (noise, keys[..., 0]), unroll=unroll)
    return envs, memory, jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
