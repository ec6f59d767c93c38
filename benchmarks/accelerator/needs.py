"""Fails, and names what is missing, unless this Python has what the stages need."""

import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_UNUSED = ("tyro", "pyarrow", "crc32c")  # For the command line, Parquet, and quicker logs.


def installed(package):
    """Returns its version, or None."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def minimum_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    found = (re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in project["dependencies"])
    return {name: minimum for name, minimum in found if name not in _UNUSED}


def problem():
    """Says what this Python lacks, or returns None."""
    lacking = [
        f"{name}>={minimum}"
        for name, minimum in minimum_versions().items()
        if _numbers(installed(name) or "") < _numbers(minimum)
    ]
    if not lacking:
        return None
    return (
        f"{sys.executable} lacks {', '.join(lacking)}. To use that Python and the peers that it "
        f"has, run: {sys.executable} -m pip install -e {ROOT}"
    )


def _numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)]


if __name__ == "__main__":
    sys.exit(problem())
