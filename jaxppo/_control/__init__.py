"""The task of an env: its config, build, agent, evaluation and imitation."""

from jaxppo._control.agent import Agent, acting_inputs, training_env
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
from jaxppo._control.team import Team, seating_of

__all__ = [
    "Agent",
    "Config",
    "EvaluationSettings",
    "Imitation",
    "Scores",
    "Team",
    "acting_inputs",
    "check_devices",
    "check_same_spaces",
    "evaluate",
    "load_agent",
    "score_on_host",
    "seating_of",
    "training_env",
]
