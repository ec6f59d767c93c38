"""`init_from`: reads the weights of another run, or an agent, for the run that starts from them."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes
from jaxppo._store.checkpoint import copied_into
from jaxppo._store.folder import RunFolder
from jaxppo._utils.messages import TrainingWarning
from jaxppo.run.sameness import changed_spaces, compare, declared_in
from jaxppo.task import Task, Weights


class Source(NamedTuple):
    record: Mapping[str, Any]
    read_weights: Callable[[Weights, tuple[str, ...]], tuple[int, Weights]]
    """As `Checkpoints.read_weights`."""


def source_of(config: RunSettings, task: Task) -> Source:
    contents = task.hooks.storage.transfer.contents
    if contents and not isinstance(config.init_from, str | os.PathLike):
        record, weights = contents(config.init_from)
        return Source(record, lambda *wanted: (0, copied_into(weights, "init_from", *wanted)))
    folder = RunFolder(str(config.init_from))
    return Source(folder.read(), lambda *wanted: folder.checkpoints().read_weights(*wanted))


def read(source: Source, config: RunSettings, task: Task, like: Weights) -> tuple[Weights, Any]:
    """Returns the weights, and None or a function that finishes the first state."""
    record = source.record
    changes, adopt = _changes(record, config, task), task.hooks.storage.transfer.adopt
    reader = functools.partial(_read_alike, source, changes, record["agent"].get("methods", ()))
    result = adopt(task, record, reader, like) if adopt else (reader(like), None)
    if changes and processes.is_first():
        message = f"The weights of init_from fit, but will act differently here: {changes}."
        warnings.warn(message, TrainingWarning, stacklevel=2)
    return result


def _read_alike(
    source: Source, changes: str, methods: Any, like: Weights, without: tuple[str, ...] = ()
) -> Weights:
    """Leaves the weights of that run's methods, and any arrays whose names start as `without`."""
    without += tuple(f"params.{name}" for name in methods)
    try:
        while True:  # That run may be training, and all processes must get the same weights.
            iteration, weights = source.read_weights(like, without)
            if len(set(processes.gather(iteration))) == 1:
                return weights
    except ValueError as error:
        if changes:
            raise ValueError(f"{error} Compared with init_from's run, {changes}.") from None
        raise


def _changes(record: Mapping[str, Any], config: RunSettings, task: Task) -> str:
    meaning = task.hooks.storage.transfer.meaning
    changed = compare(record, config, declared_in(config)).refused
    lines = [x for path, x in changed.items() if path.partition(".")[0] in meaning]
    if "action_space" in record["agent"]:
        before = {k: x for k, x in record["agent"].items() if k in ("action_space", "roster")}
        lines.append(changed_spaces(before, now := task.hooks.storage.record()))
        if now.get("huge_bounds") and not record["agent"].get("huge_bounds"):
            lines.append("that run did not scale its actions by such large bounds")
        hidden = [x.get("critic_only_keys") for x in (record["agent"], now)]
        if None not in hidden and hidden[0] != hidden[1]:
            lines.append("the critic's own groups were {}, and are now {}".format(*hidden))
    return "; ".join(filter(None, lines))
