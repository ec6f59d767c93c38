"""The fields that the supervised stages share."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import optax

from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, Limit, refuse_unused, setting
from jaxppo._config.settings import Settings
from jaxppo._utils.messages import suggest
from jaxppo.lm.data import COLUMNS, KNOWN_COLUMNS, ROWS, TOKENS
from jaxppo.lm.stages.model_settings import ModelSettings
from jaxppo.task import AgentType
from jaxppo.types import Scalar, Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Settings[AgentType], ModelSettings):
    data: str | os.PathLike[str] | Any = setting(
        dataclasses.MISSING,
        "A file or a pattern. In Python also several, a DataFrame, or a sequence of rows.",
        free_on_resume=True,
    )
    eval_data: str | os.PathLike[str] | Any | None = setting(
        None, "Held-out rows, in any form that data takes.", free_on_resume=True
    )
    columns: Mapping[str, Any] = setting(
        {},
        'The columns to read, under our names for them: {"prompt": "question", ...}. None for a '
        "name leaves that column unread.",
    )
    chat_template: str | os.PathLike[str] | None = setting(
        None,
        "A Jinja template, its file, or a model that has it. None: the model's own.",
        free_on_resume=True,  # A resumed run compares the template itself.
    )
    max_length: int | None = setting(
        None,
        "Tokens in a row. None: all that the model has room for.",
        Limit("2 or more", lambda x: x >= 2),
        most=TOKENS,
    )
    passes: float = setting(
        1.0,
        "The budget, in passes over the data. It may be a fraction.",
        Limit("above 0, and at most a million", lambda x: 0 < x <= 1e6),
        free_on_resume=True,
    )
    batch_size: int = setting(
        16, "Examples or pairs in a gradient step, over all devices.", POSITIVE, most=ROWS
    )
    learning_rate: float | Schedule = setting(
        2e-5, "Adam's rate. In Python also an optax schedule over the gradient steps.", NON_NEGATIVE
    )
    anneal_learning_rate: bool = setting(False, "Lower the rate linearly to 0 over the run.")
    optimizer: optax.GradientTransformation | None = setting(
        None, "Any optax optimiser, with its own rate. None: Adam."
    )
    max_grad_norm: float | Schedule | None = setting(
        1.0, "Clip the gradient to this norm.", POSITIVE
    )
    eval_every: int | None = setting(
        None,
        "Iterations between evaluations on eval_data. None: only after the last.",
        POSITIVE,
        free_on_resume=True,
    )

    _kind: ClassVar[str]
    _coefficient_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _explain_names(cls, names: Iterable[str]) -> None:
        names = list(names)
        if budgets := [x for x in names if x in ("epochs", "num_train_epochs", "iterations")]:
            raise TypeError(f"{budgets[0]} is no field here: passes sets the length of the run.")
        super()._explain_names(names)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise ValueError("data is None; give a file, or a sequence of rows.")
        if self.chat_template == "":
            raise ValueError("chat_template is empty; give a template, a file or a model, or None.")
        for ours, theirs in self.columns.items():
            if ours not in (COLUMNS if theirs else KNOWN_COLUMNS):
                raise ValueError(
                    f"columns has the key {ours!r}, but goes from our names to the data's. "
                    + suggest(str(ours), COLUMNS)
                )
            if not isinstance(theirs, str | None):
                raise ValueError(f"columns has {theirs!r} for {ours!r}; give a name, or None.")
        if self.optimizer is not None:
            refuse_unused(self, "optimizer has its own rate", "learning_rate")
        if self.eval_data is None:
            refuse_unused(self, "eval_data is None", "eval_every")

    @property
    def coefficients(self) -> dict[str, Scalar | Schedule]:
        """The numbers and schedules that are data in the run's state."""
        names = (
            *["learning_rate"] * (self.optimizer is None),
            "max_grad_norm",
            *self._coefficient_fields,
        )
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def planned_iterations(self) -> int:
        """The length of the run. This reads the data, unless `run_dir` holds the run already."""
        if stored := self._stored():
            return iterations_for(self.passes, stored["batches_per_pass"])
        with self.build() as task:
            return task.iterations


def iterations_for(passes: float, batches_per_pass: int) -> int:
    # 0.1 of 30 batches is 3, though the product is a little more.
    return max(math.ceil(round(passes * batches_per_pass, 6)), 1)
