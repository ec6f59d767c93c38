"""What `sweep` returns."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo._config.settings import Settings
from jaxppo._store.folder import RunFolder
from jaxppo._tools.load import load
from jaxppo._tools.sweeps.grid import label
from jaxppo._tools.sweeps.statistics import final_score, iqm_and_interval, mean_and_margin
from jaxppo._utils.messages import TrainingWarning, printable, suggest

_RETURNS, _LOSSES = ("eval/return", "episode/return"), ("eval/loss", "loss/total")
_FIGURES = "mean", "low", "high", "seeds", "iqm", "iqm_low", "iqm_high"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Member:
    """One run of a sweep. It is like a `Result`, and also has its values in the grid."""

    values: dict[str, Any]
    """The swept fields."""
    steps: int
    iterations: int
    finished: bool
    """False if it diverged, or a callback stopped it."""
    config: Settings = dataclasses.field(repr=False)
    """`train(member.config)` resumes this member alone."""
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    final_return: float | None = None
    """The mean over about the last 30 episodes of training. None if no episode has ended."""
    _labels: dict[str, str] = dataclasses.field(repr=False)
    _run_dir: Path = dataclasses.field(repr=False)
    _absolute_dir: Path = dataclasses.field(repr=False)
    _policy: Any = dataclasses.field(default=None, repr=False)

    @property
    def run_dir(self) -> Path:
        """Its folder. A member of a large sweep gets that now, if it has none yet."""
        RunFolder(self._absolute_dir)
        return self._run_dir

    @functools.cached_property
    def agent(self) -> Any:
        """Loaded on first use, so that a sweep does not hold every member's weights."""
        if self._policy:
            return load(self._absolute_dir, policy=self._policy)
        networks: Any = {x: getattr(self.config, x, None) for x in ("network", "critic_network")}
        return load(self._absolute_dir, **networks)


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    """One setting's final score over its seeds."""

    values: dict[str, Any]
    """The swept fields, apart from the seed."""
    metric: str
    mean: float
    low: float
    """With `high`, it bounds the mean's Student-t interval. Both are NaN for a single seed."""
    high: float
    seeds: int
    """How many seeds have a score."""
    scores: tuple[float, ...]
    """Each seed's, in the grid's order; NaN if it never logged the metric."""
    unfinished: int
    """How many seeds stopped before their budget. The score that they had by then counts."""
    iqm: float = math.nan
    """The interquartile mean: that of the middle half of the scores."""
    iqm_low: float = math.nan
    """With `iqm_high`, it bounds a bootstrap interval, which for a few seeds is too narrow."""
    iqm_high: float = math.nan


@dataclasses.dataclass(frozen=True, eq=False)
class SweepResult:
    """The members of a sweep. It can be indexed and iterated, and prints as its summary."""

    run_dir: Path
    members: tuple[Member, ...] = dataclasses.field(repr=False)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def __getitem__(self, index: int) -> Member:
        return self.members[index]

    def __str__(self) -> str:
        return self.text()

    def select(self, where: Mapping[str, Any] | None = None, /, **values: Any) -> list[Member]:
        """Returns the members with these values, as in `select(learning_rate=1e-3, seed=0)`."""
        found = list(self.members)
        for path, wanted in {**(where or {}), **values}.items():
            if path not in self[0].values:
                raise ValueError(f"{path} was not swept. {suggest(path, self[0].values)}")
            found = [m for m in found if m.values[path] is wanted or _matches(m, path, wanted)]
            if not found:
                known = ", ".join(dict.fromkeys(member._labels[path] for member in self))
                raise ValueError(f"No member has {path}={label(wanted)}. Choose from: {known}.")
        return found

    def summary(self, metric: str | None = None, confidence: float = 0.95) -> list[SummaryRow]:
        """Returns a row for each setting, in the grid's order.

        A seed's score is its last evaluation for an `eval/` metric, and otherwise its mean over
        the last tenth of the run. The default metric is `eval/return` if every member was
        evaluated, and `episode/return` if not; for supervised runs, `eval/loss` and `loss/total`.
        """
        self._warn_of_unequal_training()
        return self._rows(metric, confidence)

    def _rows(self, metric: str | None = None, confidence: float = 0.95) -> list[SummaryRow]:
        if not 0 < confidence < 1:
            raise ValueError(f"confidence is {confidence}, but must lie between 0 and 1.")
        if metric is None:
            has_returns = not any("train/passes" in member.history for member in self)
            evaluated, trained = _RETURNS if has_returns else _LOSSES
            metric = evaluated if all(evaluated in member.history for member in self) else trained
        if metric not in (known := {name for member in self for name in member.history}):
            raise ValueError(f"No member logged {metric!r}. {suggest(metric, known)}")
        rows = []
        for members in self._settings():
            scores = np.array([final_score(member.history, metric) for member in members])
            mean, margin = map(float, mean_and_margin(scores, confidence))
            values, seeds = without_seed(members[0].values), int(np.isfinite(scores).sum())
            low, high, each = mean - margin, mean + margin, tuple(scores.tolist())
            unfinished = sum(not member.finished for member in members)
            iqm = map(float, iqm_and_interval(scores, confidence))
            rows.append(SummaryRow(values, metric, mean, low, high, seeds, each, unfinished, *iqm))
        return rows

    def text(self, metric: str | None = None, confidence: float = 0.95) -> str:
        """Returns the summary as text."""
        rows = self._rows(metric, confidence)
        level = f"{confidence * 100:g}%"
        titles = "seeds", rows[0].metric, f"{level} interval", "IQM", f"{level} bootstrap"
        cells = [[*rows[0].values, *titles]]
        for members, row in zip(self._settings(), rows, strict=True):
            labels = without_seed(members[0]._labels).values()
            seeds = f"{row.seeds}" + f" ({row.unfinished} unfinished)" * bool(row.unfinished)
            mean, iqm = (row.mean, row.low, row.high), (row.iqm, row.iqm_low, row.iqm_high)
            cells.append([*labels, seeds, *_estimate(*mean), *_estimate(*iqm)])
        cells = [[printable(cell).replace("\n", r"\n") for cell in line] for line in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
        return "\n".join(filter(None, [*lines, self._unequal_training()]))

    def _unequal_training(self) -> str | None:
        """Returns a warning if an earlier call trained some members beyond the present budget."""
        finished = [member for member in self if member.finished]
        if len({m.iterations / m.config.planned_iterations for m in finished}) < 2:
            return None
        steps = [member.steps for member in finished]
        return (
            f"These scores are of members that trained for unequal times, from {min(steps):,} to "
            f"{max(steps):,} steps. Sweep again with the largest budget to level them."
        )

    def _warn_of_unequal_training(self) -> None:
        if message := self._unequal_training():
            warnings.warn(message, TrainingWarning, stacklevel=4)

    def _as_json(self) -> dict[str, Any]:
        def plain(x: float) -> float | None:
            return x if math.isfinite(x) else None

        rows = self._rows()
        entries = [
            {
                "labels": without_seed(members[0]._labels),
                **{name: plain(getattr(row, name)) for name in _FIGURES},
                "unfinished": row.unfinished,
                "steps": {member._run_dir.name: member.steps for member in members},
                "scores": {
                    m._run_dir.name: plain(x) for m, x in zip(members, row.scores, strict=True)
                },
            }
            for members, row in zip(self._settings(), rows, strict=True)
        ]
        return {"metric": rows[0].metric, "confidence": 0.95, "rows": entries}

    def _settings(self) -> list[list[Member]]:
        groups: dict[tuple[str, ...], list[Member]] = {}
        for member in self:
            groups.setdefault(tuple(without_seed(member._labels).values()), []).append(member)
        return list(groups.values())


def without_seed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in fields.items() if path != "seed"}


def _matches(member: Member, path: str, wanted: Any) -> bool:
    """Compares by label, so that a list equals a tuple, or by value, for one that was named."""
    if label(wanted) == member._labels[path]:
        return True
    value = member.values[path]
    return type(value) is type(wanted) and (value == wanted) is True


def _estimate(centre: float, low: float, high: float) -> tuple[str, str]:
    return _number(centre), "-" if math.isnan(low) else f"{_number(low)} to {_number(high)}"


def _number(x: float) -> str:
    return "-" if math.isnan(x) else f"{x:,.0f}" if abs(x) >= 1000 else f"{x:#.4g}"
