"""The stages of training: their configs, tasks, agents and records."""

from jaxppo.lm.stages.agent import LanguageAgent, Sampling
from jaxppo.lm.stages.config import RLHFConfig
from jaxppo.lm.stages.evaluation import Report, evaluation_seed
from jaxppo.lm.stages.groups import grpo_advantage, rloo_advantage
from jaxppo.lm.stages.loading import load_agent
from jaxppo.lm.stages.reward_agent import RewardAgent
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
    "STAGES",
    "DPOConfig",
    "LanguageAgent",
    "Likelihoods",
    "RLHFConfig",
    "Report",
    "RewardAgent",
    "RewardConfig",
    "SFTConfig",
    "Sampling",
    "bradley_terry_loss",
    "dpo_loss",
    "evaluation_seed",
    "grpo_advantage",
    "held_out_files",
    "load_agent",
    "rloo_advantage",
    "score_run",
]
