"""What descent, the learner and tasks are made of."""

from jaxppo._learning.description import (
    MOST_ITEMS,
    change,
    describe,
    differences,
    is_built_in,
    is_passed_on,
)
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
    "MOST_ITEMS",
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
    "change",
    "clip_rewards",
    "describe",
    "differences",
    "is_built_in",
    "is_passed_on",
    "named_coefficients",
    "objective",
    "outliers",
]
