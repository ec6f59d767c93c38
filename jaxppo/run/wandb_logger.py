"""Weights & Biases. This is the only file that knows wandb."""

import uuid
from typing import Any

from jaxppo._store.folder import RunFolder
from jaxppo._utils import files
from jaxppo._utils.messages import require
from jaxppo.types import Metrics


def check(project: str) -> Any:
    """Returns the wandb module, or refuses before anything is compiled."""
    wandb = require("wandb", "wandb")
    try:
        wandb.Settings(project=project)
    except wandb.errors.UsageError as error:
        raise ValueError(f"wandb_project is {project!r}, which wandb refuses: {error}") from None
    return wandb


class WeightsAndBiases:
    """One W&B run for each run folder. The account, mode and tags are wandb's own settings."""

    def __init__(self, folder: RunFolder, project: str) -> None:
        wandb, path = check(project), folder.path.resolve()
        # Kept, so that a resumed run goes on in the same W&B run.
        identity = path / "wandb" / "id.txt"
        if not identity.exists():
            files.replace(identity, uuid.uuid4().hex.encode())
        try:
            self._run = wandb.init(
                project=project,
                id=identity.read_text(encoding="ascii").strip(),
                resume="allow",
                reinit="create_new",  # A sweep has several open, and the user may have their own.
                name=path.name,
                group=path.parent.name if RunFolder(path.parent).holds_a_sweep() else None,
                dir=path,
                config=folder.read()["config"],
                # The config and the metrics only: not the terminal, and no probing of the machine.
                settings=wandb.Settings(
                    console="off",
                    quiet=True,
                    x_disable_meta=True,
                    x_disable_stats=True,
                    x_disable_machine_info=True,
                ),
            )
        except wandb.errors.Error as error:
            raise RuntimeError(
                f"wandb could not start: {error} With WANDB_MODE=offline it needs no account."
            ) from error

    def log(self, steps: int, metrics: Metrics) -> None:
        # W&B drops steps that it has seen, so what a killed run repeats is not drawn twice.
        self._run.log(dict(metrics), step=steps, commit=True)

    def flush(self) -> None:
        """wandb's own process writes and uploads as rows arrive."""

    def close(self) -> None:
        self._run.finish()
