"""Holds each hub model of a run to the commit that it had when the run began."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxppo._devices import processes
from jaxppo.lm.hub import model_files
from jaxppo.lm.rewards import RewardModel, reward_parts
from jaxppo.lm.stages.settings import RLHFSettings

Commits = Mapping[str, Mapping[str, Any]]
"""For each role that a hub model plays: its `model`, the `revision` asked for, and the `commit`."""


def stored_commit(
    commits: Commits, role: str, model: model_files.Source, revision: str | None
) -> Any:
    """The revision to read: the run's commit, unless another model or revision is asked for."""
    known = commits.get(role)
    if (
        known
        and known["model"] == model_files.absolute(model)
        and revision in (None, known["revision"])
    ):
        return known["commit"]
    return revision


def pin(config: RLHFSettings, stored: Commits) -> tuple[RLHFSettings, Commits]:
    """The config with a commit for each revision, the same in every process, and their record."""
    commits: dict[str, Any] = {}

    def pinned(role: str, holder: Any) -> Any:
        revision = stored_commit(stored, role, holder.model, holder.revision)
        commit = processes.by_first(functools.partial(_commit, holder.model, revision))
        if commit is None:
            return holder
        asked = holder.revision if revision == holder.revision else stored[role]["revision"]
        commits[role] = {"model": holder.model, "revision": asked, "commit": commit}
        return holder.replace(revision=commit)

    config, parts = pinned("model", config), reward_parts(config.reward)
    for name, part in parts.items():
        if isinstance(part.reward, RewardModel):
            parts[name] = dataclasses.replace(part, reward=pinned(f"reward.{name}", part.reward))
    if isinstance(config.critic, RewardModel):
        config = config.replace(critic=pinned("critic", config.critic))
    return config.replace(reward=parts), commits


def _commit(model: model_files.Source, revision: str | None) -> str | None:
    return model_files.snapshot(model, revision).commit
