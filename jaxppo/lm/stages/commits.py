"""Holds each model of a run to the commit, or the checkpoint, that it had when the run began."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxppo._devices import processes
from jaxppo.lm.hub import model_files

_COMMIT_LENGTH = 40

Commits = Mapping[str, Mapping[str, Any]]
"""For each role that has revisions: its `model`, the `revision` asked for, and the `commit`."""


def stored_commit(
    commits: Commits, role: str, model: model_files.Source, revision: str | None
) -> Any:
    """Returns the revision to read: the run's, unless another model or revision is asked for."""
    if not (known := commits.get(role)) or revision not in (None, known["revision"]):
        return revision
    name = model_files.absolute(model)
    # A run that has moved still has the checkpoint, whose number is far shorter than a commit.
    has_moved = len(known["commit"]) < _COMMIT_LENGTH and Path(name, "run.json").is_file()
    if has_moved or known["model"] == name:
        return known["commit"]
    return revision


class PinnedRevisions:
    """Gives each model a fixed revision, the same in every process, and keeps their record."""

    def __init__(self, stored: Commits) -> None:
        self._stored, self.commits = stored, dict[str, Any]()

    def pinned(self, role: str, holder: Any) -> Any:
        """Returns `holder`, a config or a `RewardModel`, with its revision fixed."""
        revision = stored_commit(self._stored, role, holder.model, holder.revision)
        commit = processes.by_first(functools.partial(_commit, holder.model, revision))
        if commit is None:
            return holder
        asked = holder.revision if revision == holder.revision else self._stored[role]["revision"]
        model = model_files.absolute(holder.model)
        self.commits[role] = {"model": model, "revision": asked, "commit": commit}
        return holder.replace(revision=commit)


def _commit(model: model_files.Source, revision: str | None) -> str | None:
    return model_files.snapshot(model, revision).revision
