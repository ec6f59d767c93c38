"""What every config is: a short way to put a task together."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Generic

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._utils.files import local_path
from jaxppo.task import AgentType, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RunSettings, Generic[AgentType]):
    def build(self) -> contextlib.AbstractContextManager[Task[AgentType]]:
        """Opens the task, and what it needs, such as envs, for as long as the context lasts.

        If `run_dir` holds a run, the task keeps what that began with, such as a model's commit.
        """
        processes.connect(self.coordinator, self.num_processes, self.process_id)
        return _Unopened(self._open(self._stored()))

    def _open(
        self, stored: Mapping[str, Any] | None
    ) -> contextlib.AbstractContextManager[Task[AgentType]]:
        """`stored` is what `TaskHooks.stored` gave when the run began, over its config's fields."""
        raise NotImplementedError

    def _stored(self) -> Mapping[str, Any] | None:
        if not self.run_dir:
            return None
        # The runner says what is wrong with a record, and refuses one of another kind.
        with contextlib.suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError
        ):
            path = local_path(self.run_dir, "run_dir") / "run.json"
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            if record["config"]["type"].strip("<>") == type(self).__name__:
                return {**record["config"], **record["agent"]}
        return None


class _Unopened(contextlib.AbstractContextManager[Any]):
    """Says what to do if it is taken for the task itself."""

    def __init__(self, context: contextlib.AbstractContextManager[Any]) -> None:
        self._context = context

    def __enter__(self) -> Any:
        return self._context.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._context.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A task has to be opened: `with config.build() as task: task.{name}`."
        )
