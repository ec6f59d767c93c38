"""The Python loop that plays episodes: for scores, demonstrations, videos and dialogue reports."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np

from jaxppo._python_envs.batch import PythonEnvs, View
from jaxppo._python_envs.episodes import Outcome
from jaxppo._python_envs.spaces import as_actions

Actor: TypeAlias = Callable[[View, Any, np.ndarray], tuple[Any, Any]]
"""Maps a view, its memory or at first None, and the rows that ended, to actions and a memory."""


class Transition(NamedTuple):
    view: View
    action: Any
    """As the actor gave it."""
    outcome: Outcome
    ended: np.ndarray
    """True where the next view does not follow on. As in training, a lost life counts."""


def transitions(
    envs: PythonEnvs, act: Actor, action_space: gymnasium.Space, seeds: Sequence[int]
) -> Iterator[Transition]:
    """Resets the envs, and steps them for as long as it is asked. The space is the actor's."""
    view, memory, ended = envs.reset(seeds), None, np.zeros(envs.count, bool)
    while True:
        action, memory = act(view, memory, ended)
        after, outcome = envs.step(as_actions(action_space, action))
        ended = outcome.terminated | outcome.truncated
        if not envs.agent_spec:  # An absent agent may come back.
            ended |= ~outcome.mask
        yield Transition(view, action, outcome, ended)
        view = after
