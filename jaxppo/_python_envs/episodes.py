"""The episodes of Python envs: their true returns and lengths, and their last steps' `info`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxppo._python_envs.infos import Columns, numbers

_COUNTERS = {"return_queue": "episode_lengths", "get_episode_rewards": "rewards"}
_TOTALS = ("r", "l", "t")
_STEPS_AT_ONCE = 64  # Summing at every step would cost 1% of a run.


class EpisodeEnd(NamedTuple):
    """What an env reported at an episode's last step."""

    info: dict[str, float]
    totals: tuple[float, int] | None = None
    """The return and length by the env's own count, which wrappers around it do not change."""

    @classmethod
    def of(cls, info: Any) -> "EpisodeEnd":
        if not isinstance(info, Mapping):
            return cls({})
        recorded = info.get("episode")
        found = dict(numbers(recorded)) if isinstance(recorded, Mapping) else {}
        if not ("r" in found and "l" in found):
            return cls(dict(numbers(info)))
        rest = {name: x for name, x in info.items() if name != "episode"}
        others = {name: x for name, x in found.items() if name not in _TOTALS}
        return cls(others | dict(numbers(rest)), (found["r"], int(found["l"])))


class Outcome(NamedTuple):
    """What followed from one action in each env."""

    next_observation: Any
    """The true one, which at an episode's end is not the one in the next `PolicyInput`."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    mask: np.ndarray
    """False where the action was ignored: in an env that was being reset, or for an absent agent.

    Such an agent's reward and flags belong to its last action.
    """
    endings: Mapping[int, EpisodeEnd | None] | None = None
    """The episodes that are over, by their env's first row. None: those that the flags end.

    A lost life is not among them, and one that staggering has truncated has None.
    """
    info: Columns = {}  # noqa: RUF012 (a Mapping is not edited)
    """The numbers that `gather_info` asked for; never those of a reset."""


class Episode(NamedTuple):
    row: int
    total_reward: float
    length: int
    info: dict[str, float]


class EpisodeTracker:
    """Sums the returns and lengths of a batch of envs' episodes, from a reset on."""

    def __init__(self, count: int) -> None:
        self._returns, self._lengths = np.zeros(count), np.zeros(count, int)
        self._pending: list[Outcome] = []

    def so_far(self, row: int, agents: int = 1) -> tuple[float, int]:
        """Returns an env's return and length since its last episode."""
        self._add_pending()
        returns, lengths = self._returns[row : row + agents], self._lengths[row : row + agents]
        return float(returns.sum() / max(np.count_nonzero(lengths), 1)), int(lengths.max())

    def add(self, outcome: Outcome) -> list[Episode]:
        """Returns the episodes that this step finished."""
        self._pending.append(outcome)
        if len(self._pending) == _STEPS_AT_ONCE:
            self._add_pending()
        endings = outcome.endings
        if endings is None:
            rows = np.flatnonzero(outcome.terminated | outcome.truncated).tolist()
            endings = dict.fromkeys(rows, EpisodeEnd({}))
        finished = []
        for row, ending in endings.items():
            own = self.so_far(row)
            if ending is not None:
                finished.append(Episode(row, *(ending.totals or own), ending.info))
            self._returns[row] = self._lengths[row] = 0
        return finished

    def _add_pending(self) -> None:
        if self._pending:
            acted = np.array([outcome.mask for outcome in self._pending])
            rewards = np.array([outcome.reward for outcome in self._pending])
            self._returns += rewards.sum(0, float, where=acted)
            self._lengths += acted.sum(0)
            self._pending.clear()


class FirstEpisodes:
    """Counts down to the step at which each env's first episode is truncated."""

    def __init__(self, lengths: Sequence[int] = ()) -> None:
        self._left = np.array(lengths, int)
        self.pending = bool(self._left.any())

    def truncate(self, ended: np.ndarray) -> np.ndarray:
        """Counts a step in which some envs `ended`, and returns the others that must end now."""
        if not self.pending:
            return np.zeros_like(ended)
        due = (self._left == 1) & ~ended
        self._left = np.where(ended, 0, np.maximum(self._left - 1, 0))
        self.pending = bool(self._left.any())
        return due


def episode_counter_of(has_attribute: Callable[[str], bool]) -> str | None:
    """Names an attribute of an env's `RecordEpisodeStatistics` or `Monitor`, if it has one.

    It is 0 or empty after a true reset. If it is not, only a wrapper ended, as for a lost life.
    """
    return next((counter for marker, counter in _COUNTERS.items() if has_attribute(marker)), None)
