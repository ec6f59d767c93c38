"""A sweep's folder: `sweep.json`, `summary.json`, and an ordinary run for each member."""

import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxppo._store.folder import DamagedRecord, RunFolder, read_record, reporting_damage
from jaxppo._tools.sweeps.damage import damage_of
from jaxppo._tools.sweeps.grid import Point
from jaxppo._utils import files
from jaxppo._utils.files import local_path
from jaxppo._utils.messages import TrainingWarning, printable
from jaxppo.run import check_usable, has_same_value

_FORMAT_VERSION = 1
_SUMMARY_KEYS = {"format_version", "metric", "confidence", "rows"}


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "run_dir")
        self.record = self.path / "sweep.json"
        self.summary = self.path / "summary.json"

    def members(self) -> dict[Path, dict[str, str]]:
        """Returns each member's folder, which may not exist yet, and its labels."""
        record = read_record(self.record, _FORMAT_VERSION)
        with reporting_damage(self.record):
            return {
                self.path / Path(name).name: {p: str(text) for p, text in labels.items()}
                for name, labels in record["members"].items()
            }

    def matched(self, points: Sequence[Point]) -> list[Point]:
        """Gives an unnamed value the label that it had here, wherever it now stands in the grid."""
        unnamed = {path for point in points for path in point.unnamed}
        if not (unnamed and RunFolder(self.path).holds_a_sweep()):
            return list(points)
        begun = {p: labels for p, labels in self._listed(points).items() if _is_readable(p)}
        renamed: dict[tuple[str, str], str] = {}
        for path in unnamed:
            earlier = {labels[path]: member for member, labels in begun.items() if path in labels}
            renamed |= {(path, a): b for a, b in _labels_among(earlier, points, path).items()}
        return [p.relabelled({x: renamed[x, p.labels[x]] for x in p.unnamed}) for p in points]

    def check_usable(self, points: Sequence[Point]) -> None:
        """Refuses, before any member trains, a folder that one of them could not use."""
        if RunFolder(self.path).record.exists() and not RunFolder(self.path).holds_a_sweep():
            raise FileExistsError(f"{self.path} holds a single run. Choose another run_dir.")
        listed = self._listed(points) if self.record.exists() else {}
        if self.record.exists():
            before, now = sorted(next(iter(listed.values()), {})), sorted(points[0].labels)
            if before != now:
                raise ValueError(
                    f"{self.path} holds a sweep over {', '.join(before)}, and this one is over "
                    f"{', '.join(now)}. Choose another run_dir."
                )
        elif os.path.lexists(self.summary):
            raise FileExistsError(
                f"{self.path} holds a summary.json, but no sweep.json. Choose another run_dir."
            )
        files.check_writable(self.path)
        for point in points:
            member = RunFolder(self.path / point.name)
            try:
                check_usable(member, point.config, kept=point.labels)
            except (OSError, ValueError):
                if not (member.path in listed and damage_of(member)):
                    raise

    def write_summary(self, content: dict[str, Any]) -> None:
        if os.path.lexists(self.summary) and files.json_keys(self.summary) != _SUMMARY_KEYS:
            files.set_aside(self.summary)
        files.write_json(self.summary, {"format_version": _FORMAT_VERSION} | content)

    @contextlib.contextmanager
    def claimed(self, points: Sequence[Point]) -> Iterator[None]:
        """Locks the folder and lists the members. A new list is removed if no member starts."""
        with RunFolder(self.path).locked():
            self._set_aside_damaged_record()
            is_new = not self.record.exists()
            record = {} if is_new else read_record(self.record, _FORMAT_VERSION)
            earlier = {} if is_new else self.members()
            members = {path.name: labels for path, labels in earlier.items() if path.exists()}
            members |= {point.name: point.labels for point in points}
            files.write_json(
                self.record, {"format_version": _FORMAT_VERSION, **record, "members": members}
            )
            try:
                yield
            finally:
                if is_new and not any((self.path / name).exists() for name in members):
                    self.record.unlink()

    def _listed(self, points: Sequence[Point]) -> dict[Path, dict[str, str]]:
        """Returns the members on record. The grid stands in for a damaged record of this sweep."""
        try:
            return self.members()
        except DamagedRecord:
            members = {self.path / point.name: point.labels for point in points}
            if not any(map(_is_readable, members)):  # The file may be another tool's.
                raise
            return members

    def _set_aside_damaged_record(self) -> None:
        try:
            if self.record.exists():
                self.members()
        except DamagedRecord as error:
            kept = files.set_aside(self.record, warn=False)
            message = (
                f"{error}. It is kept as {kept.name}, and a new one lists this grid's members. "
                "To list those of an earlier grid too, sweep over that again."
            )
            warnings.warn(printable(message), TrainingWarning, stacklevel=6)


def _is_readable(member: Path) -> bool:
    """Returns whether a member's run.json can be read. `check_usable` reports why not."""
    with contextlib.suppress(OSError, ValueError):
        return bool(RunFolder(member).read())
    return False


def _labels_among(
    earlier: Mapping[str, Path], points: Sequence[Point], path: str
) -> dict[str, str]:
    """Maps each label of one field to that of an earlier member with its value, or to a new one."""
    records = {text: RunFolder(member).read() for text, member in earlier.items()}
    configs = {p.labels[path]: p.config for p in points if path in p.unnamed}
    found = {}
    for text, config in configs.items():
        own_first = sorted(records, key=lambda old: old != text)
        if old := next((x for x in own_first if has_same_value(records[x], config, path)), None):
            found[text] = old
            del records[old]
    taken = {*earlier, *(p.labels[path] for p in points)}
    for text in (x for x in configs if x not in found):
        # A lone function that has been edited keeps its member, which then refuses it by name.
        stem = re.sub(r"-\d+$", "", text)
        is_free = text not in earlier or (text == stem and text in records)
        numbered = (f"{stem}-{n}" for n in itertools.count(1))
        found[text] = text if is_free else next(x for x in numbered if x not in taken)
        taken.add(found[text])
    return found
