"""The layout of a run's folder, and its `run.json`."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import numbers
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxppo import __version__
from jaxppo._store import lock, migrations, packs
from jaxppo._store.checkpoints import Checkpoints
from jaxppo._utils import files
from jaxppo._utils.files import local_path, write_json
from jaxppo._utils.messages import TrainingWarning, printable

FORMAT_VERSION = 3
_MOST_NEIGHBOURS = 1000
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")


class DamagedRecord(ValueError):
    """A `run.json` or `sweep.json` cannot be read."""


class NewerRecord(ValueError):
    """A later release wrote it."""


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRecord(f"{path} is damaged: {error!r:.200}") from None


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    with reporting_damage(path):
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if (version := record["format_version"]) <= newest_version:
            return record
    raise NewerRecord(
        f"{path.parent} has format version {version}, and this jaxppo reads up to "
        f"{newest_version}. Upgrade jaxppo."
    )


class RunFolder:
    """Opening a member of a sweep that is so far only in a pack makes its folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "run_dir")
        self._home = self.path
        if self._is_beside_packs() and self.is_vacant(self.path):
            # The runner writes its logs, and cannot be imported before this class exists.
            self._home = importlib.import_module("jaxppo.run.unpacking").home_of(self)
        self.record = self._home / "run.json"
        self.metrics = self._home / "metrics.jsonl"
        self.completions = self._home / "completions.jsonl"
        self.tensorboard = self._home / "tensorboard"
        self.latest = Checkpoints(self._home / "checkpoints" / "latest", keep=2)
        self.best = Checkpoints(self._home / "checkpoints" / "best", keep=2)
        self.pretrained = Checkpoints(self._home / "checkpoints" / "imitation", keep=1)
        self.kept = Checkpoints(self._home / "checkpoints" / "kept", keep=0)
        """Weights from every `keep_every` iterations."""
        self.used = Checkpoints(self._home / "checkpoints" / "used", keep=0)
        """Weights that another run has taken as its model. Nothing removes them."""

    @staticmethod
    def is_vacant(path: Path) -> bool:
        """Returns whether no run has begun there."""
        return not any(
            os.path.lexists(path / x) for x in ("run.json", "metrics.jsonl", "checkpoints")
        )

    def _is_beside_packs(self) -> bool:
        beside = (self.path.parent / name for name in (packs.FOLDER, "sweep.json"))
        return all(map(os.path.exists, beside))

    @property
    def pretraining(self) -> "RunFolder":
        """The run of the imitation that comes before PPO."""
        return RunFolder(self.path / "imitation")

    @classmethod
    def new(cls) -> "RunFolder":
        """Makes a folder under runs/ that no other run has, even one started in the same second."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count():
            path = Path("runs", f"{stamp}-{attempt}" if attempt else stamp)
            if not path.exists():
                with contextlib.suppress(FileExistsError):
                    files.make_folder(path.parent)
                    path.mkdir()
                    files.sync(path.parent)
                    return cls(path)
                if not path.parent.is_dir():
                    break
        raise NotADirectoryError("runs is not a folder; give a run_dir.")

    def read(self) -> dict[str, Any]:
        """Returns `run.json` in the newest format, whichever it was written in."""
        record = self._read_as_written()
        with reporting_damage(self.record):
            return migrations.upgraded(record)

    def _read_as_written(self) -> dict[str, Any]:
        if not self.record.is_file():
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            if self.holds_a_sweep():
                reason = "it is a sweep, so name the folder of one of its members"
            raise FileNotFoundError(f"{self.path} is not a jaxppo run: {reason}.")
        record = read_record(self.record, FORMAT_VERSION)
        with reporting_damage(self.record):
            record["config"]["type"], record["agent"]["kind"]
            record.get("details", {}).keys(), set(record.get("changing", ()))
            if "salt" in record:
                record["salt"].encode(), record["declared"].keys(), [*record.get("changes", ())]
        return record

    def write(self, config: Mapping[str, Any], agent: Mapping[str, Any], **entries: Any) -> None:
        """Writes `run.json` in the newest format, and keeps any entries that a user has added."""
        before = self._read_as_written() if self.record.exists() else {}
        kept = {name: x for name, x in before.items() if name not in migrations.OBSOLETE_ENTRIES}
        write_json(self.record, kept | stamped(config=config, agent=agent, **entries))

    def is_outdated(self) -> bool:
        return self.record.exists() and self._read_as_written()["format_version"] < FORMAT_VERSION

    def new_salt(self) -> str:
        """Returns a sibling run's salt, so that plots can tell equal settings, or a new one."""
        if self._is_beside_packs() and (salt := packs.Packs(self.path.parent).salt()):
            return salt
        with contextlib.suppress(OSError), os.scandir(self.path.absolute().parent) as others:
            for other in itertools.islice(others, _MOST_NEIGHBOURS):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    return RunFolder(other.path)._read_as_written()["salt"]
        return secrets.token_hex(16)

    def holds_a_sweep(self) -> bool:
        """Returns whether its sweep.json is jaxppo's. Other tools use that name too."""
        return {"format_version", "members"} <= files.json_keys(self.path / "sweep.json")

    def locked(self) -> contextlib.AbstractContextManager[None]:
        if self._home != self.path:
            files.check_writable(self.path)
            raise RuntimeError(f"{self.path} is a member of a sweep that is still training.")
        files.make_folder(self.path)
        return lock.locked(self.path)

    def checkpoints(self, which: str | int = "latest") -> Checkpoints:
        """Returns the checkpoints of a kind or an iteration, and raises if the run has none."""
        self._warn_if_behind_its_pack()
        if isinstance(which, numbers.Integral) and not isinstance(which, bool):
            homes = {n: x for x in (self.best, self.latest, self.kept) for n in x.iterations()}
            if which not in homes:
                raise FileNotFoundError(
                    f"{self.path} has no checkpoint of iteration {which}, only of "
                    f"{sorted(homes)!s:.300}. keep_every keeps more."
                )
            return homes[int(which)].only(int(which))
        if which not in ("latest", "best", "imitation"):
            raise ValueError(
                f"checkpoint is {which!r}; use 'latest', 'best', 'imitation' or an iteration."
            )
        which = str(which)
        if which == "imitation" and self.read()["config"].get("total_steps") == 0:
            which = "latest"  # That run is imitation alone.
        chosen = {"latest": self.latest, "best": self.best, "imitation": self.pretrained}[which]
        if not chosen.iterations():
            if which == "latest" and self.best.iterations():
                raise FileNotFoundError(f"{self.path} has no latest checkpoint, only 'best'.")
            raise FileNotFoundError(f"{self.path} has no {which} checkpoint yet.")
        return chosen

    def _warn_if_behind_its_pack(self) -> None:
        """It is, in a copy of a running sweep that has been brought up to date since."""
        if self._home != self.path or not self._is_beside_packs():
            return
        packed = None
        with contextlib.suppress(OSError, ValueError):  # The folder does not depend on its pack.
            packed = packs.Packs(self.path.parent, quiet=True).read(self.path.name)
        saved = max(self.latest.iterations(), default=0)
        if packed and packed.iteration > saved:
            message = (
                f"{self.path} is at iteration {saved}, but the sweep's packs hold that member at "
                f"iteration {packed.iteration}. The folder is used. Move it away to use the pack."
            )
            warnings.warn(printable(message), TrainingWarning, stacklevel=5)


def stamped(**entries: Any) -> dict[str, Any]:
    """Adds the versions to a record's entries."""
    versions = {"jaxppo": __version__} | {name: _version(name) for name in _PACKAGES}
    return {"format_version": FORMAT_VERSION, **entries, "versions": versions}


@functools.cache
def _version(package: str) -> str | None:
    found = importlib.metadata.distributions(name=package)
    return next((distribution.version for distribution in found), None)
