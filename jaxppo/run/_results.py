"""What a run hands to its caller, and to callbacks."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo.types import Metrics


@dataclasses.dataclass(frozen=True)
class Result:
    """What `train` returns. The counts and the history include what came before a resume."""

    agent: Any
    steps: int
    iterations: int
    run_dir: Path
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """Each metric's value in each iteration, or NaN where that iteration has none."""


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback gets after each iteration."""

    iteration: int
    steps: int
    metrics: Metrics
    """What this iteration logged. `episode/return` is absent if no episode ended."""
    _make_agent: Callable[[], Any] = dataclasses.field(repr=False)

    @functools.cached_property
    def agent(self) -> Any:
        """A snapshot of the policy. Ask for it during the callback; it can then be kept."""
        return self._make_agent()
