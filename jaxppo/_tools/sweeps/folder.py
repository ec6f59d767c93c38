"""A sweep's folder: `sweep.json`, `summary.json`, and each member as a run or in a pack."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxppo._store import lock
from jaxppo._store.folder import DamagedRecord, RunFolder, read_record, reporting_damage
from jaxppo._store.packs import Packs
from jaxppo._tools.sweeps.damage import damage_of
from jaxppo._tools.sweeps.grid import Point, setting_of
from jaxppo._utils import files
from jaxppo._utils.files import local_path
from jaxppo._utils.messages import TrainingWarning, printable
from jaxppo.run import check_usable, compare, declared_in, has_same_value, unpack

_FORMAT_VERSION = 1
_FORMAT_WITH_PACKS = 2
_SUMMARY_KEYS = {"format_version", "metric", "confidence", "rows"}


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "run_dir")
        self.record = self.path / "sweep.json"
        self.summary = self.path / "summary.json"
        self.packs_members = False
        """Whether members that have no folder train without one, where they can."""

    @functools.cached_property
    def packs(self) -> Packs:
        return Packs(self.path)

    def with_folders(self) -> set[str]:
        """Names the members that have folders, whatever the packs hold of them."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        return {x for x in names if not (x in self.packs and RunFolder.is_vacant(self.path / x))}

    def unpack(self, points: Sequence[Point]) -> None:
        """Needs the folder to be claimed."""
        unpack(self.packs, (point.name for point in points))

    def members(self) -> dict[Path, dict[str, str]]:
        """Returns each member's folder, which may not exist yet, and its labels."""
        record = read_record(self.record, _FORMAT_WITH_PACKS)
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
        begun = {p: labels for p, labels in self._listed(points).items() if self.record_of(p)}
        renamed: dict[tuple[str, str], str] = {}
        for path in unnamed:
            earlier = {labels[path]: member for member, labels in begun.items() if path in labels}
            records = {text: self.record_of(member) for text, member in earlier.items()}
            renamed |= {(path, a): b for a, b in _labels_among(records, points, path).items()}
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
        own, unchanged = self.with_folders(), set[Any]()
        for point in points:
            if point.name not in own and self._is_new_or_unchanged(point, unchanged):
                continue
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
    def claimed(self, points: Sequence[Point], packs_members: bool) -> Iterator[None]:
        """Locks the folder and lists the members. A new list is removed if no member starts."""
        with RunFolder(self.path).locked(), contextlib.ExitStack() as locks:
            self.packs_members = packs_members
            self.packs.refresh()
            if has_packs := packs_members or bool(self.packs):
                # A folder that another process made from now on would fall behind its pack.
                locks.enter_context(lock.exclusive(self.packs.lock))
            self._set_aside_damaged_record()
            is_new = not self.record.exists()
            record = {} if is_new else read_record(self.record, _FORMAT_WITH_PACKS)
            earlier = {} if is_new else self.members()
            members = {
                path.name: labels for path, labels in earlier.items() if self._has_begun(path.name)
            }
            members |= {point.name: point.labels for point in points}
            version = _FORMAT_WITH_PACKS if has_packs else _FORMAT_VERSION
            files.write_json(self.record, record | {"format_version": version, "members": members})
            try:
                yield
            finally:
                if is_new and not any(map(self._has_begun, members)):
                    self.record.unlink()

    def record_of(self, member: Path) -> dict[str, Any]:
        """Returns its run.json, or nothing if that cannot be read. `check_usable` reports why."""
        if RunFolder.is_vacant(member):
            return self.packs.listing(member.name).record if member.name in self.packs else {}
        with contextlib.suppress(OSError, ValueError):
            return RunFolder(member).read()
        return {}

    def _has_begun(self, name: str) -> bool:
        return name in self.packs or (self.path / name).exists()

    def _is_new_or_unchanged(self, point: Point, unchanged: set[Any]) -> bool:
        """For a member without a folder. `unchanged` notes what need not be compared again."""
        if point.name not in self.packs:
            return True
        listing, config = self.packs.listing(point.name), point.config
        key = id(listing.shared_record), setting_of(point), listing.seed == config.seed
        if key not in unchanged:
            if compare(listing.record, config, declared_in(config), point.labels).refused:
                return False
            unchanged.add(key)
        return True

    def _listed(self, points: Sequence[Point]) -> dict[Path, dict[str, str]]:
        """Returns the members on record. The grid stands in for a damaged record of this sweep."""
        try:
            return self.members()
        except DamagedRecord:
            members = {self.path / point.name: point.labels for point in points}
            if not any(map(self.record_of, members)):  # The file may be another tool's.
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


def _labels_among(
    earlier: Mapping[str, Mapping[str, Any]], points: Sequence[Point], path: str
) -> dict[str, str]:
    """Maps each label of one field to that of an earlier member with its value, or to a new one."""
    records = dict(earlier)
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
