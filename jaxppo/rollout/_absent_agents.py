"""Completes the steps of agents that sit out for a while, as those that take turns do.

Such a step's reward and next observation are known only when its agent is back or has ended, which
may be in a later rollout. Until then its row shows the same observation, and is masked out. The
step is recorded in the slot that completes it, and the row's steps are moved together afterwards,
so that the learner sees an agent's own decisions one after another.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxppo._python_envs import Columns, Outcome, PolicyInput, columns
from jaxppo.rollout._trajectories import Choice
from jaxppo.types import Tree


class AbsentAgents:
    """The rows whose agents have acted, and have neither come back nor ended since."""

    def __init__(self, count: int) -> None:
        self._rows = np.zeros(count, bool)
        self._held: Any = None
        self._slots: list[np.ndarray] = []

    def complete_steps(
        self,
        view: PolicyInput,
        memory: Tree,
        choice: Choice,
        outcome: Outcome,
        after: PolicyInput,
        absent: Any,
    ) -> tuple[Choice, Outcome, PolicyInput, Tree]:
        """Returns a step's choice and outcome to record, and the next observation and memory."""
        before = self._rows
        if before.any():
            action, reward, info = self._held
            choice = choice._replace(action=_where(before, action, choice.action))
            outcome = outcome._replace(
                reward=outcome.reward + np.where(before, reward, np.float32(0)),
                mask=outcome.mask | before,
                info=_merged(before, info, outcome.info),
            )
        goes_on = outcome.mask & ~outcome.terminated & ~outcome.truncated
        self._rows = rows = goes_on & absent
        self._slots.append(rows)
        remembered = jax.tree.map(lambda x: np.where(goes_on[:, None], x, 0), choice.memory)
        if rows.any():
            self._held = choice.action, outcome.reward, outcome.info
            outcome = outcome._replace(mask=outcome.mask & ~rows)
            after, remembered = _where(rows, (view, memory), (after, remembered))
        return choice, outcome, after, remembered

    def close_gaps(self, steps: Tree, infos: Sequence[Columns]) -> tuple[Tree, Sequence[Columns]]:
        """Moves the slots spent waiting to the end of a rollout's arrays."""
        waited, self._slots = np.stack(self._slots, 1), []
        if not waited.any():
            return steps, infos
        rows, order = np.arange(len(waited)), np.argsort(waited, axis=1, kind="stable")
        views, choices, outcomes = jax.tree.map(lambda x: x[rows[:, None], order], steps)
        # A row's last step now has no successor beside it, so its value must be bootstrapped.
        is_last = np.arange(waited.shape[1]) == (~waited).sum(1, keepdims=True) - 1
        bootstrapped = is_last & waited.any(1, keepdims=True) & outcomes.mask & ~outcomes.terminated
        outcomes = outcomes._replace(truncated=outcomes.truncated | bootstrapped)
        missing = np.full(len(rows), np.nan)
        tables = {name: x[order.T, rows] for name, x in columns(infos, missing).items()}
        infos = [{name: x[time] for name, x in tables.items()} for time in range(len(infos))]
        return (views, choices, outcomes), infos


def _where(rows: np.ndarray, chosen: Tree, otherwise: Tree) -> Tree:
    def select(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(np.expand_dims(rows, tuple(range(1, x.ndim))), x, y)

    return jax.tree.map(select, chosen, otherwise)


def _merged(rows: np.ndarray, held: Columns, now: Columns) -> Columns:
    return {
        name: np.where(rows, held.get(name, np.nan), now.get(name, np.nan))
        for name in dict.fromkeys([*held, *now])
    }
