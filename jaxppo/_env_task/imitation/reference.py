"""A collector that also scores each action under the policy that the run started with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo._devices import programs
from jaxppo.networks import MASK_KEY, ActorCritic
from jaxppo.types import Array, Collector, Metrics, Trajectory, Tree, Variables


class ReferenceState(NamedTuple):
    inner: Tree
    reference: Variables
    """Carried here, so that a resumed run has it without imitating again."""
    memory: Tree


@dataclasses.dataclass(frozen=True)
class WithReference:
    inner: Collector
    policy: ActorCritic
    rows: int

    @property
    def traceable(self) -> bool:
        return self.inner.traceable

    @functools.cached_property
    def _score(self) -> Callable[..., tuple[Tree, Array]]:
        jit: Any = jax.jit if self.traceable else programs.Shared
        return jit(functools.partial(_score, self.policy))

    def init(self, variables: Variables, key: Array) -> ReferenceState:
        reference = jax.tree.map(jnp.copy, Variables(variables.params, variables.stats))
        return ReferenceState(
            self.inner.init(variables, key), reference, self.policy.blank_memory(self.rows)
        )

    def collect(
        self, variables: Variables, state: ReferenceState, key: Array
    ) -> tuple[ReferenceState, Trajectory, Metrics]:
        inner, rows, metrics = self.inner.collect(variables, state.inner, key)
        memory, log_prob = self._score(state.reference, state.memory, rows)
        rows = rows.replace(extras=rows.extras | {"reference_log_prob": log_prob})
        return ReferenceState(inner, state.reference, memory), rows, metrics


def _score(
    policy: ActorCritic, reference: Variables, memory: Tree, rows: Trajectory
) -> tuple[Tree, Array]:
    if policy.independent_steps:
        return None, policy.evaluate(reference, rows).log_prob

    def step(memory: Tree, now: Trajectory) -> tuple[Tree, Array]:
        decision = policy.decide(reference, now.observation, memory, now.extras.get(MASK_KEY))
        continues = now.mask & ~now.terminated & ~now.truncated
        return masked.zero_out(decision.memory, continues), decision.distribution.log_prob(
            now.action
        )

    # A resumed run resets its host envs, which shows as a blank memory in the trained policy.
    memory = masked.zero_out(memory, jax.tree.leaves(rows.context)[0].any(-1))
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), rows.replace(context=None))
    memory, log_prob = jax.lax.scan(step, memory, by_time)
    return memory, log_prob.T
