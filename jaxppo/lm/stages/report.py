"""Completions with their scores, and what is logged of them."""

import dataclasses
import json
import math
import numbers
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxppo.lm.data import Prompt
from jaxppo.lm.models import show
from jaxppo.lm.rewards import as_json_data
from jaxppo.types import Metrics

_Z = statistics.NormalDist().inv_cdf(0.975)
_MOST_GRADES = 3


class PassRate(NamedTuple):
    """pass@k: the chance that one of k completions is right, with its 95% interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.3f} ({self.low:.3f} to {self.high:.3f})"


def pass_at(k: int, right: np.ndarray) -> PassRate:
    """Estimates pass@k from `right`, bool `[prompts, samples]`.

    A prompt with `c` of `n` right has `1 - C(n - c, k) / C(n, k)` (Chen et al. 2021,
    arXiv:2107.03374). The interval is Wilson's over prompts, not completions, which are alike. It
    errs on the wide side, since a number from 0 to 1 varies no more than a coin with its mean.
    """
    prompts, samples = right.shape
    wrong, times = np.unique(samples - right.sum(axis=1), return_counts=True)
    misses = [math.comb(int(n), k) / math.comb(samples, k) for n in wrong]
    rate, pull = 1 - float(np.dot(misses, times)) / prompts, _Z**2 / prompts
    middle = (rate + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return PassRate(rate, max(min(middle - reach, rate), 0.0), min(max(middle + reach, rate), 1.0))


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Completions and how they fared. Each list and array has one entry for each completion."""

    prompts: list[Prompt]
    completions: list[str]
    """Of a conversation, the last reply."""
    returns: np.ndarray | None
    """The reward as it was given, before any penalty or scaling; None without a reward.

    It is NaN where no part of the reward applied.
    """
    parts: dict[str, np.ndarray]
    """Each part of the reward, before weighting, and NaN where it gave None."""
    kl: np.ndarray
    """The log-prob less the reference's, in nats. Its mean estimates the KL of a completion."""
    lengths: np.ndarray
    """The tokens that the model sampled, the stop token included."""
    finished: np.ndarray
    """Whether it ended by itself, and not at a limit."""
    truncated_prompts: np.ndarray
    """Whether the policy saw only the prompt's end."""
    truncated_reward_inputs: np.ndarray
    """Whether a reward model saw only the end of prompt and completion."""
    samples: int = 1
    """So many completions in turn have the same prompt."""
    messages: list[list[dict[str, Any]]] | None = None
    """With an env or tools, all that follow the prompt."""
    counts: dict[str, np.ndarray] | None = None
    """With an env or tools: turns, tool_calls, malformed_calls, failed_calls, timed_out_calls."""

    @property
    def mean_return(self) -> float | None:
        """The mean return of the completions that have one."""
        return None if self.returns is None else _mean(self.returns)

    @property
    def mean_kl(self) -> float:
        return float(self.kl.mean())

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    def pass_at(self, k: int = 1, part: str | None = None, threshold: float = 1.0) -> PassRate:
        """The chance that at least one of `k` completions is right, with a 95% interval.

        A completion is right if its return, or its score for one `part`, reaches `threshold`.
        One without that score is wrong, unless its whole prompt has none, which is left out.
        """
        if not (isinstance(k, numbers.Integral) and 1 <= k <= self.samples):
            raise ValueError(
                f"k is {k!r}, but must be from 1 to the {self.samples} completions that each "
                "prompt has. Evaluate with more samples."
            )
        if part is not None and part not in self.parts:
            raise ValueError(f"part is {part!r}, but the reward has only {list(self.parts)}.")
        scores = self.returns if part is None else self.parts[part]
        if scores is None or np.isnan(scores).all():
            raise ValueError("No completion has a score, so none can be right or wrong.")
        scores = scores.reshape(-1, self.samples)
        return pass_at(int(k), scores[~np.isnan(scores).all(axis=1)] >= np.float32(threshold))

    def __repr__(self) -> str:
        score = "" if self.returns is None else f"return {self.mean_return:.3f}, "
        counts = {
            "unfinished": ~self.finished,
            "with a cut prompt": self.truncated_prompts,
            "cut for a reward model": self.truncated_reward_inputs,
            "without a score": np.isnan([] if self.returns is None else self.returns),
            **{name.replace("_", " "): rows for name, rows in (self.counts or {}).items()},
        }
        notes = "".join(f", {rows.sum()} {what}" for what, rows in counts.items() if rows.any())
        lines = [
            f"{score}KL {self.mean_kl:.2f}, length {self.mean_length:.1f}, over "
            f"{len(self.prompts)} completions{notes}",
            _pass_rates_text(self),
            show(self.prompts, self.completions, self.returns),
        ]
        return "\n".join(filter(None, lines))


def metrics_of(report: Report, prefix: str) -> Metrics:
    """Returns a rollout's or an evaluation's metrics, which differ only in their prefix."""
    metrics = {
        "return": report.mean_return,
        "kl": report.mean_kl,
        "length": report.mean_length,
        "count": len(report.prompts),
        "unfinished": int((~report.finished).sum()),
        "truncated_prompts": int(report.truncated_prompts.sum()),
        "truncated_reward_inputs": int(report.truncated_reward_inputs.sum()),
        **{f"reward/{name}": _mean(part) for name, part in report.parts.items()},
        **{name: int(rows.sum()) for name, rows in (report.counts or {}).items()},
        "samples": show(report.prompts, report.completions, report.returns),
    }
    if report.counts:
        metrics["turns"] = float(report.counts["turns"].mean())
    if report.returns is not None and np.isnan(report.returns).any():
        metrics["unscored"] = int(np.isnan(report.returns).sum())
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def pass_rate_metrics(report: Report) -> Metrics:
    metrics: Metrics = {"eval/passing": text} if (text := _pass_rates_text(report)) else {}
    for part, threshold in _pass_thresholds(report).items():
        powers = (1 << n for n in range(report.samples.bit_length()))
        for k in {*powers, report.samples}:
            ends = zip(("", "_low", "_high"), report.pass_at(k, part, threshold), strict=True)
            of = f"/{part}" if len(report.parts) > 1 else ""
            metrics |= {f"eval/pass_at_{k}{end}{of}": value for end, value in ends}
    return metrics


def as_lines(report: Report, phase: str, records: list[dict[str, Any]]) -> str:
    """Writes a JSON line for each completion. `records` holds more entries for each."""

    def entries(row: int) -> Iterator[tuple[str, Any]]:
        yield from {"phase": phase, "group": row // report.samples}.items()
        yield from {"prompt": report.prompts[row], "completion": report.completions[row]}.items()
        if report.messages:
            yield "messages", report.messages[row]
        yield "return", None if report.returns is None else _short(report.returns[row])
        yield "reward", {name: _short(part[row]) for name, part in report.parts.items()}
        yield from {"kl": _short(report.kl[row]), "length": report.lengths[row]}.items()
        yield "finished", report.finished[row]
        yield from ((name, rows[row]) for name, rows in (report.counts or {}).items())
        yield from records[row].items()

    rows = as_json_data([dict(entries(row)) for row in range(len(report.prompts))])
    return "".join(json.dumps(row) + "\n" for row in rows)


def _pass_thresholds(report: Report) -> dict[str, float]:
    """Finds the score that counts as right, for each part of the reward that passes or fails.

    Such a part gave a few round scores, such as 0 and 2, and the highest counts. Below 1 that is a
    part's weight in a mix, but for a lone reward it is partial credit.
    """
    thresholds = {}
    for name, scores in report.parts.items():
        known = np.unique(scores[~np.isnan(scores)])
        if not (0 < len(known) <= _MOST_GRADES and np.allclose(known, known.round(2), atol=0)):
            continue
        threshold = _short(known[-1]) if known[-1] > 0 else 1.0
        is_verdict = len(known) == 1 or known[0] <= 0 or threshold == 1
        if is_verdict and (threshold >= 1 or len(report.parts) > 1):
            thresholds[name] = threshold
    return thresholds


def _pass_rates_text(report: Report) -> str:
    """Formats the pass rates. In a mix, a part that neither passes nor fails shows its mean."""
    thresholds, is_mix = _pass_thresholds(report), len(report.parts) > 1

    def of_part(part: str) -> str:
        if (threshold := thresholds.get(part)) is None:
            return f"mean {_mean(report.parts[part]):.3f}"
        ks = sorted({1, report.samples})
        rates = (f"pass@{k} {report.pass_at(k, part, threshold)}" for k in ks)
        return ", ".join(rates) + f" for a score of {threshold:g}" * (threshold != 1)

    return "; ".join(f"{part}: " * is_mix + of_part(part) for part in report.parts if thresholds)


def _mean(scores: np.ndarray) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if len(known) else math.nan


def _short(number: np.float32) -> float:
    return float(str(number))  # 0.1, and not 0.10000000149.
