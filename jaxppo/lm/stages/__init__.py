"""The stages of training: their configs, tasks, agents and records."""

from jaxppo.lm.stages.agent import LanguageAgent, Sampling
from jaxppo.lm.stages.config import RLHFConfig
from jaxppo.lm.stages.evaluation import Report, evaluation_seed
from jaxppo.lm.stages.groups import grpo_advantage, rloo_advantage
from jaxppo.lm.stages.stored import eval_prompts_files, load_agent

__all__ = [
    "LanguageAgent",
    "RLHFConfig",
    "Report",
    "Sampling",
    "eval_prompts_files",
    "evaluation_seed",
    "grpo_advantage",
    "load_agent",
    "rloo_advantage",
]
