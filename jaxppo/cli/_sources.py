"""Finds the config that a preset's name or a TOML file stands for."""

import contextlib
import dataclasses
import re
import tomllib
import types
from typing import Any

from jaxppo import presets
from jaxppo._fields import alternatives, suggest
from jaxppo._nesting import MAX_DEPTH, TOO_DEEP, is_too_deep
from jaxppo._paths import local_path
from jaxppo._settings import Settings
from jaxppo.cli._flags import blank, optional_part
from jaxppo.config import Config
from jaxppo.networks._specs import from_table

PRESETS = [name.replace("_", "-") for name in presets.__all__]
_MAX_FILE_BYTES = 1 << 20
# The parser's time and memory grow with the square of the number of a key's parts.
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}""", re.M
)
_LANGUAGE_FIELDS = ("model", "prompts", "reward")


def find_config(source: str) -> Settings:
    config, grid = find_config_and_grid(source)
    if grid:
        raise ValueError(f"{source} has a [grid] table. Run it with jaxppo sweep.")
    return config


def find_config_and_grid(source: str) -> tuple[Settings, Any]:
    path = local_path(source, "The config")
    if path.suffix.lower() != ".toml":
        return _preset(source), {}
    if not path.is_file():
        raise FileNotFoundError(f"The file {path} does not exist.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over 1 MiB, too large for a config.")
    try:
        table = _parse(path.read_text(encoding="utf-8-sig"))
        grid = table.pop("grid", {})
        return _from_table(table), grid
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _LONG_KEY.search(text) and not is_too_deep(table := tomllib.loads(text)):
            return table
    raise ValueError(TOO_DEEP)


def _preset(name: str) -> Settings:
    if name.replace("_", "-") not in PRESETS:
        raise ValueError(f"{name!r} is neither a preset nor a .toml file. {suggest(name, PRESETS)}")
    return getattr(presets, name.replace("-", "_"))


def _from_table(table: dict[str, Any]) -> Settings:
    if "preset" in table:
        base = _preset(str(table.pop("preset")))
    elif "env" not in table and table.keys() & set(_LANGUAGE_FIELDS):
        base = _language_config(table)
    else:
        Config._check_names(key.replace("-", "_") for key in table)
        if "env" not in table:
            raise ValueError('it must set env, as in env = "CartPole-v1", or model, or preset.')
        base = Config(env=table["env"])
    return _changed(base, table)


def _language_config(table: dict[str, Any]) -> Settings:
    """Takes the fields that have no default out of the table."""
    from jaxppo.lm import RLHFConfig

    RLHFConfig._check_names(key.replace("-", "_") for key in table)
    if missing := [name for name in _LANGUAGE_FIELDS if name not in table]:
        raise ValueError(f"an RLHF run needs model, prompts and reward; set {missing[0]} too.")
    required = {name: table.pop(name) for name in _LANGUAGE_FIELDS}
    return RLHFConfig(**required | {"reward": _reward(required["reward"], None)})


def _reward(value: Any, old: Any) -> Any:
    from jaxppo.lm import RewardModel
    from jaxppo.lm._reward_tables import reward_from_table

    if not isinstance(value, dict):
        raise ValueError(f"reward is {value!r}, but must be a table: reward = {{model = ...}}.")
    names_a_reward = value.keys() & {"model", "function"} or dict in map(type, value.values())
    if isinstance(old, RewardModel) and not names_a_reward:
        value = dataclasses.asdict(old) | value
    return reward_from_table(value)


def _changed(base: Any, table: dict[str, Any]) -> Any:
    """Applies a table, whose keys may be spelled like flags, to a dataclass."""
    changes = {key.replace("-", "_"): value for key, value in table.items()}
    if len(changes) < len(table):
        raise ValueError("a field is set twice, once with - and once with _.")
    for field in dataclasses.fields(base):
        value, old = changes.get(field.name), getattr(base, field.name)
        part = optional_part(field)
        if isinstance(value, dict) and field.name == "network":
            changes[field.name] = from_table(value, old)
        elif field.name == "reward" and part and value is not None:
            changes[field.name] = _reward(value, old)
        elif isinstance(value, dict) and part and not isinstance(old, part):
            changes[field.name] = _changed(blank(part), value)
        elif isinstance(value, dict) and dataclasses.is_dataclass(old):
            changes[field.name] = _changed(old, value)
        elif value in ("None", "none") and types.NoneType in alternatives(field.type):
            changes[field.name] = None  # TOML has no null.
    return dataclasses.replace(base, **changes)
