"""Finds the config that the name of an env, a preset or a TOML file stands for."""

import contextlib
import functools
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from jaxppo._config.settings import Settings
from jaxppo._env_task import Config
from jaxppo._tools.from_dict import AUTO_INPUTS, BLANK, config_from
from jaxppo._utils.files import MAX_DEPTH, TOO_DEEP, is_too_deep, local_path
from jaxppo.cli._flags import only, parse
from jaxppo.envs import names_an_env

SOURCE, WANTED = "ENV|PRESET|FILE.toml", "an env's name, a preset or a TOML file; see --help"
_MAX_FILE_BYTES = 1 << 20
# The parser's time and memory grow with the square of the number of a key's parts.
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}""", re.M
)


def find_config(source: str, flags: Sequence[str] = ()) -> Settings:
    """Returns the config before any flags. It reads `flags` only for what `auto` has to know."""
    config, grid = find_config_and_grid(source, flags)
    if grid:
        raise ValueError(f"{source} has a [grid] table. Run it with jaxppo sweep.")
    return config


def find_config_and_grid(source: str, flags: Sequence[str] = ()) -> tuple[Settings, Any]:
    if not source:  # Only the help is wanted.
        return Config(env="CartPole-v1"), {}
    path = local_path(source, "The config")
    with_flags = functools.partial(with_auto_inputs, flags)
    if path.suffix.lower() != ".toml":
        table = {"preset": "auto", "env": source} if names_an_env(source) else {"preset": source}
        return config_from(table, with_flags=with_flags), {}
    if not path.is_file():
        raise FileNotFoundError(f"The file {path} does not exist.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over 1 MiB, too large for a config.")
    try:
        table = _parse(path.read_text(encoding="utf-8-sig"))
        grid: Any = table.pop("grid", {})
        return config_from(table, with_flags=with_flags), grid
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def with_auto_inputs(flags: Sequence[str], base: Config = BLANK) -> Config:
    """Applies those of the flags that `presets.auto` has to know."""
    return parse(base, only(flags, AUTO_INPUTS), "jaxppo")


def _parse(text: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _LONG_KEY.search(text) and not is_too_deep(table := tomllib.loads(text)):
            return table
    raise ValueError(TOO_DEEP)
