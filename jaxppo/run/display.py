"""What a run prints: its plan, then a progress bar, or plain lines when not on a terminal."""

import datetime
import sys
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from jaxppo._devices import processes as _processes
from jaxppo._devices import sharding
from jaxppo._utils.messages import printable
from jaxppo.task import Task

_SECONDS_BETWEEN_LINES = 5.0


def plan(task: Task) -> dict[str, str]:
    processes, shards = _processes.count(), task.mesh.shape[sharding.MODEL]
    return {
        **task.hooks.reporting.overview,
        "devices": f"{task.mesh.size} x {task.mesh.devices.flat[0].device_kind}"
        + f" in {processes} processes" * (processes > 1)
        + f", weights split over {shards}" * (shards > 1),
        "plan": task.hooks.reporting.plan(task),
    }


class Display:
    def __init__(self, iterations: int, quiet: bool) -> None:
        quiet = quiet or not _processes.is_first()
        self._iterations, self._quiet = iterations, quiet
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._bar = Progress(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column()),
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
        values: Mapping[str, float | None],
        speed: float | None,
        seconds_left: float,
    ) -> None:
        shown = "".join(f"{label} {_number(x)}  " for label, x in values.items())
        left = datetime.timedelta(seconds=round(seconds_left))
        pace = "" if speed is None else f"{speed:,.0f} steps/s  {left} left"
        status = f"{steps:,} steps  {shown}{pace}".rstrip()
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


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 9999.5 else f"{value:.{4 if abs(value) >= 0.1 else 2}g}"
