"""Keeps a run's `run.json` true while it trains."""

from collections.abc import Mapping
from typing import Any

from jaxppo._config.description import describe
from jaxppo._config.run_settings import RunSettings
from jaxppo._store.digests import salted
from jaxppo._store.folder import RunFolder
from jaxppo.run.sameness import declared_in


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
        if folder.stage.is_outdated():
            folder.stage.write(
                agent=folder.stage.read()["agent"], **self._private(), salt=self._entries["salt"]
            )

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
