"""Rewards as plain tables, for TOML files and for a run's record."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxppo._config.fields import check_names
from jaxppo._config.importing import import_named
from jaxppo._utils.messages import shown
from jaxppo.lm.data import arithmetic, one_short_sentence
from jaxppo.lm.hub import model_files
from jaxppo.lm.rewards.reward_model import RewardModel
from jaxppo.lm.rewards.scorer import Reward, Weighted, reward_parts
from jaxppo.lm.rewards.trl import from_trl

# A name in a run's record can stand for these alone, so reading one runs nobody else's code.
_BUILT_IN_REWARDS = {
    function.__name__: function for function in (one_short_sentence, arithmetic.exact_answer)
}


def read_reward(value: Any, old: Any) -> Reward:
    """Reads a config file's value. A table changes the old RewardModel unless it names one."""
    if not isinstance(value, dict | list | str):
        raise ValueError(
            f"reward is {shown(value)}, but must be a table, as in reward = {{model = ...}}, a "
            "'module:function', or a list of those."
        )
    if isinstance(value, list):
        return [_part(item, _built_in_or_imported) for item in value]
    if isinstance(value, str):
        return _part(value, _built_in_or_imported)
    names_a_reward = value.keys() & {"model", "function"} or _is_a_mix(value)
    if isinstance(old, RewardModel) and not names_a_reward:
        value = dataclasses.asdict(old) | value
    return reward_from_table(value, _built_in_or_imported)


def _built_in(name: Any) -> Callable[..., Any]:
    if str(name) not in _BUILT_IN_REWARDS:
        raise ValueError(
            f"the reward function is {shown(name)}, but the built-in ones are "
            f"{list(_BUILT_IN_REWARDS)}. A config file names your own as 'module:function', and "
            'a model as reward = {model = "..."}.'
        )
    return _BUILT_IN_REWARDS[name]


def _is_made(part: Any) -> bool:
    """Returns whether it is a reward already, as a part that `from_dict` gets may be."""
    return callable(part) or isinstance(part, RewardModel | Weighted)


def _built_in_or_imported(name: Any) -> Any:
    if _is_made(name):
        return name
    return import_named(name) if ":" in str(name) else _built_in(name)


def reward_from_table(table: Mapping[str, Any], find: Callable[[Any], Any] = _built_in) -> Reward:
    """Reads one part, or a table of them by name. A part has a `model` or a `function`."""
    if _is_a_mix(table):
        return {name: _part(part, find) for name, part in table.items()}
    return _part(table, find)


def _is_a_mix(table: Mapping[str, Any]) -> bool:
    texts = {name: part for name, part in table.items() if not isinstance(part, Mapping)}
    if not texts or texts.keys() & {"model", "function"}:
        return bool(table) and not texts
    changes_a_model = table.keys() <= {field.name for field in dataclasses.fields(RewardModel)}
    names = [x for x in texts.values() if not _is_made(x)]
    names_code = all(":" in str(x) or str(x) in _BUILT_IN_REWARDS for x in names)
    return names_code and not changes_a_model


def _part(given: Any, find: Callable[[Any], Any]) -> Any:
    table = given if isinstance(given, Mapping) else {"function": given}
    fields = {key.replace("-", "_"): value for key, value in table.items()}
    weight = fields.pop("weight", 1.0)
    if "function" not in fields:
        check_names(RewardModel, fields)
        if "model" not in fields:
            raise ValueError('a reward needs a model, as in model = "a hub name or a folder".')
        reward: Any = RewardModel(**fields)
    elif fields.keys() - {"function", "trl"} or not isinstance(fields.get("trl", False), bool):
        raise ValueError(
            f"the reward has {list(table)}, but a function takes only a weight, and trl = true."
        )
    else:
        reward = find(fields["function"])
        reward = from_trl(reward) if fields.get("trl") else reward
    return reward if weight == 1 else Weighted(reward, weight)


def reward_to_table(reward: Reward) -> dict[str, Any] | None:
    """Returns the reward as a table, or None if a part is the user's own function."""
    table = {}
    for name, part in reward_parts(reward).items():
        if isinstance(part.reward, RewardModel):
            fields = dataclasses.asdict(part.reward) | {
                "model": model_files.absolute(part.reward.model)
            }
        elif part.reward in _BUILT_IN_REWARDS.values():
            fields = {"function": part.reward.__name__}
        else:
            return None
        table[name] = fields | {"weight": float(part.weight)}
    return table
