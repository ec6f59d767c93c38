"""What a run hands to its caller."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic

import jax
import numpy as np

from jaxppo._devices import program_bytes
from jaxppo._store.checkpoints import Checkpoints
from jaxppo.run.journal import restore
from jaxppo.task import AgentType, TrainState

# A larger state would take from the next run the memory that this one had.
_MAX_BYTES_TO_HOLD = 256 << 20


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
    _state: Callable[[], TrainState] | None = dataclasses.field(default=None, repr=False)

    @property
    def state(self) -> TrainState:
        """The last state, with the methods' own, and without frozen weights.

        One of over 256 MB is read from the run's last checkpoint when it is first asked for.
        """
        if self._state is None:
            raise ValueError(
                "A copy of a result has no state. Call train again with its run_dir, which trains "
                "no further if the run has finished."
            )
        return self._state()

    def __getstate__(self) -> dict[str, Any]:
        """A state may hold a user's types, which would keep a result from being pickled."""
        return vars(self) | {"_state": None}


def state_getter(state: TrainState, saved: Checkpoints, iteration: int) -> Callable[[], TrainState]:
    """Returns a function that holds a small state, and only the shapes of a large one."""
    if program_bytes.tree_bytes(state) <= _MAX_BYTES_TO_HOLD:
        return lambda: state
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    like = like.replace(learner=like.learner.replace(coefficients=state.coefficients))

    def read() -> TrainState:
        if iteration not in saved.iterations():
            raise FileNotFoundError(
                f"This state is too large to be held, and {saved.folder} no longer has its "
                f"checkpoint, of iteration {iteration}. Read result.state before the run goes on."
            )
        return restore(saved.at(iteration), like)[0]

    return functools.cache(read)
