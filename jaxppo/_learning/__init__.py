"""What descent, the learner and tasks are made of."""

from jaxppo._learning.description import describe, differences, stored_fields
from jaxppo._learning.named_coefficients import OF_ENV
from jaxppo._learning.outliers import clip_rewards
from jaxppo._learning.run_settings import RunSettings
from jaxppo._learning.support import (
    AgentType,
    Check,
    Envs,
    Footprint,
    Guess,
    Need,
    Shapes,
    Support,
    Transfer,
    Warn,
    Weights,
)

__all__ = [
    "OF_ENV",
    "AgentType",
    "Check",
    "Envs",
    "Footprint",
    "Guess",
    "Need",
    "RunSettings",
    "Shapes",
    "Support",
    "Transfer",
    "Warn",
    "Weights",
    "clip_rewards",
    "describe",
    "differences",
    "named_coefficients",
    "objective",
    "outliers",
    "stored_fields",
]
