"""Keeps a run's `run.json` true while it trains."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxppo._config.description import describe
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._store.digests import salted
from jaxppo._store.folder import RunFolder, stamped
from jaxppo.run.sameness import declared_in
from jaxppo.task import Task, optionals


class Record:
    def __init__(self, config: RunSettings) -> None:
        self._config = config
        # Now, because a reward or an env may change itself.
        self._described, self._at_start = describe(config), declared_in(config)
        self.declared = dict(self._at_start)
        self.changes: dict[str, Any] = {}
        """What this resume has taken, and at which iteration."""
        self._folder: RunFolder | None = None
        self._entries: dict[str, Any] = {}

    def open(self, folder: RunFolder, agent: Mapping[str, Any]) -> None:
        before = folder.read() if folder.record.exists() else {}
        self._folder, self._agent = folder, agent
        changes = before.get("changes", [])
        self._write(
            salt=before.get("salt") or folder.new_salt(),
            changing=before.get("changing", []),
            changes=changes + [self.changes] * bool(self.changes and self.changes not in changes),
            checkpointed=bool(folder.latest.iterations()),
        )
        if folder.pretraining.is_outdated():
            folder.pretraining.write(
                agent=folder.pretraining.read()["agent"],
                **self._private(),
                salt=self._entries["salt"],
            )

    def open_in_pack(self, agent: Mapping[str, Any], salt: str) -> None:
        """For runs without a folder, whose pack holds `in_full`."""
        self._agent = agent
        self._entries = {"salt": salt, "changing": [], "changes": [], "checkpointed": True}

    def add_changing(self, names: Iterable[str]) -> None:
        self._entries["changing"] = sorted({*self._entries["changing"], *names})

    def in_full(self) -> dict[str, Any]:
        self.add_changing(self._changing())
        return stamped(**self._private(), agent=self._agent, **self._entries)

    def note_checkpoint(self) -> None:
        if self._folder and not self._entries["checkpointed"]:
            self._write(checkpointed=True, changing=self._changing())  # A kill skips `close`.

    def close(self) -> None:
        if self._folder and (changing := self._changing()) != self._entries["changing"]:
            self._write(changing=changing)

    def _changing(self) -> list[str]:
        """What has changed during a run, such as a counter, says nothing about its task."""
        now = declared_in(self._config)
        changed = {name for name, x in self._at_start.items() if now.get(name) != x}
        return sorted(changed.union(self._entries["changing"]))

    def _write(self, **entries: Any) -> None:
        assert self._folder
        self._entries |= entries
        self._folder.write(agent=self._agent, **self._private(), **self._entries)

    def _private(self) -> dict[str, Any]:
        declared = {name: x.value for name, x in self.declared.items()}
        return salted({"config": self._described, "declared": declared}, self._entries["salt"])


class LazyFolder:
    """A run's folder and record, which are made on first use, so that a faulty run leaves none."""

    def __init__(
        self, record: Record, existing: RunFolder | None, make: Callable[[], RunFolder]
    ) -> None:
        self.record, self.existing, self.folder = record, existing, make

    def open(self, task: Task) -> RunFolder:
        """Writes `run.json`."""
        folder = self.folder()
        processes.by_first(lambda: self.record.open(folder, stored_agent(task)))
        return folder

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It would hide the error that ended the run.
            self.record.close()


def stored_agent(task: Task) -> dict[str, Any]:
    """Code is not stored, so of parts that were replaced the record has only their types."""
    replaced = {name: type(part).__name__ for name, part in task.hooks.replaced.items()}
    entries = {"replaced": replaced, "methods": list(optionals(task.learner).methods)}
    return {**task.hooks.storage.record(), **{name: x for name, x in entries.items() if x}}
