"""What a run prints: its plan, then a progress bar, or plain lines when not on a terminal."""

import datetime
import sys
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxppo._devices import processes as _processes
from jaxppo._devices import sharding
from jaxppo._utils.messages import counted, printable
from jaxppo.task import Task

_SECONDS_BETWEEN_LINES = 5.0


def plan(task: Task) -> dict[str, str]:
    learner, iterations = task.learner, task.iterations
    epochs = iterations * learner.epochs
    steps = iterations * task.steps_per_iteration
    brake = "" if learner.target_kl is None else " (fewer if the KL brake acts)"
    processes, shards = _processes.count(), task.mesh.shape[sharding.MODEL]
    overview = dict(task.support.overview)
    own = overview.pop("plan", None)
    return {
        **overview,
        "devices": f"{task.mesh.size} x {task.mesh.devices.flat[0].device_kind}"
        + f" in {processes} processes" * (processes > 1)
        + f", weights split over {shards}" * (shards > 1),
        "plan": own
        or (
            f"{'at most ' * (not task.support.exact_steps)}{counted(steps, 'step')}, "
            f"{counted(iterations, 'iteration')}, {counted(epochs, 'epoch')}, "
            f"{counted(epochs * learner.minibatches, 'gradient step')}{brake}"
        ),
    }


class Display:
    def __init__(self, iterations: int, quiet: bool, measure: str = "return") -> None:
        quiet = quiet or not _processes.is_first()
        self._iterations, self._quiet, self._measure = iterations, quiet, measure
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._bar = Progress(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(),
            refresh_per_second=4,
            disable=quiet or not sys.stdout.isatty(),
        )
        self._row = self._bar.add_task("", total=iterations)

    def say(self, lines: Mapping[str, object]) -> None:
        if not self._quiet:
            for label, text in lines.items():
                lines_of_text = printable(text).replace("\n", "\n" + " " * 9)
                print(f"{label:<9}{lines_of_text}", flush=True)

    def show(
        self,
        iteration: int,
        steps: int,
        score: float | None,
        speed: float | None,
        seconds_left: float,
        others: Mapping[str, float | None] | None = None,
    ) -> None:
        more = "".join(
            f"{label} {_number(x and round(x, 3) + 0.0, 3)}  "
            for label, x in (others or {}).items()
        )
        left = datetime.timedelta(seconds=round(seconds_left))
        pace = "" if speed is None else f"{speed:,.0f} steps/s  {left} left"
        status = f"{steps:,} steps  {self._measure} {_number(score, 4)}  {more}{pace}".rstrip()
        if not self._bar.disable:
            self._bar.update(self._row, completed=iteration, description=status)
            self._bar.start()
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES or (
            iteration == self._iterations
        ):
            self._last_line = time.monotonic()
            self.say({f"{iteration * 100 // self._iterations}%": status})

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _number(value: float | None, digits: int) -> str:
    return (
        "-"
        if value is None
        else f"{value:,.0f}"
        if abs(value) >= 10**digits
        else f"{value:.{digits}g}"
    )
