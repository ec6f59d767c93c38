"""The layout of a run's folder, and its `run.json`."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxppo import __version__, _processes
from jaxppo._paths import local_path
from jaxppo._settings import Settings
from jaxppo.run import _lock
from jaxppo.run._checkpoints import Checkpoints
from jaxppo.run._describe import differences
from jaxppo.run._health import TrainingWarning

FORMAT_VERSION = 2
"""Version 2 added compact checkpoints. A run that has none is still stored as version 1."""
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "run_dir")
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.latest = Checkpoints(self.path / "checkpoints" / "latest", keep=2)
        self.best = Checkpoints(self.path / "checkpoints" / "best", keep=1)
        self.imitation = Checkpoints(self.path / "checkpoints" / "imitation", keep=1)

    @classmethod
    def new(cls) -> "RunFolder":
        """Makes a folder under runs/ that no other run has, even one started in the same second."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count():
            path = Path("runs", f"{stamp}-{attempt}" if attempt else stamp)
            if not path.exists():
                with contextlib.suppress(FileExistsError):
                    path.mkdir(parents=True)
                    return cls(path)
                if not path.parent.is_dir():
                    break
        raise NotADirectoryError("runs is not a folder; give a run_dir.")

    def read(self) -> dict[str, Any]:
        if not self.record.is_file():
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            raise FileNotFoundError(f"{self.path} is not a jaxppo run: {reason}.")
        try:
            record = json.loads(self.record.read_text(encoding="utf-8-sig"))
            version = record["format_version"]
            too_new = version > FORMAT_VERSION
            record["config"]["type"], record["agent"]["kind"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.record} is damaged: {error!r}") from None
        if too_new:
            raise ValueError(
                f"{self.path} has format version {version}, and this jaxppo reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxppo."
            )
        return record

    def write(
        self, config: Mapping[str, Any], agent: Mapping[str, Any], compact: bool = False
    ) -> None:
        before = self.read()["format_version"] if self.record.exists() else 1
        record = {
            "format_version": max(before, 2 if compact else 1),
            "config": config,
            "agent": agent,
            "versions": {"jaxppo": __version__} | {name: _version(name) for name in _PACKAGES},
        }
        write_json(self.record, record)

    def check_usable(self, config: Settings) -> None:
        """Refuses a folder in which training would destroy something."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"run_dir is {self.path}, but {nearest} is not a folder.")
        if not self.record.exists():
            if self.metrics.exists() or self.latest.folder.parent.exists():
                raise FileExistsError(
                    f"{self.path} holds metrics or checkpoints, but no run.json. "
                    "Choose another run_dir."
                )
        elif changed := differences(self.read()["config"], config):
            raise ValueError(
                f"{self.path} holds a run with other settings: {'; '.join(changed)}. Restore "
                "them to resume, or choose another run_dir; init_from carries the weights over."
            )

    def check_same_data(self, agent: Mapping[str, Any]) -> None:
        """A config may only name its data, so a task stores `digests` of what it read."""
        for name, digest in self.read()["agent"].get("digests", {}).items():
            if agent.get("digests", {}).get(name) != digest:
                raise ValueError(
                    f"{self.path} holds a run with other data: the content of {name} has changed. "
                    "Restore it to resume, or choose another run_dir; init_from carries the "
                    "weights over."
                )

    def locked(self) -> contextlib.AbstractContextManager[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        return _lock.locked(self.path)

    def newest(self, which: str = "latest", *, whole: bool = False) -> tuple[Checkpoints, int]:
        """Finds the newest undamaged checkpoint: in its weights, or in all of it if `whole`."""
        if which not in ("latest", "best", "imitation"):
            raise ValueError(f"checkpoint is {which!r}; use 'latest', 'best' or 'imitation'.")
        checkpoints, problems = getattr(self, which), list[str]()
        for iteration in reversed(checkpoints.iterations()):
            if not (problem := checkpoints.damage(iteration, () if whole else ("training",))):
                if problems:
                    message = f"{problems[0]}. Falling back to iteration {iteration}."
                    warnings.warn(message, TrainingWarning, stacklevel=3)
                return checkpoints, iteration
            problems.append(problem)
        if problems:
            raise OSError(f"{'. '.join(problems)}. There is no other to fall back to.")
        raise FileNotFoundError(f"{self.path} has no {which} checkpoint yet.")


class Claim(contextlib.ExitStack):
    """Locks a config's folder: at once if it holds a run, and otherwise on first use.

    Of several processes the first holds the lock, and its `run_dir` counts.
    """

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self._named = RunFolder(config.run_dir) if config.run_dir else None
        found = _processes.by_first(lambda: self._lock_existing(config))
        self.existing = RunFolder(found) if found else None

    @functools.cached_property
    def folder(self) -> RunFolder:
        folder = self.existing or RunFolder(_processes.by_first(self._lock_new))
        with _processes.together():
            if not folder.path.is_dir():
                raise FileNotFoundError(
                    f"{folder.path.absolute()} does not exist on this host. All processes need "
                    "run_dir on a file system that they share."
                )
        return folder

    def _lock_existing(self, config: Settings) -> str | None:
        if self._named:
            self._named.check_usable(config)
            if self._named.record.exists():
                self.enter_context(self._named.locked())
                return str(self._named.path)
        return None

    def _lock_new(self) -> str:
        folder = self._named or RunFolder.new()
        self.enter_context(folder.locked())
        if folder.record.exists():
            raise RuntimeError(f"Another run has just started in {folder.path}.")
        return str(folder.path)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


@functools.cache
def _version(package: str) -> str | None:
    found = importlib.metadata.distributions(name=package)
    return next((distribution.version for distribution in found), None)
