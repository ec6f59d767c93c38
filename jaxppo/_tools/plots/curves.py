"""Finds runs, groups those that differ only in their seed, and averages their curves."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxppo._env_task import Config
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps import SweepFolder, caption, label, weights_of, without_seed
from jaxppo._utils.files import local_path
from jaxppo.networks import CNN, MLP
from jaxppo.run import read_history

History = Mapping[str, np.ndarray]

_MAX_FIELDS = 3
_FREE = {f.name for f in dataclasses.fields(Config) if f.metadata["free_on_resume"]}
# These do not change what a run learns. The budget does, if rates are annealed.
_INCIDENTAL = _FREE - {"total_steps", "agent_groups"} | {"seed"}
# By type, the fields that a run's record leaves out while they have their default.
_UNSTORED = {
    kind.__name__: {
        f.name: f.default for f in dataclasses.fields(kind) if f.metadata.get("stored_if_set")
    }
    for kind in (MLP, CNN)
}


class _Found(NamedTuple):
    folder: RunFolder
    fields: dict[str, str]
    seed: Any
    swept: list[str]
    history: History


def find_groups(paths: Iterable[str | os.PathLike[str]]) -> dict[str, list[History]]:
    """Returns the histories of each setting's seeds, under a name that tells it from the others."""
    folders = [local_path(path, "A folder to plot") for path in paths]
    runs = {run.folder.path.resolve(): run for folder in folders for run in _runs_in(folder)}
    differing = _telling_fields(list(runs.values()))
    settings = collections.defaultdict(list)
    for run in runs.values():
        settings[caption({n: run.fields[n] for n in differing if n in run.fields})].append(run)
    groups: dict[str, list[History]] = {}
    for name, members in settings.items():
        # Two runs with one seed are no independent samples, and may differ in unstored code.
        if len({str(run.seed) for run in members}) < len(members):
            repeats = collections.defaultdict(list)
            for run in members:
                in_sweep = RunFolder(run.folder.path.parent).holds_a_sweep()
                repeats[run.folder.path.parent if in_sweep else run.folder.path].append(run)
            parts = {f"{name} {path}".strip(): part for path, part in repeats.items()}
        else:
            parts = {name or members[0].fields.get("env") or members[0].fields["type"]: members}
        for text, part in parts.items():
            groups[text] = [run.history for run in part]
    return groups


def resample(
    histories: Sequence[History], metric: str, x: str, points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Averages each run within equal stretches of `x`, and returns `[n]` places and `[runs, n]`.

    A run is interpolated where it logged nothing, and is NaN before its first and after its last.
    """
    series = []
    for history in histories:
        if metric in history and (weights := weights_of(history, metric)).any():
            series.append(
                [column[weights > 0] for column in (history[x], history[metric], weights)]
            )
    if not series:
        return np.empty(0), np.empty((0, 0))
    places = np.concatenate([xs for xs, _, _ in series]).astype(float)
    stretch = (places.max() - places.min()) / points or 1.0

    def averages(xs: np.ndarray, ys: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray]:
        bins = np.minimum((xs - places.min()) // stretch, points - 1).astype(int)
        totals = np.bincount(bins, weights, points)
        filled = np.flatnonzero(totals)
        return filled, np.bincount(bins, ys * weights, points)[filled] / totals[filled]

    bins, centres = averages(places, places, np.ones_like(places))
    centre_of = dict(zip(bins, centres, strict=True))
    rows = []
    for one in series:
        own, means = averages(*one)
        rows.append(np.interp(centres, [centre_of[b] for b in own], means, np.nan, np.nan))
    return centres, np.array(rows)


def _telling_fields(runs: list[_Found]) -> list[str]:
    """The fields in which the runs differ, less any that a long list can do without."""

    def count(names: list[str]) -> int:
        return len({tuple(run.fields.get(name) for name in names) for run in runs})

    # A field that only some kinds of run have does not tell runs apart; their type does.
    kept = [
        name
        for name in dict.fromkeys(name for run in runs for name in run.fields)
        if len({run.fields[name] for run in runs if name in run.fields}) > 1
    ]
    settings, wanted = count(kept), {"type", "env"}.union(*(run.swept for run in runs))
    for name in reversed([name for name in kept if name not in wanted]):
        rest = [other for other in kept if other != name]
        if len(kept) > _MAX_FIELDS and count(rest) == settings:
            kept = rest
    return kept


def _runs_in(path: Path) -> list[_Found]:
    if not path.is_dir():
        reason = "is not a folder" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {reason}; give the folder of a run or a sweep.")
    runs = list(_own_runs(path))
    if not runs:
        runs = [run for child in sorted(path.iterdir()) for run in _own_runs(child)]
    if not runs:
        raise FileNotFoundError(f"{path} holds no run or sweep that has logged an iteration.")
    return runs


def _own_runs(path: Path) -> Iterator[_Found]:
    sweep = SweepFolder(path)
    members: dict[Path, dict[str, str]] = {path: {}}
    if sweep.record.is_file() and (
        RunFolder(path).holds_a_sweep() or not RunFolder(path).record.exists()
    ):
        members |= sweep.members()
    for member, labels in members.items():
        folder = RunFolder(member)
        if folder.record.is_file() and folder.metrics.is_file() and folder.metrics.stat().st_size:
            try:
                config, history = folder.read()["config"], read_history(folder.metrics)
            except ValueError as error:
                if member == path:
                    raise
                message = f"The plots leave out the member {member.name}. {error}"
                warnings.warn(message, stacklevel=2)
                continue
            fields = _flatten({n: value for n, value in config.items() if n not in _INCIDENTAL})
            # A sweep's labels tell schedules and optimisers apart, which run.json cannot.
            for swept, text in without_seed(labels).items():
                fields = {n: x for n, x in fields.items() if not n.startswith(f"{swept}.")}
                fields[swept] = text
            yield _Found(folder, fields, config.get("seed"), list(labels), history)


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Gives each stored value a dotted name. A table's own name holds its kind, or its keys."""
    fields = {}
    for name, value in table.items():
        path = prefix + name
        if not isinstance(value, dict):
            fields[path] = label(value)
        elif "sha256" in value:
            fields[path] = str(value["sha256"])[:8]
        else:
            kind = value.get("callable") or value.get("type")
            fields[path] = str(kind).strip("<>") if kind else label(value)
            inner = {key: x for key, x in value.items() if key not in ("callable", "type")}
            fields |= _flatten(_UNSTORED.get(str(kind), {}) | inner, f"{path}.")
    return fields
