"""Computes the metrics of played dialogues, with confidence intervals."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxppo.dialogue._dynamics import Dynamics
from jaxppo.dialogue._goals import NO_SUBGOAL, TEST_GOALS, Subgoals
from jaxppo.dialogue._play import PlayedDialogues
from jaxppo.dialogue._user import Annoyance, wants_booking

_Z = 1.959964
_RESAMPLES = 1000
_LEFT_BECAUSE = {
    Annoyance.UNHELPFUL: "lost patience: no progress",
    Annoyance.SILENCE: "lost patience: silence",
    Annoyance.NEEDLESS: "lost patience: needless acts",
    Annoyance.WRONG_BOOKING: "lost patience: wrong bookings",
    Annoyance.WRONG_NOOFFER: "lost patience: wrongly told of no match",
    Annoyance.WRONG_OFFER: "lost patience: wrong offers",
    Annoyance.FLOOD: "lost patience: too many acts",
}


class OutcomeCounts(NamedTuple):
    """Counts of `[dialogues, subgoals]`, or `[dialogues]` once summed."""

    present: np.ndarray
    met: np.ndarray
    satisfied: np.ndarray
    bookings_wanted: np.ndarray
    bookings_right: np.ndarray
    requested: np.ndarray
    answered: np.ndarray
    unwanted: np.ndarray
    turns: np.ndarray
    acts: np.ndarray

    def summed(self, chosen: np.ndarray) -> "OutcomeCounts":
        """Sums over the chosen subgoals. A dialogue succeeds or completes only if all those do."""
        sums = OutcomeCounts(*((x * chosen).sum(1) for x in self))
        present = sums.present > 0
        whole = {n: present & (getattr(sums, n) == sums.present) for n in ("met", "satisfied")}
        return sums._replace(present=present, **whole)


def count(dynamics: Dynamics, played: PlayedDialogues) -> OutcomeCounts:
    goals, turns = dynamics.goals.test, played.turns
    subgoals = Subgoals(*(table[goals] for table in dynamics.goals.subgoals))
    present, times = goals != NO_SUBGOAL, np.arange(turns.stage.shape[1])
    live = times < played.lengths[:, None]
    during = live[:, None] & (turns.stage[:, None] == np.arange(goals.shape[1])[:, None])
    last = np.arange(len(goals))[:, None], (during * times).max(2)
    reached = during.any(2)
    told = (during[..., None] & turns.said.acts.inform[:, None]).any(2)
    return OutcomeCounts(
        present=present,
        met=reached & turns.met[last],
        satisfied=reached & turns.satisfied[last],
        bookings_wanted=present & np.asarray(wants_booking(dynamics.layout, subgoals)),
        bookings_right=reached & turns.booked[last],
        requested=present * subgoals.requests.sum(2),
        answered=reached * turns.answered[last].sum(2),
        unwanted=(told & ~subgoals.requests).sum(2),
        turns=during.sum(2),
        acts=(during * turns.act_count[:, None]).sum(2),
    )


def measure(c: OutcomeCounts) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Returns the measures and their 95% intervals. One with nothing to measure is NaN."""
    fractions = {
        "success_rate": (c.met, c.present),
        "completion": (c.satisfied, c.present),
        "book_rate": (c.bookings_right, c.bookings_wanted),
        "inform_precision": (c.answered, c.answered + c.unwanted),
        "inform_recall": (c.answered, c.requested),
        "inform_f1": (2 * c.answered, c.answered + c.unwanted + c.requested),
        "turns": (c.turns, c.present),
        "acts_per_turn": (c.acts, c.turns),
    }
    values, intervals = {}, {}
    for name, (numerator, denominator) in fractions.items():
        if not denominator.any():
            values[name], intervals[name] = math.nan, (math.nan, math.nan)
            continue
        values[name] = float(numerator.sum() / denominator.sum())
        # The bootstrap's interval has no width at a rate of 0 or 1.
        at_bound = values[name] in (0, 1) and name not in ("turns", "acts_per_turn")
        if at_bound or name in ("success_rate", "completion"):
            intervals[name] = wilson(values[name], int(np.count_nonzero(denominator)))
        else:
            intervals[name] = bootstrap(numerator, denominator)
    return values, intervals


def wilson(rate: float, trials: int) -> tuple[float, float]:
    shrink = _Z**2 / trials
    centre = (rate + shrink / 2) / (1 + shrink)
    radius = _Z * math.sqrt((rate * (1 - rate) + shrink / 4) / trials) / (1 + shrink)
    return min(max(centre - radius, 0.0), rate), max(min(centre + radius, 1.0), rate)


def bootstrap(numerator: np.ndarray, denominator: np.ndarray) -> tuple[float, float]:
    """Returns the 95% interval of a ratio of sums. It resamples whole dialogues: acts correlate."""
    sums = _resamples() @ np.column_stack([numerator, denominator]).astype(float)
    sums = sums[sums[:, 1] > 0]
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return float(low), float(high)


@functools.cache
def _resamples() -> np.ndarray:
    shares = np.full(TEST_GOALS, 1 / TEST_GOALS)
    return np.random.RandomState(0).multinomial(TEST_GOALS, shares, _RESAMPLES).astype(float)


def causes(played: PlayedDialogues, counts: OutcomeCounts) -> list[str | None]:
    """Names why each dialogue failed: the first thing that went wrong beyond repair."""
    found: list[str | None] = []
    for row, length in enumerate(played.lengths):
        if played.turns.success[row, length - 1]:
            found.append(None)
        elif (counts.satisfied[row] & ~counts.met[row]).any():
            found.append("a wrong booking went unnoticed")
        elif played.turns.out_of_patience[row, length - 1]:
            annoyances = [x for x in played.turns.annoyance[row, :length].tolist() if x]
            found.append(_LEFT_BECAUSE[max(reversed(annoyances), key=annoyances.count)])
        else:
            found.append("ran out of turns")
    return found
