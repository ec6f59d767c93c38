"""A jaxppo run used as a model: its trained weights, over the model that it began with."""

import contextlib
import dataclasses
import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo._store.checkpoint import Checkpoint
from jaxppo._store.folder import RunFolder

_KINDS = ("rlhf", "sft", "reward", "dpo")


def stored_tokenization(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record's `TokenizationSettings`, with what the earliest runs did not store."""
    earliest = {"chat_template_kwargs": {}, "legacy": True, "edition": 1}
    return earliest | {"date": datetime.date.today().isoformat()} | stored.get("reading", {})


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """One checkpoint of a language model's run."""

    folder: Path
    iteration: int
    record: Mapping[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def at(cls, folder: Path, revision: str | None) -> "TrainedRun":
        run = RunFolder(folder)
        record = run.read()
        if (kind := record["agent"]["kind"]) not in _KINDS:
            raise ValueError(f"{folder} is a {kind} run, and holds no language model.")
        if revision in (None, "latest", "best"):
            return cls(folder, run.checkpoints(revision or "latest").newest(), record)
        found = cls(folder, int(revision) if revision and revision.isdecimal() else -1, record)
        found._checkpoint(revision)
        return found

    @property
    def stored(self) -> Mapping[str, Any]:
        return self.record["agent"]

    @property
    def lora_scale(self) -> float | None:
        """LoRA's alpha over its rank, or None if all weights were trained."""
        lora = self.record["config"]["lora"]
        return lora and lora["alpha"] / lora["rank"]

    @property
    def trained_tokens(self) -> list[int]:
        """The tokens whose embeddings were trained beside the adapters."""
        return self.stored.get("trained_tokens") or []

    def checksums(self) -> dict[str, int]:
        return self._checkpoint().weight_checksums()

    def read_weights(self) -> dict[tuple[str, ...], np.ndarray]:
        """Returns the weights by their paths. It pins them first, as their run may train on."""
        used = RunFolder(self.folder).used.at(self.iteration)
        if not used.path.exists():
            with contextlib.suppress(OSError):  # Nothing trains in a folder that is read-only.
                self._checkpoint().link_weights(used.path)
        checkpoint = self._checkpoint()
        if problem := checkpoint.damage(("training",)):
            raise OSError(problem)
        arrays = checkpoint.weights_under("params.actor.")
        return {tuple(name.split(".")): x for name, x in arrays.items()}

    def _checkpoint(self, revision: str | None = None) -> Checkpoint:
        run = RunFolder(self.folder)
        saved = {n: kind for kind in (run.best, run.latest, run.used) for n in kind.iterations()}
        if self.iteration not in saved:
            raise FileNotFoundError(
                f"The run {self.folder} has no checkpoint {revision or self.iteration!r}. Its "
                f"revisions are 'latest', 'best' and the iterations {sorted(saved)}."
            )
        return saved[self.iteration].at(self.iteration)
