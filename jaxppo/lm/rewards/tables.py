"""Rewards as plain tables, for TOML files and for a run's record."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxppo._common import check_names
from jaxppo.lm.data import one_short_sentence
from jaxppo.lm.hub import model_files
from jaxppo.lm.rewards.reward_model import RewardModel
from jaxppo.lm.rewards.scorer import Reward, Weighted, reward_parts

# A name in a file can stand for these alone, so reading one runs nobody else's code.
_BUILT_IN_REWARDS = {"one_short_sentence": one_short_sentence}


def read_reward(value: Any, old: Any) -> Reward:
    """A file's table, which changes the old RewardModel unless it names a reward of its own."""
    if not isinstance(value, dict):
        raise ValueError(f"reward is {value!r}, but must be a table: reward = {{model = ...}}.")
    names_a_reward = value.keys() & {"model", "function"} or dict in map(type, value.values())
    if isinstance(old, RewardModel) and not names_a_reward:
        value = dataclasses.asdict(old) | value
    return reward_from_table(value)


def reward_from_table(table: Mapping[str, Any]) -> Reward:
    """One part, or a table of them by name. A part has a `model` or a built-in `function`."""
    if table and all(isinstance(part, Mapping) for part in table.values()):
        return {name: _part_from_table(part) for name, part in table.items()}
    return _part_from_table(table)


def _part_from_table(table: Mapping[str, Any]) -> Any:
    fields = {key.replace("-", "_"): value for key, value in table.items()}
    weight = fields.pop("weight", 1.0)
    if "function" not in fields:
        check_names(RewardModel, fields)
        if "model" not in fields:
            raise ValueError('a reward needs a model, as in model = "a hub name or a folder".')
        reward: Any = RewardModel(**fields)
    elif (reward := _BUILT_IN_REWARDS.get(str(fields["function"]))) is None or len(fields) > 1:
        raise ValueError(
            f"the reward is {dict(table)}, but a file can name only a function from "
            f"{list(_BUILT_IN_REWARDS)}, and a weight. Train from Python to use your own."
        )
    return reward if weight == 1 else Weighted(reward, weight)


def reward_to_table(reward: Reward) -> dict[str, Any] | None:
    """None if a part is the user's own function, which cannot be stored."""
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
