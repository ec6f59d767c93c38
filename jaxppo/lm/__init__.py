"""Post-training of Hugging Face language models: fine-tuning, reward models, DPO and RLHF."""

from jaxppo.lm.conversations import TextEnv
from jaxppo.lm.models import LoRA
from jaxppo.lm.rewards import RewardModel, Weighted, from_trl
from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.configs import DPOConfig, RewardConfig, RLHFConfig, SFTConfig
from jaxppo.lm.stages.groups import (
    dr_grpo_advantage,
    grpo_advantage,
    reinforce_advantage,
    rloo_advantage,
)
from jaxppo.lm.stages.preference_losses import Likelihoods, bradley_terry_loss, dpo_loss
from jaxppo.lm.stages.report import PassRate, Report
from jaxppo.lm.stages.reward_agent import RewardAgent

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.lm.data import arithmetic as arithmetic
from jaxppo.lm.data import example_tasks as example_tasks
from jaxppo.lm.data import is_pattern as is_pattern
from jaxppo.lm.data import support_replies as support_replies
from jaxppo.lm.rewards import as_json_data as as_json_data
from jaxppo.lm.rewards import read_reward as read_reward
from jaxppo.lm.rewards import reward_from_table as reward_from_table
from jaxppo.lm.stages.configs import STAGES as STAGES
from jaxppo.lm.stages.loading import load_agent as load_agent
from jaxppo.lm.stages.loading import score_run as score_run
from jaxppo.lm.stages.rollouts import evaluation_seed as evaluation_seed
from jaxppo.lm.stages.sampling import BUILT_IN_TOOLS as BUILT_IN_TOOLS
from jaxppo.lm.stages.sampling import Sampling as Sampling
from jaxppo.lm.stages.stored import held_out_files as held_out_files

__all__ = [
    "DPOConfig",
    "LanguageAgent",
    "Likelihoods",
    "LoRA",
    "PassRate",
    "RLHFConfig",
    "Report",
    "RewardAgent",
    "RewardConfig",
    "RewardModel",
    "SFTConfig",
    "TextEnv",
    "Weighted",
    "bradley_terry_loss",
    "dpo_loss",
    "dr_grpo_advantage",
    "from_trl",
    "grpo_advantage",
    "reinforce_advantage",
    "rloo_advantage",
]
