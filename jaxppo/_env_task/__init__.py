"""Training on an env: the config, the task's builder, the agent, evaluation and imitation."""

from jaxppo._env_task.agent import Agent, acting_inputs, training_env
from jaxppo._env_task.build import Config
from jaxppo._env_task.evaluation import (
    EvaluationSettings,
    Scores,
    check_same_spaces,
    evaluate,
    score_on_host,
)
from jaxppo._env_task.imitation import Imitation
from jaxppo._env_task.settings import check_devices
from jaxppo._env_task.stored import load_agent
from jaxppo._env_task.team import Team, grouping_of
