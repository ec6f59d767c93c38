"""An output layer for each agent of a group, whose result is added to that of the shared layer.

Teammates then learn from each other's steps, and rivals can still act in opposite ways on one
observation.
"""

import jax
import jax.numpy as jnp

from jaxppo._backends.dense import dense
from jaxppo.types import Array, Tree

PER_AGENT = "agents"


def add(layer: Tree, agents: int) -> Tree:
    """Returns the layer with zeros for each agent, one after another along the outputs' axis."""
    outputs, features = layer["kernel"].shape
    shapes = {"kernel": (agents * outputs, features), "bias": (agents * outputs,)}
    return layer | {PER_AGENT: {name: jnp.zeros(x, jnp.float32) for name, x in shapes.items()}}


def select(layer: Tree, agent: Array | int) -> Tree:
    """Returns one agent's plain layer or, given an agent for each row, a layer for `outputs`."""
    if not isinstance(agent, int):
        return layer | {"agent_ids": agent.ravel()}
    own = {name: layer[name] + x[agent] for name, x in _by_agent(layer).items()}
    return {name: x for name, x in layer.items() if name != PER_AGENT} | own


def outputs(layer: Tree, features: Array) -> Array:
    """Applies to each row its agent's own layer."""
    agent, own = layer["agent_ids"], _by_agent(layer)
    agents, size, width = own["kernel"].shape
    if agents > width:  # A row's own weights then take less room than all agents' outputs.
        own = {name: x.at[agent].get(mode="clip") for name, x in own.items()}
        return (own["kernel"] * features[:, None]).sum(-1) + own["bias"]
    every = dense(features, layer[PER_AGENT]["kernel"].T, layer[PER_AGENT]["bias"]).reshape(
        -1, agents, size
    )
    return every.sum(1, where=jax.nn.one_hot(agent, agents, dtype=bool)[..., None])


def _by_agent(layer: Tree) -> dict[str, Array]:
    return {name: x.reshape(-1, *layer[name].shape) for name, x in layer[PER_AGENT].items()}
