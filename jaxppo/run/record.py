"""Keeps a run's `run.json` true while it trains."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxppo._common import code_details
from jaxppo._learning import RunSettings, describe
from jaxppo._store import RunFolder
from jaxppo.run.sameness import details_of


class Record:
    def __init__(self, config: RunSettings) -> None:
        self._config = config
        # Now, because a reward or an env may change itself.
        self._described, self._at_start = describe(config), details_of(config)
        self.details: dict[str, code_details.Detail] = dict(self._at_start)
        self._folder: RunFolder | None = None
        self._written: dict[str, Any] = {}
        self._failed = False
        self.version = 1
        """The oldest format that can hold the run."""

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """For calls of the env or the reward. If they fail, the next call may have to mend them."""
        try:
            yield
        except BaseException:
            self._failed = True
            raise

    def open(self, folder: RunFolder, agent: Mapping[str, Any]) -> None:
        self._folder, self._agent = folder, agent
        self._changing = set(folder.read().get("changing", ()) if folder.record.exists() else ())
        self._written.pop("version", None)  # So that it is written.
        self.update()

    def update(self) -> None:
        """What has changed during a run, such as a counter, says nothing about its task."""
        if self._folder is None:
            return
        now = details_of(self._config)
        self._changing |= {name for name, x in self._at_start.items() if now.get(name) != x}
        entries: dict[str, Any] = {
            "details": {n: x.value for n, x in self.details.items() if n not in self._changing},
            "changing": sorted(self._changing),
            "failed": self._failed,
            "version": self.version,
            "checkpointed": self._written.get("checkpointed")
            or bool(self._folder.latest.iterations()),
        }
        if entries != self._written:
            self._folder.write(self._described, self._agent, **entries)
            self._written = entries
