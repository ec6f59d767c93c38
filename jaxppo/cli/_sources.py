"""Finds the config that the name of an env, a preset or a TOML file stands for."""

import contextlib
import re
import tomllib
from collections.abc import Sequence
from typing import Any

import gymnasium

from jaxppo import presets
from jaxppo._config.fields import check_names
from jaxppo._config.importing import import_named
from jaxppo._config.overrides import changed_by_table
from jaxppo._config.settings import Settings
from jaxppo._env_task import Config
from jaxppo._utils.files import MAX_DEPTH, TOO_DEEP, is_too_deep, local_path
from jaxppo._utils.messages import suggest
from jaxppo.cli._flags import only, parse
from jaxppo.envs import names_an_env

PRESETS = [name.replace("_", "-") for name in presets.NAMES]
SOURCE, WANTED = "ENV|PRESET|FILE.toml", "an env's name, a preset or a TOML file; see --help"
_MAX_FILE_BYTES = 1 << 20
# The parser's time and memory grow with the square of the number of a key's parts.
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}""", re.M
)
_EARLY_FLAGS = (
    *("env", r"env_kwargs(\..+)?", r"network(\.type)?", "num_envs", "rollout_steps", "run_dir"),
    *("devices", "coordinator", "num_processes", "process_id"),
)
_BLANK = Config(env="", minibatches=1)
_LANGUAGE_FIELDS = ("model", "prompts", "reward")


def find_config(source: str, flags: Sequence[str] = ()) -> Settings:
    """Some `flags` decide what `auto` chooses. The caller still has to apply them all."""
    config, grid = find_config_and_grid(source, flags)
    if grid:
        raise ValueError(f"{source} has a [grid] table. Run it with jaxppo sweep.")
    return config


def find_config_and_grid(source: str, flags: Sequence[str] = ()) -> tuple[Settings, Any]:
    if not source:  # Only the help is wanted.
        return Config(env="CartPole-v1"), {}
    path = local_path(source, "The config")
    if path.suffix.lower() != ".toml":
        if names_an_env(source):
            return _auto({"env": source}, flags), {}
        return _auto({}, flags) if source == "auto" else _preset(source), {}
    if not path.is_file():
        raise FileNotFoundError(f"The file {path} does not exist.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over 1 MiB, too large for a config.")
    try:
        table = _parse(path.read_text(encoding="utf-8-sig"))
        grid = table.pop("grid", {})
        return _from_table(table, flags), grid
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def early_fields(flags: Sequence[str], base: Config = _BLANK) -> dict[str, Any]:
    """Those that `presets.auto` needs to know."""
    config = parse(base, only(flags, _EARLY_FLAGS), "jaxppo")
    return {name: x for name, x in vars(config).items() if x != getattr(_BLANK, name)}


def _auto(table: dict[str, Any], flags: Sequence[str]) -> Config:
    early = {key: x for key, x in table.items() if _is_early(key)}
    if isinstance(network := early.get("network"), dict):  # Its other keys change auto's choice.
        early["network"] = {key: x for key, x in network.items() if key == "type"}
    fields = early_fields(flags, changed_by_table(_BLANK, early))
    if "env" not in fields:
        raise ValueError("auto needs an env. Give the env's name alone: jaxppo train Hopper-v5.")
    return presets.auto(**fields)


def _is_early(key: str) -> bool:
    return any(re.fullmatch(pattern, key.replace("-", "_")) for pattern in _EARLY_FLAGS)


def _parse(text: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _LONG_KEY.search(text) and not is_too_deep(table := tomllib.loads(text)):
            return table
    raise ValueError(TOO_DEEP)


def _preset(name: str) -> Settings:
    if name.replace("_", "-") not in PRESETS:
        advice = suggest(name, [*PRESETS, *gymnasium.registry])
        raise ValueError(
            f"{name!r} is no preset, env or .toml file. "
            + (
                advice
                if advice.endswith("?") and "." not in name
                else f"The presets are {', '.join(PRESETS)}."
            )
            + " Name your own env as module:function." * ("." in name)
        )
    return getattr(presets, name.replace("-", "_"))


def _from_table(table: dict[str, Any], flags: Sequence[str]) -> Settings:
    base: Settings
    if table.get("preset") == "auto":
        del table["preset"]
        base = _auto(table, flags)
    elif "preset" in table:
        base = _preset(str(table.pop("preset")))
    elif "stage" in table or ("data" in table and "env" not in table):
        base = _stage_config(table)
    elif table.keys() & {*_LANGUAGE_FIELDS, "tools", "max_turns"}:
        base = _language_config(table)
    else:
        check_names(Config, (key.replace("-", "_") for key in table))
        if "env" not in table:
            raise ValueError('it must set env, as in env = "CartPole-v1", or model, or preset.')
        base = Config(env=table["env"])
    return changed_by_table(base, table)


def _stage_config(table: dict[str, Any]) -> Settings:
    from jaxppo.lm import STAGES

    stage = table.pop("stage", None)
    if stage == "rlhf":
        return _language_config(table)
    if not (isinstance(stage, str) and stage in STAGES):
        found = "it has data, and so" if stage is None else f"stage is {stage!r}, but it"
        raise ValueError(f'{found} must set stage = "sft", "reward" or "dpo".')
    check_names(STAGES[stage], (key.replace("-", "_") for key in table))
    if missing := [name for name in ("model", "data") if name not in table]:
        raise ValueError(f"the stage {stage} needs model and data; set {missing[0]} too.")
    return STAGES[stage](model=table.pop("model"), data=table.pop("data"))


def _language_config(table: dict[str, Any]) -> Settings:
    """Takes the fields that a config cannot do without out of the table."""
    from jaxppo.lm import RLHFConfig, read_reward

    check_names(RLHFConfig, (key.replace("-", "_") for key in table))
    needed = ("model", "env") if "env" in table else _LANGUAGE_FIELDS
    if missing := [name for name in needed if name not in table]:
        raise ValueError(f"an RLHF run needs model, prompts and reward; set {missing[0]} too.")
    required = {name: table.pop(name) for name in needed}
    if "env" in required:
        return RLHFConfig(model=required["model"], env=import_named(required["env"]))
    required["reward"] = read_reward(required["reward"], None)
    return RLHFConfig(**required)
