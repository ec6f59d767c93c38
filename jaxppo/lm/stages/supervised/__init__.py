"""The stages that learn from a data set: fine-tuning, reward models and DPO."""

from jaxppo.lm.stages.supervised.configs import STAGES, DPOConfig, RewardConfig, SFTConfig
from jaxppo.lm.stages.supervised.losses import Likelihoods, bradley_terry_loss, dpo_loss
from jaxppo.lm.stages.supervised.scoring import score_run

__all__ = [
    "STAGES",
    "DPOConfig",
    "Likelihoods",
    "RewardConfig",
    "SFTConfig",
    "bradley_terry_loss",
    "dpo_loss",
    "score_run",
]
