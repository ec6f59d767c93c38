"""`train`: starts or resumes a run, and loops until it is over."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxppo._config.run_settings import RunSettings
from jaxppo._config.settings import Settings
from jaxppo._devices import processes
from jaxppo._devices.entry_point import entry_point
from jaxppo.run.bookkeeping import Run
from jaxppo.run.display import Display, plan
from jaxppo.run.folder_guard import FolderGuard, check_built_for, check_same_task, warn_of_a_gap
from jaxppo.run.journal import check_loggers
from jaxppo.run.loop import run_alone
from jaxppo.run.memory_plan import check_fits
from jaxppo.run.pretraining import Pretrainer
from jaxppo.run.record import LazyFolder, Record
from jaxppo.run.results import Result
from jaxppo.run.sameness import check_same_everywhere, declared_by_task, listed
from jaxppo.run.signals import DeferredSignals
from jaxppo.run.start import Starter, begin, resume
from jaxppo.task import AgentType, Task


@entry_point()
def train(config: Settings[AgentType] | Task[AgentType]) -> Result[AgentType]:
    """Trains from a config, or from a task that one has built.

    If its `run_dir` holds a run with the same settings, that resumes.
    """
    if isinstance(config, Task):
        check_fits(config)
        return train_with(config.config, Starter(config))
    if not isinstance(config, Settings):
        raise TypeError(
            f"train takes a config or a task, not a {type(config).__name__}. A task comes from "
            "`with config.build() as task:`."
        )
    processes.connect(config.coordinator, config.num_processes, config.process_id)
    return train_with(config, None)


def train_with(
    config: RunSettings, starter: Starter | None, swept: Mapping[str, Any] = {}
) -> Result:
    # Outermost, so that a held signal is raised only after the envs and logs have closed.
    with DeferredSignals() as signals, contextlib.ExitStack() as resources, processes.attending():
        resources.enter_context(processes.naming_a_lost_process())
        check_same_everywhere(config)
        run = open_run(config, resources, starter, swept)
        run_alone(run, signals)
        return run.result()


def open_run(
    config: RunSettings,
    resources: contextlib.ExitStack,
    starter: Starter | None = None,
    swept: Mapping[str, Any] = {},
    pool_size: int = 1,
) -> Run:
    """Brings a run to its next iteration.

    Args:
        config: its settings.
        resources: takes what has to be closed.
        starter: of a task that is open already. None: the config builds one.
        swept: coefficients that differ from that task's own.
        pool_size: how many runs may share its program.
    """
    record = Record(config)
    check_loggers(config)
    guard = resources.enter_context(FolderGuard(config, record.declared))
    place, existing = LazyFolder(record, guard.existing, lambda: guard.folder), guard.existing
    resources.callback(place.close)  # After the envs have closed.
    if starter is None:
        starter = Starter(resources.enter_context(_build(config, place)))
        check_fits(starter.task)
    task = starter.task
    task.hooks.restart()
    record.declared |= declared_by_task(task)
    changed: dict[str, str] = {}
    if existing:
        with processes.sharing_failures():
            changed = check_same_task(existing, config, task, record.declared)
            check_built_for(existing, task)
    display = Display(task.iterations, config.quiet)
    resources.callback(display.close)
    display.say(plan(task))
    pretrainer = Pretrainer(config, starter, place, display, pool_size)
    if existing and existing.latest.iterations():
        start = resume(config, starter, existing, swept, changed)
        done = start.counts.iteration
        display.say({"resumed": f"at iteration {done:,}, step {start.counts.steps:,}"})
        if changed:
            display.say({"changed": listed(changed)})
            record.changes = {"iteration": done, "changed": list(changed.values())}
        if processes.by_first(existing.is_outdated):  # It may hold secrets, even if it is finished.
            place.open(task)
        processes.by_first(lambda: warn_of_a_gap(existing, done))
    else:
        start = begin(config, starter, swept, pretrainer.train if task.hooks.pretraining else None)
    if start.counts.iteration < task.iterations:
        processes.by_first(lambda: guard.check_room(start.state))
    run = Run(config, starter, start, place, display, resources)
    run.first_metrics = pretrainer.outcome
    return run


def _build(config: RunSettings, place: LazyFolder) -> contextlib.AbstractContextManager[Task]:
    assert isinstance(config, Settings)
    if processes.count() > 1:  # The first process's run_dir counts.
        config = config.replace(run_dir=place.existing and place.existing.path)
    return config.build()
