"""Signs of trouble in a supervised run."""

import math

from jaxppo._config.schedule_checks import schedule_warnings
from jaxppo.lm.stages.supervised.settings import SupervisedSettings
from jaxppo.task import Check, Task, Warn
from jaxppo.types import Metrics

_HIGH_LOSSES = 3


def checks(task: Task, config: SupervisedSettings, warn: Warn) -> list[Check]:
    for message in schedule_warnings(config, task.iterations):
        warn(message, message)
    usual, count, streak = 0.0, 0, 0

    def check_loss(iteration: int, metrics: Metrics) -> None:
        """One hard batch can double the loss, so that takes several in a row. Tenfold takes one."""
        nonlocal usual, count, streak
        if not math.isfinite(loss := float(metrics.get("loss/total", math.nan))):
            return
        if not count or loss - usual <= abs(usual) + 1:
            count, streak = count + 1, 0
            usual += (loss - usual) / count
            return
        streak += 1
        if streak == _HIGH_LOSSES or loss > 10 * (abs(usual) + 1):
            rate = "the optimizer's rate" if config.optimizer else "learning_rate"
            warn(
                "rising loss",
                f"The loss has risen from about {usual:.3g} to {loss:.3g} in iteration "
                f"{iteration}, so the model is getting worse. Lower {rate}.",
            )

    return [check_loss]
