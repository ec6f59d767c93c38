"""What a callback sees, and what it can change."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Generic

import jax
import numpy as np

from jaxppo._config.run_settings import RunSettings
from jaxppo._store import declarations
from jaxppo._update import named_coefficients
from jaxppo.run.changes import Changes, to_json
from jaxppo.task import AgentType, Envs, Task, TrainState, weights_of
from jaxppo.types import Metrics


@dataclasses.dataclass
class Access:
    """A run, for as long as its callbacks are being called."""

    config: RunSettings
    task: Task
    state: TrainState
    changes: Changes
    is_open: bool = True

    def check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError(
                "This Progress is from a callback that has ended. Use the current one."
            )

    def coefficients(self) -> dict[str, Any]:
        learner = self.state.learner
        learner = learner.replace(coefficients=learner.coefficients | self.changes.pending)
        return jax.device_get(dict(self.task.learner.variables(learner).coefficients))


@dataclasses.dataclass(frozen=True)
class Progress(Generic[AgentType]):
    """What a callback gets after each iteration."""

    iteration: int
    steps: int
    metrics: Metrics
    """What this iteration logs. `episode/return` is absent if no episode ended."""
    _row: Metrics = dataclasses.field(repr=False)
    _access: Access = dataclasses.field(repr=False)

    @functools.cached_property
    def agent(self) -> AgentType:
        """A snapshot of the policy. Ask for it during the callback; it can then be kept."""
        return self._access.task.hooks.make_agent(weights_of(self._access.state))

    @property
    def state(self) -> TrainState:
        """The run's own arrays, which the next iteration may overwrite. Copy what you keep."""
        return self._access.state

    @property
    def coefficients(self) -> dict[str, Any]:
        """Each coefficient's value at the next gradient step."""
        return {
            name: x.item() if x.ndim == 0 else x for name, x in self._access.coefficients().items()
        }

    @property
    def envs(self) -> "EnvHandle":
        """The envs that the run trains in, wherever they are."""
        if not self._access.task.hooks.envs:
            raise ValueError("This run does not train in envs.")
        return EnvHandle(self._access.task.hooks.envs, self._access)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Adds numbers to this iteration's logs. NaN stands for nothing to log."""
        self._access.check_open()
        for name, value in {**(metrics or {}), **more}.items():
            if not isinstance(name, str) or not name or name == "steps" or name in self._row:
                raise ValueError(f"The metric {name!r} is taken or is no name. Choose another.")
            number = _as_number(value)
            if number is None:
                raise ValueError(f"The metric {name!r} is {value!r:.100}, but must be one number.")
            if math.isfinite(number):
                self._row[name] = self.metrics[name] = number

    def set_coefficient(self, name: str, value: float | None) -> None:
        """Sets one from the next iteration on. None gives it back to the config or its schedule."""
        self._access.check_open()
        changes = self._access.changes
        if name not in changes.first:
            raise named_coefficients.unknown(name, changes.first)
        number = changes.first[name] if value is None else _as_number(value)
        field = self._access.config.__dataclass_fields__.get(name)
        limit = field.metadata["limit"] if field else None
        if value is not None and (number is None or not abs(number) <= np.finfo("f").max):
            raise ValueError(f"{name} is {value!r:.100}, but must be a finite number, or None.")
        if value is not None and limit and not limit.holds(number):
            raise ValueError(f"{name} is {value!r}, but must be {limit.wording}.")
        changes.pending[name] = np.float32(number)


class EnvHandle:
    """Reaches every training env. A resumed run makes the same changes again, in order."""

    def __init__(self, envs: Envs, access: Access) -> None:
        self._envs, self._access = envs, access

    def get(self, name: str) -> list[Any]:
        """Returns an attribute of each env in this process."""
        self._access.check_open()
        return self._envs.get(name, self._access.state.coefficients | self._access.changes.pending)

    def set(self, name: str, value: Any) -> None:
        """Sets an attribute of each env. A JAX env takes numbers and arrays."""
        self._access.check_open()
        stored = _stored(value, f"The value for {name!r}")
        if coefficients := self._envs.set(name, value):
            self._access.changes.pending |= coefficients
        else:
            self._access.changes.remember_set(name, stored)

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls a method of each Gymnasium env, and returns the results."""
        self._access.check_open()
        stored = _stored((arguments, declarations.Keywords(keywords)), f"Each argument of {name!r}")
        results = self._envs.call(name, *arguments, **keywords)
        self._access.changes.remember_call(name, stored)
        return results


def _stored(value: Any, what: str) -> Any:
    try:
        return to_json(value)
    except TypeError as error:
        raise TypeError(
            f"{what} is stored for a resume, and so must be plain data: numbers, text, small "
            f"arrays, and lists, tuples or dicts of those. {error} is not."
        ) from None


def _as_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(np.reshape(value, ()))
    except (TypeError, ValueError):
        return None
