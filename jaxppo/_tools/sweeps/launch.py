"""`sweep`: trains every combination of some fields' values."""

import dataclasses

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo._config.settings import Settings
from jaxppo._devices import processes, sharding
from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task import Config, check_devices
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps import lockstep
from jaxppo._tools.sweeps.damage import set_aside_if_damaged
from jaxppo._tools.sweeps.folder import SweepFolder
from jaxppo._tools.sweeps.grid import Grid, Point, caption, expand
from jaxppo._tools.sweeps.results import Member, SweepResult
from jaxppo.run import Display, read_history, train
from jaxppo.task import Task, optionals


@dataclasses.dataclass(frozen=True)
class Chunking(Checked):
    chunk_size: int | None = setting(
        None, "The most members to train at once. None: as many as fit and help.", POSITIVE
    )


@entry_point()
def sweep(config: Settings | Task, grid: Grid, *, chunk_size: int | None = None) -> SweepResult:
    """Trains `config` with each combination of the grid's values. The same call resumes.

    On a JAX env, members that differ only in seeds and coefficients train as one program. All
    others train in turn. Each member is an ordinary run in a folder inside `config.run_dir`.

    Args:
        config: what the members share. With a task, they differ only in seeds and coefficients.
        grid: each field's values, as in `{"seed": range(8), "network.hidden": [[32], [64]]}`.
            A dict of values gives them names.
        chunk_size: the most members to train at once. None: as many as fit and help.
    """
    task = config if isinstance(config, Task) else None
    config = task.config if task else config  # type: ignore[assignment]
    if not isinstance(config, Settings):
        raise TypeError(f"sweep takes a config or a task, not a {type(config).__name__}.")
    if config.coordinator or processes.count() > 1:
        raise ValueError("A sweep runs in one process. Give each host a part of the grid instead.")
    chunk_size = Chunking(chunk_size).chunk_size
    points = expand(config, grid)
    if config.run_dir:
        points = SweepFolder(config.run_dir).matched(points)
        SweepFolder(config.run_dir).check_usable(points)
    batches = [_checked_for(task, points)] if task else _batches(points)
    folder = SweepFolder(config.run_dir or RunFolder.new().path)
    display = Display(len(points), config.quiet)
    trained: dict[str, Point] = {}
    with folder.claimed(points):
        fields = " x ".join(points[0].labels)
        display.say({"sweep": f"{len(points)} members over {fields}", "folder": folder.path})
        for point in points:
            set_aside_if_damaged(RunFolder(folder.path / point.name))
        for number, batch in enumerate(batches, 1):
            if len(batches) > 1:
                display.say({f"{number}/{len(batches)}": caption(_common_labels(batch))})
            trained |= {point.name: point for point in _train(batch, task, folder, chunk_size)}
        result = SweepResult(folder.path, tuple(_member(trained[p.name], task) for p in points))
        folder.write_summary(result._as_json())
    result._warn_of_unequal_training()
    display.say({"done": f"{len(points)} members, saved in {folder.path}"})
    if not config.quiet:
        print(f"\n{result}", flush=True)
    return result


def _batches(points: list[Point]) -> list[list[Point]]:
    """Returns the members in lists that train together."""
    groups: dict[tuple[str | None, ...], list[Point]] = {}
    for point in points:
        groups.setdefault(lockstep.program_of(point), []).append(point)
    batches = []
    for group in groups.values():
        batches += [group] if _can_vmap(group[0].config) else [[p] for p in group]
    return batches


def _can_vmap(config: Settings) -> bool:
    """Returns whether members can be vmapped. It builds the task, so that faults show at once."""
    if not isinstance(config, Config) or config.model_shards > 1 or not config.total_steps:
        return False
    with config.replace(devices=1, run_dir=None).build() as task:
        return task.collector.traceable


def _checked_for(task: Task, points: list[Point]) -> list[Point]:
    """Refuses a grid that a built task cannot take: all but seeds, `init_from` and coefficients."""
    for point in points:
        free = {"init_from", *["seed"] * task.hooks.any_seed}
        free |= (
            lockstep.swept_coefficients(point).keys()
            & optionals(task.learner).all_coefficients.keys()
        )
        for path in point.labels.keys() - free:
            raise ValueError(
                f"{path}={point.labels[path]} needs another task than this one. A sweep of a task "
                "takes seeds, and numbers for its coefficients. Build a task for each other value."
            )
    return points


def _train(
    batch: list[Point], task: Task | None, folder: SweepFolder, chunk_size: int | None
) -> list[Point]:
    """Returns the members with the configs that they ran with."""
    batch = [p._replace(config=p.config.replace(run_dir=folder.path / p.name)) for p in batch]
    devices = sharding.make_mesh(batch[0].config.devices).size
    if task:
        lockstep.train_members(batch, task, devices, chunk_size)
        return batch
    batch = [point._replace(config=_runnable_alone(point.config)) for point in batch]
    if len(batch) == 1:
        with lockstep.outliving_divergence():
            train(batch[0].config)
        return batch
    begun = (p.config for p in batch if RunFolder(str(p.config.run_dir)).record.exists())
    with next(begun, batch[0].config).build() as shared:
        lockstep.train_members(batch, shared, devices, chunk_size)
    return batch


def _runnable_alone(config: Settings) -> Settings:
    """Sets `devices=1` if a rollout does not divide among them. A sweep spreads whole members."""
    if not isinstance(config, Config) or config.model_shards > 1:
        return config
    try:
        check_devices(config, sharding.make_mesh(config.devices))
    except ValueError:
        return config.replace(devices=1)
    return config


def _common_labels(batch: list[Point]) -> dict[str, str]:
    first = batch[0].labels
    return {
        path: text for path, text in first.items() if all(p.labels[path] == text for p in batch)
    }


def _member(point: Point, task: Task | None) -> Member:
    folder = RunFolder(str(point.config.run_dir))
    saved = max(folder.latest.iterations(), default=0)
    # A member that diverged at once has no folder.
    history = read_history(folder.metrics, saved or None) if folder.record.exists() else {}
    steps, iterations = (int(max(history.get(n, []), default=0)) for n in ("steps", "iteration"))
    # A last checkpoint has just been written or verified, so only its notes are read again.
    intact = saved if saved in (0, point.config.planned_iterations) else folder.latest.newest()
    notes = folder.latest.at(intact).notes() if saved else {}
    if saved > iterations:  # The log has lost its last rows.
        steps, iterations = notes["steps"], notes["iteration"]
    return Member(
        values=point.values,
        steps=steps,
        iterations=iterations,
        finished=iterations >= point.config.planned_iterations,
        run_dir=folder.path,
        config=point.config,
        history=history,
        final_return=notes.get("recent_return"),
        _labels=point.labels,
        _policy=task.hooks.replaced.get("policy") if task else None,
        _absolute_dir=folder.path.absolute(),
    )
