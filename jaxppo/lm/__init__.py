"""Post-training of Hugging Face language models: fine-tuning, reward models, DPO and RLHF."""

from jaxppo.lm.conversations import TextEnv
from jaxppo.lm.models import LoRA
from jaxppo.lm.rewards import RewardModel, Weighted, from_trl
from jaxppo.lm.stages import (
    DPOConfig,
    LanguageAgent,
    Likelihoods,
    PassRate,
    Report,
    RewardAgent,
    RewardConfig,
    RLHFConfig,
    SFTConfig,
    bradley_terry_loss,
    dpo_loss,
    dr_grpo_advantage,
    grpo_advantage,
    reinforce_advantage,
    rloo_advantage,
)

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.lm.data import arithmetic as arithmetic
from jaxppo.lm.data import example_tasks as example_tasks
from jaxppo.lm.data import is_pattern as is_pattern
from jaxppo.lm.data import support_replies as support_replies
from jaxppo.lm.rewards import as_json_data as as_json_data
from jaxppo.lm.rewards import read_reward as read_reward
from jaxppo.lm.rewards import reward_from_table as reward_from_table
from jaxppo.lm.stages import BUILT_IN_TOOLS as BUILT_IN_TOOLS
from jaxppo.lm.stages import STAGES as STAGES
from jaxppo.lm.stages import Sampling as Sampling
from jaxppo.lm.stages import evaluation_seed as evaluation_seed
from jaxppo.lm.stages import held_out_files as held_out_files
from jaxppo.lm.stages import load_agent as load_agent
from jaxppo.lm.stages import score_run as score_run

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
