"""Examples as the masked rows that a language policy reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxppo.lm.data import Examples
from jaxppo.types import Trajectory, Tree

_LENGTH_STEP = 16


def padded_length(examples: Examples, most: int) -> int:
    """Rounds the longest example up, so that similar data sets share their programs."""
    return min(examples.longest + -examples.longest % _LENGTH_STEP, most)


def arrays_of(examples: Examples, indices: Sequence[int], size: int, length: int) -> dict[str, Any]:
    """Pads examples to `size` rows of `length`. A row's first token counts as its prompt."""
    tokens, exists, trained = examples.padded(indices, size, length)
    margins = np.zeros(size, np.float32)
    margins[: len(indices)] = examples.margins[indices]
    return {
        "tokens": tokens[:, :1],
        "mask": exists[:, :1],
        "completion_tokens": tokens[:, 1:],
        "completion_mask": exists[:, 1:],
        "trained": trained[:, 1:],
        "margin": margins.repeat(examples.sides),
    }


def as_trajectory(arrays: Tree) -> Trajectory:
    """Wraps examples as a trajectory. They were not sampled, so most fields are None."""
    unused: Any = ("observation", "log_prob", "value", "reward", "next_value")
    return Trajectory(
        **dict.fromkeys((*unused, "terminated", "truncated"), None),  # type: ignore[arg-type]
        action=arrays["completion_tokens"],
        mask=arrays["trained"],
        context={name: x for name, x in arrays.items() if name != "trained"},
    )
