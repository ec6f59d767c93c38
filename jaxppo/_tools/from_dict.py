"""Makes a config from a nested dict. `from_dict` and the command line's TOML files share this."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any

import gymnasium

from jaxppo import presets
from jaxppo._config.fields import check_names, disinherited
from jaxppo._config.overrides import changed_by_table, is_null, unchecked
from jaxppo._config.settings import Settings
from jaxppo._env_task import Config
from jaxppo._utils.files import MAX_DEPTH, TOO_DEEP
from jaxppo._utils.messages import shown, suggest

PRESETS = [name.replace("_", "-") for name in presets.NAMES]
AUTO_INPUTS = (
    *("env", r"env_kwargs(\..+)?", r"(critic_)?network(\.type)?", "num_envs", "rollout_steps"),
    *("run_dir", "init_from", "devices", "coordinator", "num_processes", "process_id"),
)
"""Patterns for the fields that `presets.auto` needs before it can choose the others."""
BLANK = Config(env="", minibatches=1)
_RLHF_KEYS = {"model", "prompts", "reward", "tools", "max_turns"}
# An env's arguments may be containers that are more than their items.
_NO_TABLES = (bytearray, collections.deque, gymnasium.Space)


def config_from(
    nested: Any, kind: Any = None, with_flags: Callable[[Config], Config] = lambda x: x
) -> Any:
    """Returns the config that a nested dict describes.

    Args:
        nested: fields by name, and perhaps a `preset` or a `stage`.
        kind: the config's class. None: the keys decide.
        with_flags: applies the flags that `presets.auto` has to know.
    """
    if not hasattr(nested, "keys"):  # W&B's config is no Mapping.
        raise TypeError(f"from_dict takes a dict of fields, and got {shown(nested)}.")
    table = {str(key): x for key, x in _as_builtins(dict(nested)).items()}
    if (preset := table.pop("preset", None)) is None or is_null(preset):
        key, base = "stage", _defaults(table, kind)
    else:
        key, base = "preset", _auto(table, with_flags) if preset == "auto" else _preset(preset)
    if kind and not isinstance(base, kind):
        found = type(base).__name__
        raise ValueError(f"{key} names a {found}, not a {kind.__name__}. Use {found}.from_dict.")
    return changed_by_table(base, table)


def _preset(name: Any) -> Settings:
    """Returns a preset by its name, which may have - for _."""
    if not isinstance(name, str):
        raise ValueError(f"preset is {shown(name)}, but must be a name, such as 'cartpole'.")
    if name in gymnasium.registry:
        raise ValueError(f'{name!r} is an env. Set preset = "auto" and env = "{name}".')
    if name.replace("_", "-") in PRESETS:
        return getattr(presets, name.replace("-", "_"))
    advice = suggest(name, [*PRESETS, *gymnasium.registry])
    if not advice.endswith("?") or "." in name:
        advice = f"The presets are {', '.join(PRESETS)}."
    advice += " Name your own env as module:function." * ("." in name)
    raise ValueError(f"{name!r} is no preset, env or .toml file. {advice}")


def _as_builtins(value: Any, depth: int = 0) -> Any:
    """Copies containers such as Hydra's into dicts and lists, which resolves interpolations."""
    if not isinstance(value, Mapping | MutableSequence) or isinstance(value, _NO_TABLES):
        return value
    if isinstance(value, dict | list) and type(value) not in (dict, list):  # A defaultdict, say.
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _as_builtins(value[key], depth + 1) for key in value}
    return [_as_builtins(item, depth + 1) for item in value]


def _auto(table: dict[str, Any], with_flags: Callable[[Config], Config]) -> Config:
    pattern = "|".join(AUTO_INPUTS)
    inputs = {key: x for key, x in table.items() if re.fullmatch(pattern, key.replace("-", "_"))}
    for name, network in inputs.items():  # A network's other keys change auto's choice.
        if name.endswith("network") and isinstance(network, dict):
            inputs[name] = {key: x for key, x in network.items() if key == "type"}
    # It comes last, because a network's type alone need not be the agent's whole network.
    start: Any = {key: inputs.pop(key) for key in ("init_from", "init-from") if key in inputs}
    config = disinherited(with_flags(changed_by_table(changed_by_table(BLANK, inputs), start)))
    fields = {name: x for name, x in vars(config).items() if x != getattr(BLANK, name)}
    if "env" not in fields:
        raise ValueError(
            "auto needs an env. Set env, or give its name alone: jaxppo train Hopper-v5."
        )
    return presets.auto(**fields)


def _defaults(table: dict[str, Any], kind: Any) -> Any:
    """Returns an unchecked config, once it is sure that the table has the required fields."""
    stage = table.pop("stage", None)
    names = dict.fromkeys(key.partition(".")[0].replace("-", "_") for key in table)
    if stage is not None or (not kind and "data" in names and "env" not in names):
        kind = _class_of_stage(stage)
    elif not kind:
        kind = _class_of_stage("rlhf") if names.keys() & _RLHF_KEYS else Config
    check_names(kind, names)
    if kind is Config and "env" not in names:
        raise ValueError('it must set env, as in env = "CartPole-v1", or model, or preset.')
    fields = {x.name: x for x in dataclasses.fields(kind)}
    needed = [n for n, x in fields.items() if x.default is x.default_factory is dataclasses.MISSING]
    if "prompts" in fields and "env" not in names:
        needed += ["prompts", "reward"]
    if missing := [name for name in needed if name not in names]:
        raise ValueError(f"{kind.__name__} needs {', '.join(needed)}; set {missing[0]} too.")
    return unchecked(kind)


def _class_of_stage(stage: Any) -> Any:
    from jaxppo.lm import STAGES, RLHFConfig

    classes = {**STAGES, "rlhf": RLHFConfig}
    if not (isinstance(stage, str) and stage in classes):
        found = "it has data, and so" if stage is None else f"stage is {stage!r}, but it"
        raise ValueError(f'{found} must set stage = "sft", "reward" or "dpo".')
    return classes[stage]
