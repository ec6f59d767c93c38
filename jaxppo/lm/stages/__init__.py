"""The stages of training: their configs, tasks, agents and records."""

from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.config import RLHFConfig
from jaxppo.lm.stages.evaluation import evaluation_seed
from jaxppo.lm.stages.groups import (
    dr_grpo_advantage,
    grpo_advantage,
    reinforce_advantage,
    rloo_advantage,
)
from jaxppo.lm.stages.loading import load_agent
from jaxppo.lm.stages.passing import PassRate
from jaxppo.lm.stages.report import Report
from jaxppo.lm.stages.reward_agent import RewardAgent
from jaxppo.lm.stages.sampling import BUILT_IN_TOOLS, Sampling
from jaxppo.lm.stages.stored import held_out_files
from jaxppo.lm.stages.supervised import (
    STAGES,
    DPOConfig,
    Likelihoods,
    RewardConfig,
    SFTConfig,
    bradley_terry_loss,
    dpo_loss,
    score_run,
)

__all__ = [
    "BUILT_IN_TOOLS",
    "STAGES",
    "DPOConfig",
    "LanguageAgent",
    "Likelihoods",
    "PassRate",
    "RLHFConfig",
    "Report",
    "RewardAgent",
    "RewardConfig",
    "SFTConfig",
    "Sampling",
    "bradley_terry_loss",
    "dpo_loss",
    "dr_grpo_advantage",
    "evaluation_seed",
    "grpo_advantage",
    "held_out_files",
    "load_agent",
    "reinforce_advantage",
    "rloo_advantage",
    "score_run",
]
