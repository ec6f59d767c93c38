"""The fields that every kind of run has, and that the runner reads."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, Checked, Limit, refuse_unused, setting
from jaxppo._utils.files import check_local


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Checked):
    seed: int = setting(
        0, "Seeds the weights, envs and sampling.", Limit("0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
    )
    init_from: str | os.PathLike[str] | None = setting(
        None, "A run folder whose latest weights and normalisers start this run."
    )
    devices: int | None = setting(
        None, "How many devices to use. None: all.", POSITIVE, free_on_resume=True
    )
    model_shards: int = setting(
        1,
        "Devices that share one copy of the weights and the optimiser's state.",
        POSITIVE,
        free_on_resume=True,
    )
    coordinator: str | None = setting(
        None,
        "For several processes: process 0's host:port, or auto on Slurm, Open MPI or a TPU pod.",
        free_on_resume=True,
    )
    num_processes: int | None = setting(
        None, "How many processes meet at the coordinator.", POSITIVE, free_on_resume=True
    )
    process_id: int | None = setting(
        None, "This process's number, from 0.", NON_NEGATIVE, free_on_resume=True
    )
    run_dir: str | os.PathLike[str] | None = setting(
        None,
        "The run's folder; an existing run resumes. None: a new one under runs/.",
        free_on_resume=True,
    )
    accept_changes: bool = setting(
        False, "Resume although settings, code or data have changed.", free_on_resume=True
    )
    checkpoint_every: int | None = setting(
        None,
        "Iterations between checkpoints. None: about once a minute.",
        POSITIVE,
        free_on_resume=True,
    )
    keep_every: int | None = setting(
        None,
        "Iterations between checkpoints whose weights are never deleted. None: keep none.",
        POSITIVE,
        free_on_resume=True,
    )
    eval_every: int | None = setting(
        None,
        "Iterations between evaluations; the last is evaluated too. None: never.",
        POSITIVE,
        free_on_resume=True,
    )
    callbacks: tuple[Callable[[Any], bool | None], ...] = setting(
        (),
        "Each is called with a Progress after every iteration; True stops the run.",
        free_on_resume=True,
    )
    wandb_project: str | None = setting(
        None, "Log to this Weights & Biases project too.", free_on_resume=True
    )
    quiet: bool = setting(False, "Print no plan and no progress.", free_on_resume=True)

    def __post_init__(self) -> None:
        for name in ("run_dir", "init_from"):
            check_local(getattr(self, name), name)
        super().__post_init__()
        for name in ("run_dir", "init_from"):
            if getattr(self, name) == "":
                raise ValueError(f"{name} is empty; give a folder, or None.")
        if self.wandb_project == "":
            raise ValueError("wandb_project is empty; give a name, or None.")
        self._check_processes()

    @property
    def planned_iterations(self) -> int:
        """How many iterations the budget comes to."""
        raise NotImplementedError

    def _conflict_with(self, stored: Mapping[str, Any]) -> str | None:
        """Describes a run with these stored fields, if even `accept_changes` cannot resume it."""
        return None

    def _check_processes(self) -> None:
        if self.coordinator is None:
            refuse_unused(self, "coordinator is None", "num_processes", "process_id")
        elif self.coordinator != "auto":
            host, _, port = self.coordinator.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 2**16) or "/" in host:
                raise ValueError(f"coordinator is {self.coordinator!r}; use 'host:port' or 'auto'.")
            if self.num_processes is None or self.process_id is None:
                raise ValueError("A coordinator's address needs num_processes and process_id too.")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise ValueError(
                f"process_id is {self.process_id}, but counts from 0, and so must be below "
                f"num_processes={self.num_processes}."
            )
