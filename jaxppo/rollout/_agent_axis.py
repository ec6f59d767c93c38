"""Turns the arrays of JAX envs that have many agents, `[envs, agents, ...]`, into rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxppo.envs import agent_spec_of, reward_of
from jaxppo.rollout._scan import Steps
from jaxppo.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class AgentAxis:
    """Moves between `[envs, agents]` and rows. For a single agent, every method is the identity."""

    agents: int | None

    @classmethod
    def of(cls, env: Any) -> "AgentAxis":
        agent_spec = agent_spec_of(env)
        return cls(len(agent_spec.agents) if agent_spec else None)

    @property
    def count(self) -> int:
        return self.agents or 1

    def to_rows(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree) if self.agents else tree

    def to_envs(self, tree: Tree) -> Tree:
        if not self.agents:
            return tree
        return jax.tree.map(lambda x: x.reshape(-1, self.agents, *x.shape[1:]), tree)

    def rows_of(self, steps: Steps) -> Steps:
        """Gives each agent its own reward, and its env's ends and info."""
        if not self.agents:
            return steps

        def own(x: Array) -> Array:
            return self.to_rows(x.swapaxes(1, 2))

        info = dict(steps.info)
        reward = jnp.stack([info.pop(reward_of(agent)) for agent in range(self.agents)], 2)
        by_agent = steps.observation, steps.action, reward, steps.next_observation
        by_env = steps.terminated, steps.truncated, info
        return Steps._make(
            [
                *jax.tree.map(own, by_agent),
                *jax.tree.map(lambda x: x.repeat(self.agents, 0), by_env),
                jax.tree.map(own, steps.extras),
            ]
        )
