"""What the analyzer returns, as objects, text and JSON."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxppo._utils.messages import printable
from jaxppo.dialogue import _measures
from jaxppo.dialogue._play import PlayedDialogues
from jaxppo.dialogue._simulator import Simulator
from jaxppo.dialogue._transcripts import Dialogue, transcribe

SAMPLES = 2
_MAX_CAUSES_SHOWN = 5
_LABELS = {
    "success_rate": "success",
    "completion": "complete",
    "book_rate": "book",
    "inform_precision": "precision",
    "inform_recall": "recall",
    "inform_f1": "F1",
    "turns": "turns",
    "acts_per_turn": "acts/turn",
}


@dataclasses.dataclass(frozen=True)
class Measures:
    """A policy's scores on the test goals. One with nothing to measure is NaN."""

    goals: int
    success_rate: float
    completion: float
    book_rate: float
    inform_precision: float
    inform_recall: float
    inform_f1: float
    turns: float
    acts_per_turn: float
    intervals: dict[str, tuple[float, float]] = dataclasses.field(repr=False)
    """The 95% interval of each."""

    def to_dict(self) -> dict[str, Any]:
        """Returns data for `json.dumps`, with None for NaN."""
        values = {name: _or_none(getattr(self, name)) for name in ("goals", *_LABELS)}
        return values | {"intervals": {n: [*map(_or_none, x)] for n, x in self.intervals.items()}}


@dataclasses.dataclass(frozen=True)
class Report(Measures):
    """How a policy did on the test goals. Print it, or read its fields."""

    domains: dict[str, Measures] = dataclasses.field(repr=False)
    """Each domain alone, over the dialogues that reached it."""
    failures: dict[str, int] = dataclasses.field(repr=False)
    """How many dialogues failed of each cause, commonest first."""
    simulator: Simulator = dataclasses.field(repr=False)
    _played: PlayedDialogues = dataclasses.field(repr=False, compare=False)
    _causes: list[str | None] = dataclasses.field(repr=False)

    @functools.cached_property
    def dialogues(self) -> list[Dialogue]:
        """One for each goal, in the same order for every policy."""
        return [self._dialogue(row) for row in range(self.goals)]

    def samples(self, count: int = SAMPLES) -> list[Dialogue]:
        """Returns the first successes and failures, taken in turn."""
        if count < 0:
            raise ValueError(f"samples is {count}, but must be 0 or more.")
        kinds = [np.flatnonzero(self._successes == kind).tolist() for kind in (True, False)]
        rows = [row for pair in itertools.zip_longest(*kinds) for row in pair if row is not None]
        return [self._dialogue(row) for row in rows[:count]]

    def to_dict(self, samples: int = SAMPLES) -> dict[str, Any]:
        simulator = self.simulator
        settings = {n: getattr(simulator, n) for n in ("database", "error_rate", "patience")}
        return super().to_dict() | {
            "domains": {name: part.to_dict() for name, part in self.domains.items()},
            "failures": self.failures,
            "simulator": settings | {"max_turns": simulator.max_turns},
            "samples": [dataclasses.asdict(d) | {"text": str(d)} for d in self.samples(samples)],
        }

    def text(self, samples: int = SAMPLES) -> str:
        """Returns the report as it prints, with some transcripts."""
        overall = _table([[name, _with_interval(self, name)] for name in _LABELS])
        return "\n\n".join([_heading(self), overall, *self._details(samples)])

    def __str__(self) -> str:
        return self.text()

    def _details(self, samples: int) -> list[str]:
        header = ["domain", "goals", *_LABELS.values()]
        header[2] += " [95%]"
        rows = [
            [name, str(part.goals), _with_interval(part, "success_rate")]
            + [_number(getattr(part, measure), measure) for measure in list(_LABELS)[1:]]
            for name, part in self.domains.items()
        ]
        causes = [[cause, str(n)] for cause, n in self.failures.items()][:_MAX_CAUSES_SHOWN]
        failures = _table([["cause of failure", "dialogues"], *causes]) if causes else "no failures"
        return [_table([header, *rows]), failures, *map(str, self.samples(samples))]

    @property
    def _successes(self) -> np.ndarray:
        return np.array([cause is None for cause in self._causes])

    def _dialogue(self, row: int) -> Dialogue:
        return transcribe(self.simulator._dynamics, self._played, row, self._causes[row])


class Comparison(Mapping[str, Report]):
    """A report for each policy, by name. Print it to see them side by side."""

    def __init__(self, reports: dict[str, Report]) -> None:
        self._reports = reports

    def __getitem__(self, name: str) -> Report:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def gain(self, name: str, baseline: str) -> tuple[float, float, float]:
        """Returns one success rate less another, and the 95% interval's ends, paired by goal."""
        gains = self[name]._successes.astype(int) - self[baseline]._successes
        return float(gains.mean()), *_measures.bootstrap(gains, np.ones_like(gains))

    def to_dict(self, samples: int = 0) -> dict[str, Any]:
        """Returns each report for `json.dumps`, with its gain over the first."""
        first = next(iter(self))
        return {
            name: report.to_dict(samples) | {"gain_over_first": list(self.gain(name, first))}
            for name, report in self.items()
        }

    def text(self, samples: int = 0) -> str:
        """Returns the policies' measures side by side, as they print."""
        first, *others = self
        rows = [[n, *(_with_interval(report, n) for report in self.values())] for n in _LABELS]
        gains = ["{:+.3f} [{:+.3f}, {:+.3f}]".format(*self.gain(name, first)) for name in others]
        blocks = [_heading(self[first]), _table([["", *self], *rows, ["success gain", "", *gains]])]
        for name, report in self.items():
            blocks += [f"== {printable(name)} ==", *report._details(samples)]
        return "\n\n".join(blocks)

    def __str__(self) -> str:
        return self.text()


def make_report(simulator: Simulator, played: PlayedDialogues) -> Report:
    dynamics = simulator._dynamics
    counts = _measures.count(dynamics, played)

    def measured(chosen: np.ndarray) -> dict[str, Any]:
        together = counts.summed(chosen)
        values, intervals = _measures.measure(together)
        return {"goals": int(together.present.sum()), **values, "intervals": intervals}

    domain_of = dynamics.goals.subgoals.domain[dynamics.goals.test]
    causes = _measures.causes(played, counts)
    return Report(
        **measured(counts.present),
        domains={
            domain.name: Measures(**measured((domain_of == d) & (counts.turns > 0)))
            for d, domain in enumerate(dynamics.domains)
        },
        failures=dict(collections.Counter(filter(None, causes)).most_common()),
        simulator=simulator,
        _played=played,
        _causes=causes,
    )


def _heading(report: Report) -> str:
    where = printable(report.simulator.database or "the generated town")
    noise = f"error rate {report.simulator.error_rate:g}"
    return f"{report.goals:,} test goals on {where}, {noise}; 95% intervals in brackets"


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _number(value: float, measure: str) -> str:
    digits = 2 if measure in ("turns", "acts_per_turn") else 3
    return "-" if math.isnan(value) else f"{value:.{digits}f}"


def _with_interval(measures: Measures, name: str) -> str:
    value, low, high = (
        _number(x, name) for x in (getattr(measures, name), *measures.intervals[name])
    )
    return value if value == "-" else f"{value} [{low}, {high}]"


def _table(rows: list[list[str]]) -> str:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
