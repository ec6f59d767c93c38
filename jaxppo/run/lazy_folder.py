"""A run's folder and its record, which are made on first use, so that a faulty run leaves none."""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxppo._devices import processes
from jaxppo._store.folder import RunFolder
from jaxppo.run.record import Record
from jaxppo.task import Task


class LazyFolder:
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
    replaced = {name: type(part).__name__ for name, part in task.support.replaced.items()}
    entries = {"replaced": replaced, "methods": list(task.learner.methods)}
    return {**task.support.stored(), **{name: x for name, x in entries.items() if x}}
