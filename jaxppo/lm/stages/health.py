"""Signs of trouble in an RLHF run."""

from typing import Any

from jaxppo._configs import ppo_check
from jaxppo._learning import Check, Warn
from jaxppo.task import Task
from jaxppo.types import Metrics

_EQUAL_ROLLOUTS = 5


def checks(task: Task, config: Any, warn: Warn) -> list[Check]:
    needed, streak = min(_EQUAL_ROLLOUTS, task.iterations), 0

    def check_scores(iteration: int, metrics: Metrics) -> None:
        nonlocal streak
        equal_groups = metrics.get("rollout/equal_groups") == 1
        streak = streak + 1 if equal_groups or metrics.get("rollout/score_std") == 0 else 0
        if streak >= needed:
            same = "each group's completions" if equal_groups else "all completions"
            warn(
                "equal scores",
                f"For {needed} iterations, up to iteration {iteration}, {same} have had equal "
                "scores, which teach nothing. The reward may be blind to the completions, or the "
                "task too hard or too easy. Read some completions, see that max_new_tokens lets "
                "them finish, and try partial credit or a higher temperature.",
            )

    for_initial_kl = "Sampling and learning should agree, so please report this."
    if config.dtype != "float32":
        for_initial_kl = "Sampling and learning may round differently; try dtype='float32'."
    return [ppo_check(config, task.iterations, warn, for_initial_kl), check_scores]
