"""The task of an env: its config, build, agent, evaluation and imitation."""

from jaxppo._control.agent import Agent, training_env
from jaxppo._control.config import Config
from jaxppo._control.evaluation import (
    EvaluationSettings,
    Scores,
    check_same_spaces,
    evaluate,
    score_on_host,
)
from jaxppo._control.imitation import Imitation
from jaxppo._control.settings import check_devices
from jaxppo._control.stored import load_agent

__all__ = [
    "Agent",
    "Config",
    "EvaluationSettings",
    "Imitation",
    "Scores",
    "check_devices",
    "check_same_spaces",
    "evaluate",
    "load_agent",
    "score_on_host",
    "training_env",
]
