"""The stages of training: their configs, tasks, agents and records."""

from jaxppo.lm.stages.agent import LanguageAgent
from jaxppo.lm.stages.configs import STAGES, DPOConfig, RewardConfig, RLHFConfig, SFTConfig
from jaxppo.lm.stages.groups import (
    dr_grpo_advantage,
    grpo_advantage,
    reinforce_advantage,
    rloo_advantage,
)
from jaxppo.lm.stages.loading import load_agent, score_run
from jaxppo.lm.stages.report import PassRate, Report
from jaxppo.lm.stages.reward_agent import RewardAgent
from jaxppo.lm.stages.rollouts import evaluation_seed
from jaxppo.lm.stages.sampling import BUILT_IN_TOOLS, Sampling
from jaxppo.lm.stages.stored import held_out_files
from jaxppo.lm.stages.supervised.losses import Likelihoods, bradley_terry_loss, dpo_loss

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
