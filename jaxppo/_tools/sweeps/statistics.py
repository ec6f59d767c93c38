"""Means over seeds, and their confidence intervals."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from scipy import special

_FINAL_FRACTION = 0.1
_RESAMPLES = 10_000


def mean_and_margin(samples: np.ndarray, confidence: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean over the first axis, and half the width of its Student-t interval.

    NaN samples are left out. The margin is NaN where fewer than two remain.
    """
    count = np.isfinite(samples).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(samples, axis=0) / count
        variance = np.nansum((samples - mean) ** 2, axis=0) / (count - 1)
        return mean, special.stdtrit(count - 1, (1 + confidence) / 2) * np.sqrt(variance / count)


def iqm_and_interval(samples: np.ndarray, confidence: float = 0.95) -> tuple[np.ndarray, ...]:
    """Returns the interquartile mean over the first axis, and its percentile bootstrap interval.

    NaN samples are left out. The bounds are NaN where fewer than two remain. The same samples, in
    any order, give the same bounds.
    """
    columns = samples.reshape(len(samples), -1).T
    results = np.full((len(columns), 3), np.nan)
    for result, column in zip(results, columns, strict=True):
        if count := len(column := np.sort(column[np.isfinite(column)])):
            result[0] = column[_middle_half(count)].mean()
        if count > 1:
            means = column[_resampled_middles(count)].mean(1)
            result[1:] = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return tuple(results.T.reshape(3, *samples.shape[1:]))


def _middle_half(count: int) -> slice:
    """Drops a quarter, rounded down, from each end, as in Agarwal et al. 2021."""
    return slice(count // 4, count - count // 4)


@functools.lru_cache(16)
def _resampled_middles(count: int) -> np.ndarray:
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count), dtype=np.int32)
    return np.sort(draws, axis=1)[:, _middle_half(count)]


def weights_of(history: Mapping[str, np.ndarray], metric: str) -> np.ndarray:
    """Returns each iteration's weight in a mean. For `episode/` metrics, that is their count."""
    logged = np.isfinite(history[metric])
    if metric.startswith("episode/") and metric != "episode/count" and "episode/count" in history:
        return np.where(logged, np.nan_to_num(history["episode/count"]), 0)
    return logged.astype(float)


def final_score(history: Mapping[str, np.ndarray], metric: str) -> float:
    """Returns the last evaluation, or the mean of the last tenth of a metric's logged values."""
    if metric not in history:
        return math.nan
    weights = weights_of(history, metric)
    logged = np.flatnonzero(weights)
    if not logged.size:
        return math.nan
    last = logged[-1 if metric.startswith("eval/") else -math.ceil(logged.size * _FINAL_FRACTION) :]
    return float(np.average(history[metric][last], weights=weights[last]))
