"""A sweep's folder: `sweep.json`, `summary.json`, and an ordinary run for each member."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxppo._paths import local_path
from jaxppo._study.grid import Point
from jaxppo.run._folder import RunFolder, write_json

_FORMAT_VERSION = 1


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "run_dir")
        self.record = self.path / "sweep.json"
        self.summary = self.path / "summary.json"

    def members(self) -> dict[Path, dict[str, str]]:
        """Returns each member's folder, which may not exist yet, and its labels."""
        try:
            record = json.loads(self.record.read_text(encoding="utf-8-sig"))
            if (version := record["format_version"]) <= _FORMAT_VERSION:
                return {
                    self.path / Path(name).name: {p: str(text) for p, text in labels.items()}
                    for name, labels in record["members"].items()
                }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.record} is damaged: {error!r}") from None
        raise ValueError(
            f"{self.path} has format version {version}, and this jaxppo reads up to "
            f"{_FORMAT_VERSION}. Upgrade jaxppo."
        )

    def check_usable(self, points: Sequence[Point]) -> None:
        """Refuses, before any member trains, a folder that one of them could not use."""
        if RunFolder(self.path).record.exists():
            raise FileExistsError(f"{self.path} holds a single run. Choose another run_dir.")
        if self.record.exists():
            before, now = sorted(next(iter(self.members().values()), {})), sorted(points[0].labels)
            if before != now:
                raise ValueError(
                    f"{self.path} holds a sweep over {', '.join(before)}, and this one is over "
                    f"{', '.join(now)}. Choose another run_dir."
                )
        elif self.summary.exists():
            raise FileExistsError(
                f"{self.path} holds a summary.json, but no sweep.json. Choose another run_dir."
            )
        for point in points:
            RunFolder(self.path / point.name).check_usable(point.config)

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_json(path, {"format_version": _FORMAT_VERSION} | content)

    @contextlib.contextmanager
    def claimed(self, points: Sequence[Point]) -> Iterator[None]:
        """Locks the folder and lists the members. If none ever starts, the list is removed."""
        with RunFolder(self.path).locked():
            is_new = not self.record.exists()
            self.summary.unlink(missing_ok=True)
            members = {point.name: point.labels for point in points}
            self.write(self.record, {"members": members})
            try:
                yield
            finally:
                if is_new and not any((self.path / name).exists() for name in members):
                    self.record.unlink()
