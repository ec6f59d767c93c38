"""Finds runs, groups those that differ only in their seed, and averages their curves."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxppo._env_task import Config
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps import SweepFolder, caption, label, weights_of, without_seed
from jaxppo._utils.files import local_path
from jaxppo.run import read_history

History = Mapping[str, np.ndarray]

_MAX_FIELDS = _MAX_FOLDERS = 3  # In a name in the legend.
_FREE_ON_RESUME = {f.name for f in dataclasses.fields(Config) if f.metadata["free_on_resume"]}
# These do not change what a run learns. The budget does, if rates are annealed.
_IGNORED = _FREE_ON_RESUME - {"total_steps", "agent_groups"} | {"seed"}


class _LoggedRun(NamedTuple):
    path: Path
    fields: dict[str, str]
    seed: str
    swept: list[str]
    """The fields that its sweep varies, apart from the seed."""
    has_chosen_name: bool
    """False if it had no `run_dir`, so that its folder's name is only a time."""
    history: History


def find_groups(
    paths: Sequence[str | os.PathLike[str]], labels: Sequence[str] = ()
) -> dict[str, list[History]]:
    """Returns the histories that each line of a plot averages, under its name in the legend."""
    by_label = collections.defaultdict[str, dict[Path, _LoggedRun]](dict)
    for path, text in zip(paths, labels or [""] * len(paths), strict=True):
        runs = _runs_in(local_path(path, "A folder to plot"))
        by_label[text] |= {run.path.resolve(): run for run in runs}
    groups: dict[str, list[History]] = {}
    for text, found in by_label.items():
        lines = _named_lines(list(found.values()))
        for name, runs in lines:
            if text:
                name = f"{text}: {name}" if len(lines) > 1 else text
            while name in groups:  # A label may equal another line's name.
                name += "'"
            groups[name] = [run.history for run in runs]
    return groups


def resample(
    histories: Sequence[History], metric: str, x: str, points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Averages each run within equal bins of `x`. Returns the `[n]` centres and `[runs, n]` means.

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
    all_xs = np.concatenate([xs for xs, _, _ in series]).astype(float)
    bin_width = (all_xs.max() - all_xs.min()) / points or 1.0

    def averages(xs: np.ndarray, ys: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray]:
        bins = np.minimum((xs - all_xs.min()) // bin_width, points - 1).astype(int)
        totals = np.bincount(bins, weights, points)
        filled = np.flatnonzero(totals)
        return filled, np.bincount(bins, ys * weights, points)[filled] / totals[filled]

    bins, centres = averages(all_xs, all_xs, np.ones_like(all_xs))
    centre_of = dict(zip(bins, centres, strict=True))
    rows = []
    for one in series:
        own, means = averages(*one)
        rows.append(np.interp(centres, [centre_of[b] for b in own], means, np.nan, np.nan))
    return centres, np.array(rows)


def _named_lines(runs: list[_LoggedRun]) -> list[tuple[str, list[_LoggedRun]]]:
    """Groups the seeds of each setting, and names them by their folders or their swept values."""
    differing = _differing_fields(runs)
    by_setting = collections.defaultdict(list)
    for run in runs:
        by_setting[caption({n: run.fields[n] for n in differing if n in run.fields})].append(run)
    lines = [(setting, x) for setting, same in by_setting.items() for x in _by_distinct_seeds(same)]
    folders = [_folders_of(line, runs) for _, line in lines]
    root = os.path.commonpath([path.parent for paths in folders for path in paths])
    named = []
    for (setting, line), paths in zip(lines, folders, strict=True):
        names = [str(path.relative_to(root)) for path in paths]
        name = ", ".join(names if len(names) <= _MAX_FOLDERS else [names[0], "...", names[-1]])
        if setting and line[0].swept and len(line) == len(by_setting[setting]):
            name = setting
        elif setting and (line[0].swept or not line[0].has_chosen_name):
            name = f"{name}: {setting}"
        named.append((name, line))
    return named


def _by_distinct_seeds(runs: list[_LoggedRun]) -> list[list[_LoggedRun]]:
    """Splits runs that repeat a seed: by their parent folders if that is enough, or else singly.

    Such runs are not independent samples, and may differ in their code.
    """
    if len({run.seed for run in runs}) == len(runs):
        return [runs]
    by_parent = collections.defaultdict(list)
    for run in runs:
        by_parent[run.path.parent].append(run)
    if len(by_parent) == 1:
        return [[run] for run in runs]
    return [line for siblings in by_parent.values() for line in _by_distinct_seeds(siblings)]


def _folders_of(line: list[_LoggedRun], runs: list[_LoggedRun]) -> list[Path]:
    """Returns the line's sweep, or one folder that holds only its runs, or else each run's own."""
    shared = Path(os.path.commonpath([run.path.parent if run.swept else run.path for run in line]))
    if line[0].swept or sum(run.path.is_relative_to(shared) for run in runs) == len(line):
        return [shared]
    return [run.path for run in line]


def _differing_fields(runs: list[_LoggedRun]) -> list[str]:
    """Returns the fields in which the runs differ. A long list loses those that are redundant."""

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


def _runs_in(path: Path) -> list[_LoggedRun]:
    if not (RunFolder(path).record.is_file() or path.is_dir()):
        reason = "is not a folder" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {reason}; give the folder of a run or a sweep.")
    runs = list(_own_runs(path))
    if not runs:
        runs = [run for child in sorted(path.iterdir()) for run in _own_runs(child)]
    if not runs:
        raise FileNotFoundError(f"{path} holds no run or sweep that has logged an iteration.")
    return runs


def _own_runs(path: Path) -> Iterator[_LoggedRun]:
    sweep = SweepFolder(path)
    members: dict[Path, dict[str, str]] = {path: {}}
    if sweep.record.is_file() and (
        RunFolder(path).holds_a_sweep() or not RunFolder(path).record.exists()
    ):
        members |= sweep.members()
    for member, labels in members.items():
        try:
            config, history = _logged(member, sweep)
        except ValueError as error:
            if member == path:
                raise
            warnings.warn(f"The plots leave out the member {member.name}. {error}", stacklevel=2)
            continue
        if history:
            fields = _flatten({n: value for n, value in config.items() if n not in _IGNORED})
            # A sweep's labels tell schedules and optimisers apart, which run.json cannot.
            swept = without_seed(labels)
            inner = tuple(f"{name}." for name in swept)
            fields = {n: x for n, x in fields.items() if not n.startswith(inner)} | swept
            seed, is_named = str(config.get("seed")), bool(config.get("run_dir"))
            absolute = Path(os.path.abspath(member))  # noqa: PTH100 - a link keeps its own name.
            yield _LoggedRun(absolute, fields, seed, list(swept), is_named, history)


def _logged(member: Path, sweep: SweepFolder) -> tuple[dict[str, Any], History]:
    """Returns a run's config and history, if it has any. A whole sweep is not unpacked for that."""
    if member != sweep.path and RunFolder.is_vacant(member):
        run = sweep.packs.read(member.name)
        return (run.listing.record["config"], run.history()) if run else ({}, {})
    folder = RunFolder(member)
    if folder.record.is_file() and folder.metrics.is_file() and folder.metrics.stat().st_size:
        return folder.read()["config"], read_history(folder.metrics)
    return {}, {}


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
            fields |= _flatten(inner, f"{path}.")
    return fields
