"""What a run hands to its caller."""

import dataclasses
from pathlib import Path
from typing import Generic

import numpy as np

from jaxppo.task import AgentType


@dataclasses.dataclass(frozen=True)
class Result(Generic[AgentType]):
    """What `train` returns. The counts and the history include what came before a resume."""

    agent: AgentType
    steps: int
    iterations: int
    run_dir: Path
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """Each metric's value in each iteration, or NaN where that iteration has none."""
    final_return: float | None
    """The mean over about the last 30 episodes of training, as the progress line shows it.

    None if no episode has ended, as in fine-tuning.
    """
