"""RLHF on Hugging Face language models: `jaxppo.train(lm.RLHFConfig(...))`."""

from jaxppo.lm.models import LoRA
from jaxppo.lm.rewards import RewardModel, Weighted
from jaxppo.lm.stages import LanguageAgent, Report, RLHFConfig, grpo_advantage, rloo_advantage

# isort: split
# For jaxppo's other packages. Only what `__all__` lists is public.
from jaxppo.lm.data import example_tasks as example_tasks
from jaxppo.lm.rewards import read_reward as read_reward
from jaxppo.lm.rewards import reward_from_table as reward_from_table
from jaxppo.lm.stages import Sampling as Sampling
from jaxppo.lm.stages import eval_prompts_files as eval_prompts_files
from jaxppo.lm.stages import evaluation_seed as evaluation_seed
from jaxppo.lm.stages import load_agent as load_agent

__all__ = [
    "LanguageAgent",
    "LoRA",
    "RLHFConfig",
    "Report",
    "RewardModel",
    "Weighted",
    "grpo_advantage",
    "rloo_advantage",
]
