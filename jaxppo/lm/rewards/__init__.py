"""Scoring completions, with reward models and with functions."""

from jaxppo.lm.rewards.functions import RewardLog, as_json_data, name_of
from jaxppo.lm.rewards.reward_model import (
    LoadedRewardModel,
    RewardModel,
    critic_architecture,
    load_critic,
)
from jaxppo.lm.rewards.scorer import Reward, RewardScores, Scorer, Weighted, reward_parts
from jaxppo.lm.rewards.tables import read_reward, reward_from_table, reward_to_table
from jaxppo.lm.rewards.trl import from_trl
