"""A run's memory, from shapes alone: `dry_run`, and the check with which `train` starts."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from jaxppo._backends import backend
from jaxppo._config.settings import Settings
from jaxppo._devices import program_bytes, sharding
from jaxppo._devices.entry_point import entry_point
from jaxppo._devices.shared_card import SHARE_VARIABLES
from jaxppo._store.folder import RunFolder
from jaxppo.run.display import Display, plan
from jaxppo.run.folder_guard import check_usable
from jaxppo.task import Need, Shapes, Task, optionals
from jaxppo.types import Tree, Variables

_USUAL_SHARE = 0.75
# A language model's count of a phase's scratch has been up to 2.3 times the GPU compiler's.
_SURE_SCRATCH = 1 / 3
# As a multiple of a GPU's bytes: a CPU's numbers may be float32 where those are bfloat16.
_MOST_ON_CPU = 2
_MANY, _MUCH_WORK = 1e7, 1e11
_MEMINFO = Path("/proc/meminfo")


class Estimate(NamedTuple):
    """Bytes on each device."""

    state: dict[str, int]
    """What is there all the time, by purpose."""
    phases: Mapping[str, Need]
    cache: int
    least: int
    """A device with less cannot hold the run."""

    def during(self, phase: str) -> int:
        return sum(self.state.values()) + self.phases[phase].held + self.phases[phase].scratch

    @property
    def busiest(self) -> str:
        return max(self.phases, key=self.during)

    @property
    def most(self) -> int:
        return self.during(self.busiest)

    def by_purpose(self) -> dict[str, int]:
        """Adds up to `most`, so the cache is taken off the busiest phase, whichever that is."""
        rest = self.most - sum(self.state.values()) - self.cache
        parts = self.state | {"KV cache": self.cache, "gradients and activations": rest}
        return {name: size for name, size in parts.items() if size}


@entry_point()
def dry_run(config: Settings | Task) -> dict[str, int]:
    """Prints the plan, and returns an estimate of the bytes that each GPU needs, by purpose.

    It needs no GPU, and without one describes the run that a card would get. It reads no weights,
    trains nothing and writes nothing. Like `train`, it refuses a `run_dir` that holds a run with
    other settings.
    """
    with backend.as_accelerator(), _built(config) as task:
        if task.config.run_dir:
            check_usable(RunFolder(task.config.run_dir), task.config)
        estimate, limit, on_cpus = _estimate(task), _limit(task), _on_cpus(task)
        memory, busiest = estimate.by_purpose(), estimate.busiest
        rows = memory | {"in all, on each device": estimate.most}
        if len(estimate.phases) > 1:
            rows |= {f"  during {name}": estimate.during(name) for name in estimate.phases}
        table = [f"{size / 1e6:>9,.1f} MB  {name}" for name, size in rows.items()]
        lines = plan(task) | {
            "memory": "\n".join(["an estimate for a GPU, from shapes", *table]),
            "card": f"{_size(estimate.most / _share())} or more: {_about_share()}",
            "for less": f"The peak is during {busiest}: {estimate.phases[busiest].advice}.\n"
            f"For the rest, {_state_advice(task, estimate, on_cpus=False)}.",
        }
        display = Display(task.iterations, task.config.quiet)
        problem = _problem(task, estimate, limit) if limit and not on_cpus else None
    if limit and on_cpus and not task.config.quiet and limit < _MOST_ON_CPU * estimate.most:
        # A CPU's run has other types and sizes. The first build has given the warnings.
        with warnings.catch_warnings(action="ignore"), _built(config) as task:
            problem = _problem(task, _estimate(task), limit)
    display.say(lines | ({"here": problem} if problem else {}))
    return memory


def check_fits(task: Task) -> None:
    """Refuses a run that cannot fit on its devices, and warns of one that may not."""
    limit = _limit(task)
    # Tracing for it would slow the start of every small run on a CPU.
    if not limit or (_on_cpus(task) and task.hooks.footprint.traced and _is_small(task)):
        return
    estimate = _estimate(task)
    if problem := _problem(task, estimate, limit):
        if estimate.least > limit:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=4)


def _built(config: Settings | Task) -> contextlib.AbstractContextManager[Task]:
    return contextlib.nullcontext(config) if isinstance(config, Task) else config.build()


def _is_small(task: Task) -> bool:
    weights = sum(
        x.size for x in jax.tree.leaves(task.hooks.footprint.shapes(task).variables.params)
    )
    steps = task.steps_per_iteration
    return max(weights, steps) < _MANY and weights * steps < _MUCH_WORK


def _estimate(task: Task) -> Estimate:
    shapes = task.hooks.footprint.shapes(task)
    # A program keeps the next observations only if a term reads them.
    variables, trajectory = shapes.variables, shapes.trajectory.replace(next_observation=None)
    stored = functools.partial(sharding.bytes_per_device, mesh=task.mesh)
    rollout = program_bytes.tree_bytes(trajectory) // task.mesh.size
    state = {
        "trained weights": stored(variables.params),
        "optimiser": stored(jax.eval_shape(task.learner.optimizer.init, variables.params)),
        "frozen weights": stored(variables.frozen),
        **shapes.others,
        "rollout": 2 * rollout,  # As it was collected, and as the learner holds it.
    }
    footprint = task.hooks.footprint
    if optionals(task.learner).methods:
        state["methods"] = _of_methods(task, shapes) - state["trained weights"] - state["optimiser"]
    phases = footprint.needs(task, shapes)
    sure = 0 if footprint.traced or backend.platform() != "gpu" else _SURE_SCRATCH
    busiest = max(need.held + int(sure * need.scratch) for need in phases.values())
    return Estimate(state, phases, shapes.cache, sum(state.values()) - rollout + busiest)


def _problem(task: Task, estimate: Estimate, limit: int) -> str | None:
    if estimate.most <= limit:
        return None
    verdict = "cannot fit" if estimate.least > limit else "may not fit"
    state, on_cpus = sum(estimate.state.values()), _on_cpus(task)
    verdict += " on this machine's CPU" * on_cpus
    text = (
        f"This run {verdict}: each device needs about {_size(estimate.most)} during "
        f"{estimate.busiest}, and has {_size(limit)}. Weights, optimiser and rollout take "
        f"{_size(state)} of that."
    )
    crowded: dict[str, list[str]] = {}
    for name, need in estimate.phases.items():
        if state < limit < estimate.during(name):
            crowded.setdefault(need.advice, []).append(name)
    text += "".join(f" For {' and '.join(names)}, {advice}." for advice, names in crowded.items())
    text += f" For the rest, {_state_advice(task, estimate, on_cpus)}."
    if backend.platform() == "gpu" and estimate.least <= limit / _share():
        text += f" The card has more: {_about_share()}."
    return text


def _state_advice(task: Task, estimate: Estimate, on_cpus: bool) -> str:
    state, shards = estimate.state, task.mesh.shape[sharding.MODEL]
    footprint = task.hooks.footprint
    if state["rollout"] > sum(state.values()) / 2:
        return f"lower {footprint.rollout_fields}"
    ways = []
    if footprint.fewer_trained and state["trained weights"] >= state["frozen weights"]:
        ways.append(footprint.fewer_trained)
    if footprint.smaller_frozen and state["frozen weights"]:
        ways.append(footprint.smaller_frozen)
    if not on_cpus:
        more = ", with more devices" * (shards == task.mesh.size)
        ways.append(f"raise model_shards (now {shards}{more})")
    return ", or ".join([*ways, f"choose a smaller {footprint.model}"])


def _limit(task: Task) -> int | None:
    """The bytes that JAX can use on each device, if that is known."""
    devices = task.mesh.local_devices
    try:
        limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    except jax.errors.JaxRuntimeError:  # Devices that are only described, to compile for.
        return None
    if all(limits):
        return min(limits)
    if _on_cpus(task) and _MEMINFO.exists():
        sizes = re.findall(r"(?:Mem|Swap)Total:\s+(\d+) kB", _MEMINFO.read_text())
        # CPU devices can share the arrays that they have in common, but not their shards.
        return 1024 * sum(map(int, sizes)) // min(task.mesh.shape[sharding.MODEL], len(devices))
    return None


def _of_methods(task: Task, shapes: Shapes) -> int:
    """All weights, the optimiser and the methods' state, which may hold many rollouts."""

    def first(variables: Variables) -> Tree:
        key = jax.random.key(0)
        state = task.learner.init(variables, task.rows, example=shapes.trajectory, key=key)
        return state.params, state.optimizer, state.methods

    return sharding.bytes_per_device(jax.eval_shape(first, shapes.variables), task.mesh)


def _on_cpus(task: Task) -> bool:
    return task.mesh.devices.flat[0].platform == "cpu"


def _share() -> float:
    for name in SHARE_VARIABLES:
        text = os.environ.get(name, "").strip()
        if re.fullmatch(r"\d*\.?\d+", text) and float(text):
            return float(text)
    return _USUAL_SHARE


def _about_share() -> str:
    # JAX refuses to start with both names set.
    name = next(
        (x for x in SHARE_VARIABLES if os.environ.get(x)),
        SHARE_VARIABLES[0],
    )
    return f"JAX takes {_share():.0%} of a card, a share that {name} sets"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
