"""pass@k: the chance that at least one of k completions of a prompt is right."""

import math
import statistics
from typing import NamedTuple

import numpy as np

_Z = statistics.NormalDist().inv_cdf(0.975)


class PassRate(NamedTuple):
    """pass@k: the chance that one of k completions is right, with its 95% interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.3f} ({self.low:.3f} to {self.high:.3f})"


def pass_at(k: int, right: np.ndarray) -> PassRate:
    """`right` is bool `[prompts, samples]`.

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
