"""Runs stages, each in a process and a folder of its own, and shares the time among them."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.accelerator import findings
from benchmarks.accelerator.needs import ROOT, installed

_MOST_OVERRUN = 2
_SECONDS_TO_SHOW_STACKS = 0.5
# A frame of XLA's compiler, of JAX's tracing and lowering, or of torch.compile.
_COMPILER_FRAME = re.compile(
    r'^  File ".*(jax/_src/(compiler|interpreters/(mlir|partial_eval))'
    r'|torch/(_dynamo/convert_frame|_inductor/compile_fx))\.py", line \d+ in ',
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """As `module:function`. It gets `arguments`, and reports through `findings`."""
    seconds: float
    """What it should need on an H100. It is sure of these, and gets more if they can be spared."""
    arguments: tuple[str, ...] = ()
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    packages: tuple[str, ...] = ()
    """Without these it is left out."""
    workload: str | None = None
    """What it times. Checks have none, and run side by side."""
    side: str = "jaxppo"
    """Whose code it runs. Only jaxppo's own stages can fail the command."""
    variant: str = ""
    """What sets it apart from another stage of the same side and workload."""
    turn_seconds: float = 0
    """With these, it spends `seconds` on compiling beside others, and calls `wait_for_turn`.

    A timed stage without them runs alone throughout, so that its start is timed too.
    """

    @property
    def label(self):
        return f"{self.side} {self.variant}".strip()

    @property
    def runs_alone(self):
        return bool(self.workload) and not self.turn_seconds


@dataclasses.dataclass
class Result:
    stage: Stage
    status: str = "not started"
    """Or: done, failed, crashed, timed out, timed out while compiling, no time left, left out."""
    reason: str = ""
    seconds: float = 0.0
    findings: list[dict] = dataclasses.field(default_factory=list)
    output: str = ""

    @property
    def is_fault(self):
        return self.stage.side == "jaxppo" and self.status not in ("done", "left out")


def run(results, deadline, together=1, after_each=lambda result: None):
    """Fills in the results, in order. `deadline` is a `time.monotonic()`."""
    for result in results:
        if absent := [name for name in result.stage.packages if not installed(name)]:
            result.status, result.reason = "left out", f"needs `pip install {' '.join(absent)}`"
            after_each(result)
    waiting = [result for result in results if result.status == "not started"]
    running, taking_turns = [], False

    def limit_for(stage, seconds):
        kept = sum(process.result.stage.turn_seconds for process in running)
        kept += sum(_share(result.stage, together) for result in waiting)
        return time_limit(stage, seconds, kept, deadline - time.monotonic())

    try:
        while waiting or running:
            while waiting and not taking_turns and _has_room(waiting[0], running, together):
                result = waiting.pop(0)
                if limit := limit_for(result.stage, result.stage.seconds):
                    running.append(_Process(result, limit))
                else:
                    result.status = "no time left"
                    after_each(result)
            if running and all(process.is_ready() for process in running):
                stage, taking_turns = running[0].result.stage, True
                running[0].give_turn(limit_for(stage, stage.turn_seconds))
            for process in [process for process in running if process.is_over()]:
                running.remove(process)
                after_each(process.finish())
            taking_turns &= bool(running)
            time.sleep(0.05)
    finally:
        for process in running:
            after_each(process.finish())


def time_limit(stage, seconds, kept, left):
    """Keeps back what the later stages need, so that one that hangs takes only the slack."""
    if left < seconds / 2:
        return 0
    most = _MOST_OVERRUN * (stage.seconds + stage.turn_seconds)
    return min(left, max(seconds, min(left - kept, most)))


def _share(stage, together):
    return stage.seconds / (1 if stage.runs_alone else together) + stage.turn_seconds


def _has_room(result, running, together):
    stages = [result.stage, *(process.result.stage for process in running)]
    return len(stages) <= (1 if any(stage.runs_alone for stage in stages) else together)


class _Process:
    def __init__(self, result, limit):
        self.result, self._limit, self._start = result, limit, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(prefix="jaxppo-accelerator-"))
        stage, inherited = result.stage, os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [ROOT, *(Path(path).absolute() for path in inherited if path)]
        command = [sys.executable, "-um", findings.__name__, stage.function]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "XDG_CACHE_HOME": str(self._folder / "cache"),  # So that every start is cold.
            findings.TAKES_TURNS: "1" * bool(stage.turn_seconds),
        }
        with (self._folder / "output.txt").open("wb") as output:
            self._process = subprocess.Popen(
                [*command, *stage.arguments],
                cwd=self._folder,
                env=os.environ | stage.variables | variables,
                stdin=subprocess.PIPE if stage.turn_seconds else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def is_ready(self):
        """Whether it waits for its turn. Its clock stands still meanwhile."""
        if ready := (self._folder / findings.READY).exists():
            self.result.seconds = self.result.seconds or time.monotonic() - self._start
            self._start = time.monotonic()
        return ready

    def give_turn(self, limit):
        (self._folder / findings.READY).unlink()
        self._limit = limit
        self._process.stdin.close()

    def is_over(self):
        if self._process.poll() is not None:
            return True
        return not self.is_ready() and time.monotonic() - self._start > self._limit

    def finish(self):
        result, code, spent = self.result, self._process.poll(), time.monotonic() - self._start
        result.seconds += spent
        if code is None:
            self._process.send_signal(findings.SHOW_STACKS)
            time.sleep(_SECONDS_TO_SHOW_STACKS)
        # Its whole group, because a process that it started may hold the card too.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if self._process.stdin:
            self._process.stdin.close()
        result.output = (self._folder / "output.txt").read_text("utf-8", "replace")
        with contextlib.suppress(FileNotFoundError):
            whole_lines = (self._folder / findings.FILE).read_bytes().split(b"\n")[:-1]
            result.findings = [json.loads(line) for line in whole_lines]
        shutil.rmtree(self._folder, ignore_errors=True)
        result.status, result.reason = self._verdict(code, spent)
        return result

    def _verdict(self, code, spent):
        found = self.result.findings
        if errors := [x["detail"] for x in found if x["kind"] == "error"]:
            return "crashed", errors[0]
        if not self._limit:
            return "no time left", ""
        if code is None and spent <= self._limit:
            return "failed", "stopped"
        if code is None:
            compiling = " while compiling" * bool(_COMPILER_FRAME.search(self.result.output))
            return f"timed out{compiling}", f"after {self._limit:.0f} s"
        if code < 0:
            return "crashed", signal.strsignal(-code)
        if code:
            return "failed", f"exit status {code}"
        if failed := [x["what"] for x in found if x.get("outcome") == "failed"]:
            return "failed", "; ".join(failed)
        if not found:
            return "failed", "it reported nothing"
        if all(x.get("outcome") == "not run" for x in found):
            return "left out", found[0]["detail"]
        return "done", ""
