"""The warning for a run that goes on, but probably not well."""

import warnings


class TrainingWarning(UserWarning):
    """The run goes on, but probably not well. Each kind is given once in a run."""


class Once:
    """Gives each kind of warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __contains__(self, kind: str) -> bool:
        return kind in self._given

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, TrainingWarning, 2)
