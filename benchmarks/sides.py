"""The libraries that the benchmarks run, each in a process and a venv of its own."""

import contextlib
import dataclasses
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import mkl
from benchmarks.workloads import RLHF, to_argument

ROOT = Path(__file__).parents[1]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_TORCH = "torch==2.13.0"


@dataclasses.dataclass(frozen=True)
class Side:
    name: str
    module: str
    venv: str | None = None
    packages: tuple[str, ...] = ()
    on_torch: bool = False
    fixed: dict = dataclasses.field(default_factory=dict)

    def settings(self, on_gpu=False):
        """Returns those that are worth trying. jaxppo runs at its defaults."""
        threads = sorted({1, CORES})
        if self.module == "ours":
            return [{}]
        if not self.on_torch:
            return [{"xla_threads": count} for count in threads[-1 if on_gpu else 0 :]]
        if self is NEWEST_TRL:  # Its time goes to large products, which use every core.
            return [{"torch_threads": CORES, "continuous_batching": x} for x in (False, True)]
        if self is TRL and on_gpu:
            return [{"torch_threads": CORES}]
        return [{"torch_threads": count} for count in threads] + [{"device": "cuda"}] * on_gpu

    def python(self, on_gpu=False):
        """Installs the side's packages the first time."""
        if not self.venv:
            return sys.executable
        venv = ROOT / f".venv-{self.venv}"
        python, installed = venv / "bin" / "python", venv / ".installed"
        packages = [*self.packages, *["jax[cuda13]"] * (on_gpu and not self.on_torch)]
        if not installed.exists() or installed.read_text() != " ".join(packages):
            print(f"Installing {self.name} into {venv.name}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([python, "-m", "pip", "install", "-qq", *packages], cwd=ROOT, check=True)
            installed.write_text(" ".join(packages))
        return python


OURS = Side("jaxppo", "ours")
OURS_ON_GYMNAX = Side(
    "jaxppo on gymnax", "ours", "gymnax", ("-e", ".[gymnax]"), fixed={"prefix": "gymnax:"}
)
SB3 = Side(
    "Stable-Baselines3",
    "sb3",
    "sb3",
    (_TORCH, "stable-baselines3", "gymnasium[box2d,mujoco]"),
    True,
)
UNTUNED_SB3 = dataclasses.replace(SB3, module="sb3_untuned")
SBX = Side("SBX", "sb3", "sbx", (_TORCH, "sbx-rl", "gymnasium[mujoco]"), fixed={"library": "sbx"})
REJAX = Side("rejax", "rejax_ppo", "rejax", ("rejax", "gymnax==0.0.9"))
TRL = Side(
    "TRL",
    "trl_rlhf",
    "trl",
    # A resolver may otherwise settle on a datasets that cannot import the newest pyarrow.
    (_TORCH, "trl==0.11.4", "transformers==4.45.2", "accelerate<1.2", "datasets>=3", "rich"),
    True,
)
NEWEST_TRL = Side("TRL", "trl_grpo", "newest-trl", (_TORCH, "trl", "psutil"), True)
MJLAB = Side("mjlab", "mjlab_task", "mjlab", ("-e", ".", _TORCH, "mjlab"), True)
SUPERVISED_TRL = dataclasses.replace(NEWEST_TRL, module="trl_supervised")


def run(side, work, on_gpu=False, **setting):
    """Returns the side's report, with its times counted from the launch of its process."""
    arguments = f"benchmarks.peers.{side.module}", to_argument(work, **side.fixed, **setting)
    variables = {"PJRT_NPROC": str(setting["xla_threads"])} if "xla_threads" in setting else {}
    if side.name == TRL.name and not on_gpu:  # Stable-Baselines3's products are too small to gain.
        variables |= mkl.variables(_cpu_facts().get("vendor_id"), ROOT / "runs" / "benchmarks")
    report, launch, whole, peak = _launch([side.python(on_gpu), "-m", *arguments], variables)
    report["ends"] = [end - launch for end in report["ends"]]
    return report | {"start": report["start"] - launch, "whole": whole, "peak_mb": peak / 1e6}


def steady(work, report):
    """Returns a run's figures, with the compilation apart from the speed."""
    warm_up = max(work.iterations // 4, 1)
    ends = report["ends"][warm_up - 1 :]
    seconds = [after - before for before, after in itertools.pairwise(ends)]
    each = (statistics.median if isinstance(work, RLHF) else statistics.fmean)(seconds)
    return {
        "steps_per_second": work.steps / each,
        "compile_seconds": ends[0] - report["start"] - warm_up * each,
        "whole_seconds": report["whole"],
        "peak_mb": report["peak_mb"],
    }


def machine():
    """Describes the hardware, and measures its rate of matrix products."""
    facts = _cpu_facts()
    processor = facts.get("model name", platform.processor())
    if "cpu family" in facts:  # A virtual machine may give every generation the same name.
        processor += f" (family {facts['cpu family']})"
    return _launch([sys.executable, "-m", "benchmarks.peers.products"], {})[0] | {
        "processor": processor,
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def _cpu_facts():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {name.strip(): fact.strip() for name, _, fact in (x.partition(":") for x in lines)}


def _launch(command, variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        launch, peak = time.time(), 0
        process = psutil.Popen(
            command, cwd=folder, env=environment | variables, stdout=output, stderr=output
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        whole = time.time() - launch
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode:
        sys.exit("\n".join([*lines[-20:], f"{command[2]} failed."]))
    report = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
    return report, launch, whole, peak
