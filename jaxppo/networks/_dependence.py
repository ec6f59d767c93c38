"""Finds the inputs on which a policy's actions depend, by dead-code elimination."""

from collections.abc import Callable

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxppo.networks._observations import blank
from jaxppo.networks._policy import ActorCritic
from jaxppo.types import Array, Tree, Variables


def keys_for_acting(policy: ActorCritic, variables: Variables, masked: bool) -> set[str]:
    """Returns the keys of a Dict observation that reach an action, directly or through the memory.

    It reads the traced program, since an overridden `read_out` may give the actor anything.
    """
    mask = np.ones((1, policy.action_head.mask_size), bool) if masked else None

    def act(memory: Tree, observation: Tree, key: Array) -> tuple[Tree, Tree]:
        likeliest, after = policy.act(variables, observation, memory, mask)
        return (likeliest, policy.act(variables, observation, memory, mask, key)[0]), after

    inputs = policy.blank_memory(1), blank(policy.observation_space, 1), jax.random.key(0)
    return {key for key, x in used_inputs(act, *inputs)[1].items() if any(jax.tree.leaves(x))}


def used_inputs(step: Callable[..., tuple[Tree, Tree]], memory: Tree, *inputs: Tree) -> Tree:
    """Returns `(memory, *inputs)` with True for each array that can reach an action, at any step.

    `step` takes those, and returns an action and the next memory.
    """
    program, size = jax.make_jaxpr(step)(memory, *inputs).jaxpr, len(jax.tree.leaves(memory))
    actions, needed = [True] * (len(program.outvars) - size), [False] * size
    while (used := partial_eval.dce_jaxpr(program, actions + needed)[1])[:size] != needed:
        needed = used[:size]
    return jax.tree.unflatten(jax.tree.structure((memory, *inputs)), used)
