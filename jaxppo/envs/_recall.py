"""A task that only a policy with memory can solve."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo.envs._protocol import Step
from jaxppo.types import Array


class RecallState(NamedTuple):
    cue: Array
    time: Array


@dataclasses.dataclass(frozen=True)
class Recall(Checked):
    """Recall-v0: see a cue, wait, and name it when asked, for a reward of 1.

    The observation has a flag for each cue, shown on the first step alone, and one for the
    question. Without memory, the expected return is `1 / cues` whatever the policy does.
    """

    cues: int = setting(4, "How many cues there are, and so how many actions.", POSITIVE)
    delay: int = setting(10, "Steps from the cue to the question.", POSITIVE)

    @property
    def observation_space(self) -> spaces.Space:
        return spaces.Box(0, 1, (self.cues + 1,), np.float32)

    @property
    def action_space(self) -> spaces.Space:
        return spaces.Discrete(self.cues)

    def reset(self, key: Array) -> tuple[RecallState, Array]:
        state = RecallState(jax.random.randint(key, (), 0, self.cues), jnp.zeros((), jnp.int32))
        return state, self._observe(state)

    def step(self, state: RecallState, action: Array, key: Array) -> Step:
        asked = state.time == self.delay
        after = RecallState(state.cue, state.time + 1)
        return Step(after, self._observe(after), asked & (action == state.cue), asked, False)

    def _observe(self, state: RecallState) -> Array:
        shown = (jnp.arange(self.cues) == state.cue) & (state.time == 0)
        return jnp.append(shown, state.time == self.delay).astype(jnp.float32)
