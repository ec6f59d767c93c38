"""The base class of every config, which builds a task from its fields."""

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, Generic, Self

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import compilation_cache, processes
from jaxppo._store.folder import RunFolder
from jaxppo.task import AgentType, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RunSettings, Generic[AgentType]):
    @classmethod
    def from_dict(cls, nested: Mapping[str, Any]) -> Self:
        """Makes a config from a nested dict, such as Hydra, W&B or a TOML file gives.

        A part such as `network` is a dict, or keys with dots: `{"network.hidden": [32, 32]}`.
        The key `preset` names a preset to start from, in place of the defaults.
        """
        # Presets are configs themselves, and so cannot be imported before this class exists.
        return importlib.import_module("jaxppo._tools.from_dict").config_from(nested, cls)

    def build(self) -> contextlib.AbstractContextManager[Task[AgentType]]:
        """Opens the task, and what it needs, such as envs, for as long as the context lasts.

        If `run_dir` holds a run, the task keeps what that began with, such as a model's commit.
        """
        processes.connect(self.coordinator, self.num_processes, self.process_id)
        return _Unopened(self._open(self._stored()))

    def _open(
        self, stored: Mapping[str, Any] | None
    ) -> contextlib.AbstractContextManager[Task[AgentType]]:
        """Opens the task. `stored` is the record of the run that it resumes, if there is one."""
        raise NotImplementedError

    def _stored(self) -> Mapping[str, Any] | None:
        """Returns the run's entries under `agent`, over those under `config`; or else None."""
        # The runner says what is wrong with a record, and refuses one of another kind.
        with contextlib.suppress(OSError, ValueError):
            record = RunFolder(self.run_dir).read() if self.run_dir else None
            if record and str(record["config"]["type"]).strip("<>") == type(self).__name__:
                return record["config"] | record["agent"]
        return None


class _Unopened(contextlib.AbstractContextManager[Any]):
    """A task's context, whose error says what to do if it is taken for the task itself."""

    def __init__(self, context: contextlib.AbstractContextManager[Any]) -> None:
        self._context = context

    @compilation_cache.enabled()
    def __enter__(self) -> Any:
        return self._context.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._context.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A task has to be opened: `with config.build() as task: task.{name}`."
        )
