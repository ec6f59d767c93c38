"""What the tests of a run's folder share."""

import os
from pathlib import Path

ODD_NAMES = [
    "[old] proj",
    "a*b?{c}",
    "50% #1 %20|&",
    'it\'s "so"',
    "two\nlines",
    "-rf",
    "~no such user",
    "résumé 実験",
    "back\\slash",
    "a.__lock",
    os.fsdecode(b"not utf-8 \xff"),
]


def contents(folder):
    """Each file's bytes, by its path inside the folder."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def stop_at(iteration):
    return [lambda progress: progress.iteration == iteration]
