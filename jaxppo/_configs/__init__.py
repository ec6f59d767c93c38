"""What every kind of config uses to put a task together."""

from jaxppo._configs.ppo_health import Sign, either, ppo_check, rate_field, watch
from jaxppo._configs.ppo_settings import PPOSettings, check_split, make_learner
from jaxppo._configs.schedule_checks import schedule_doubts
from jaxppo._configs.settings import Settings

__all__ = [
    "PPOSettings",
    "Settings",
    "Sign",
    "check_split",
    "either",
    "make_learner",
    "ppo_check",
    "rate_field",
    "schedule_doubts",
    "watch",
]
