"""Finds the keys of an observation on which a policy's actions depend."""

from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxppo.networks._observations import blank
from jaxppo.networks._policy import ActorCritic
from jaxppo.types import Array, Tree, Variables


def keys_for_acting(policy: ActorCritic, variables: Variables, masked: bool) -> set[str]:
    """Returns the keys of a Dict observation that reach an action, at once or through the memory.

    It reads the traced program, since an overridden `read_out` may give the actor anything.
    """
    mask = np.ones((1, policy.action_head.mask_size), bool) if masked else None

    def act(memory: Tree, observation: Tree, key: Array) -> tuple[Tree, Tree]:
        likeliest, after = policy.act(variables, observation, memory, mask)
        return after, (likeliest, policy.act(variables, observation, memory, mask, key)[0])

    inputs = policy.blank_memory(1), blank(policy.observation_space, 1), jax.random.key(0)
    program = jax.make_jaxpr(act)(*inputs).jaxpr
    size = len(jax.tree.leaves(inputs[0]))
    remembered = [False] * size
    while True:
        wanted = remembered + [True] * (len(program.outvars) - size)
        used = partial_eval.dce_jaxpr(program, wanted)[1]
        if used[:size] == remembered:
            break
        remembered = used[:size]
    structure: Any = jax.tree.structure(inputs)
    return {key for key, x in structure.unflatten(used)[1].items() if any(jax.tree.leaves(x))}
