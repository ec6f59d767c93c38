"""`jaxppo sweep`."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from jaxppo._config.overrides import is_null, read_value, value_at
from jaxppo._config.settings import Settings
from jaxppo._tools.sweeps import sweep
from jaxppo._utils.messages import printable
from jaxppo.cli._flags import parse, subject, typed_value
from jaxppo.cli._sources import SOURCE, WANTED, find_config_and_grid

_EXAMPLE = "--grid seed=0..7 learning_rate=1e-4,1e-3"
_DESCRIPTION = f"""Trains every combination of some values, or resumes the sweep in --run-dir.
--grid FIELD=VALUES ... lists them: {_EXAMPLE}
A TOML file may hold them in a [grid] table.
--chunk-size N trains at most N members at once.
--folders gives every member of a large sweep its folder, and --no-folders packs a small one.
The other flags are those of jaxppo train."""
_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)")


def run(arguments: list[str]) -> None:
    source, rest = subject(arguments, WANTED)
    parser = argparse.ArgumentParser("jaxppo sweep", add_help=False, allow_abbrev=False)
    parser.add_argument("--grid", nargs="+", action="extend", default=[])
    parser.add_argument("--chunk-size", "--chunk_size", type=int)
    parser.add_argument("--folders", action=argparse.BooleanOptionalAction)
    own, flags = parser.parse_known_args(rest)
    base, table = find_config_and_grid(source, flags)
    config = parse(base, flags, f"jaxppo sweep {source or SOURCE}", _DESCRIPTION)
    given = _by_path(_from_file(table)) | _by_path(map(_from_flag, own.grid))
    if not given:
        raise ValueError(f"There is nothing to sweep. Add a grid, as in {_EXAMPLE}.")
    grid = {path: _converted(config, path, values) for path, values in given.items()}
    try:
        sweep(config, grid, chunk_size=own.chunk_size, folders=own.folders)
    except Exception as error:
        for note in getattr(error, "__notes__", ()):
            print(printable(note), file=sys.stderr)
        raise


def _by_path(entries: Iterable[tuple[str, Iterable[Any]]]) -> dict[str, Iterable[Any]]:
    grid = {}
    for name, values in entries:
        if (path := name.strip().replace("-", "_")) in grid:
            raise ValueError(f"The grid has {path} twice; list all its values in one place.")
        grid[path] = values
    return grid


def _from_file(table: Any, prefix: str = "") -> Iterator[tuple[str, Iterable[Any]]]:
    if not isinstance(table, dict):
        raise ValueError(f"grid is {table!r}, but must be a [grid] table of lists.")
    for name, values in table.items():
        if isinstance(values, dict):
            yield from _from_file(values, f"{prefix}{name}.")
        elif isinstance(values, str):
            yield prefix + name, _values(prefix + name, values)
        else:
            yield prefix + name, values if isinstance(values, list) else [values]


def _from_flag(text: str) -> tuple[str, Iterable[Any]]:
    name, equals, values = text.partition("=")
    if not equals:
        raise ValueError(
            f"--grid got a word with no =. Write FIELD=VALUES without spaces: {_EXAMPLE}."
        )
    return name, _values(name, values)


def _values(name: str, text: str) -> Iterator[Any]:
    """Reads values between commas: ranges with both ends included, TOML values, or bare words."""
    pending = ""
    for piece in text.split(","):
        pending += piece
        if sum(map(pending.count, "[{")) > sum(map(pending.count, "]}")):
            pending += ","
            continue
        word, pending = pending.strip(), ""
        if not word:
            raise ValueError(f"The grid's {name} has an empty value.")
        if ends := _RANGE.fullmatch(word):
            if int(ends[1]) > int(ends[2]):
                raise ValueError(f"The grid's {name} has {word}; put the lower end first.")
            yield from range(int(ends[1]), int(ends[2]) + 1)
        else:
            yield typed_value(word)
    if pending:
        raise ValueError(f"The grid's {name} has a bracket that is not closed.")


def _converted(config: Settings, path: str, values: Iterable[Any]) -> Iterator[Any]:
    """Gives "none", tables and module:function the meaning that they have in a TOML file."""
    for value in values:
        if isinstance(value, dict) or is_null(value) or (isinstance(value, str) and ":" in value):
            parent, _, name = path.rpartition(".")
            owner = value_at(config, parent) if parent else config
            value = read_value(owner, name, value)
        yield value
