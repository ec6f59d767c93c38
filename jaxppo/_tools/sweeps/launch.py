"""`sweep`: trains every combination of some fields' values."""

import dataclasses
from typing import Any

import numpy as np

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
from jaxppo.envs import runs_under_warp, vec_env_in
from jaxppo.rollout import RslRlCollector
from jaxppo.run import Display, read_history, train
from jaxppo.task import Task, optionals

# A folder costs the host some 30 ms, so these take no longer than compiling does.
_MOST_WITH_FOLDERS = 128


@dataclasses.dataclass(frozen=True)
class SweepOptions(Checked):
    chunk_size: int | None = setting(
        None, "The most members to train at once. None: as many as fit and help.", POSITIVE
    )
    folders: bool | None = setting(None, "Whether all members get folders. None: in a small sweep.")


@entry_point()
def sweep(
    config: Settings | Task,
    grid: Grid,
    *,
    chunk_size: int | None = None,
    folders: bool | None = None,
) -> SweepResult:
    """Trains `config` with each combination of the grid's values. The same call resumes.

    On a JAX env, members that differ only in seeds and coefficients train as one program. All
    others train in turn. Each member is an ordinary run in a folder inside `config.run_dir`.

    Args:
        config: what the members share. With a task, they differ only in seeds and coefficients.
        grid: each field's values, as in `{"seed": range(8), "network.hidden": [[32], [64]]}`.
            A dict of values gives them names.
        chunk_size: the most members to train at once. None: as many as fit and help.
        folders: True gives every member its folder, also in a sweep that has ended. With False,
            members that train together are saved together, which is quicker, and each gets its
            folder when it is first opened. None: that, for over 128 members.
    """
    task = config if isinstance(config, Task) else None
    config = task.config if task else config  # type: ignore[assignment]
    if not isinstance(config, Settings):
        raise TypeError(f"sweep takes a config or a task, not a {type(config).__name__}.")
    if config.coordinator or processes.count() > 1:
        raise ValueError("A sweep runs in one process. Give each host a part of the grid instead.")
    options = SweepOptions(chunk_size, folders)
    points = expand(config, grid)
    _refuse_shared_simulator(points, task)
    if config.run_dir:
        existing = SweepFolder(config.run_dir)
        points = existing.matched(points)
        existing.check_usable(points)
    batches = [_checked_for(task, points)] if task else _batches(points)
    folder = existing if config.run_dir else SweepFolder(RunFolder.new().path)
    display = Display(len(points), config.quiet)
    trained: dict[str, Point] = {}
    if folders is None:
        folders = len(points) <= _MOST_WITH_FOLDERS and not folder.packs
    with folder.claimed(points, packs_members=not folders):
        fields = " x ".join(points[0].labels)
        display.say({"sweep": f"{len(points)} members over {fields}", "folder": folder.path})
        for name in sorted(folder.with_folders().intersection(p.name for p in points)):
            set_aside_if_damaged(RunFolder(folder.path / name), name in folder.packs)
        if folders:
            folder.unpack(points)
        for number, batch in enumerate(batches, 1):
            if len(batches) > 1:
                display.say({f"{number}/{len(batches)}": caption(_common_labels(batch))})
            trained |= {p.name: p for p in _train(batch, task, folder, options.chunk_size)}
        own = folder.with_folders()
        members = (_member(trained[p.name], task, folder, p.name in own) for p in points)
        result = SweepResult(folder.path, tuple(members))
        folder.write_summary(result._as_json())
    result._warn_of_unequal_training()
    display.say({"done": f"{len(points)} members, saved in {folder.path}"})
    if not config.quiet:
        print(f"\n{result}", flush=True)
    return result


def _refuse_shared_simulator(points: list[Point], task: Task | None) -> None:
    made = [vec_env_in(getattr(p.config, "env", None)) for p in points]
    if task and isinstance(_innermost(task), RslRlCollector):
        made = [task] * len(points)
    ids = [id(getattr(x, "unwrapped", x)) for x in made if x is not None]
    if len(set(ids)) < len(ids):
        raise ValueError(
            "Members would share one VecEnv, and each would start with the curriculum that the "
            "last one left. Sweep a config whose env is a function that makes a new one."
        )


def _innermost(task: Task) -> Any:
    return getattr(task.collector, "inner", task.collector)  # Imitation wraps it.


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
        return task.collector.traceable and not runs_under_warp(_innermost(task).env)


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
    devices = sharding.make_mesh(batch[0].config.devices).size
    changes = {} if task or _divides_among_devices(batch[0].config) else {"devices": 1}
    batch = [
        p._replace(config=p.config.replace(run_dir=folder.path / p.name, **changes)) for p in batch
    ]
    if task:
        lockstep.train_members(batch, task, folder, devices, chunk_size)
        return batch
    if len(batch) == 1:
        folder.unpack(batch)
        with lockstep.outliving_divergence():
            train(batch[0].config)
        return batch
    begun = (p.config for p in batch if folder.record_of(folder.path / p.name))
    with next(begun, batch[0].config).build() as shared:
        lockstep.train_members(batch, shared, folder, devices, chunk_size)
    return batch


def _divides_among_devices(config: Settings) -> bool:
    """If not, members get `devices=1`, so that each can run alone. A sweep spreads whole ones."""
    if isinstance(config, Config) and config.model_shards == 1:
        try:
            check_devices(config, sharding.make_mesh(config.devices))
        except ValueError:
            return False
    return True


def _common_labels(batch: list[Point]) -> dict[str, str]:
    first = batch[0].labels
    return {
        path: text for path, text in first.items() if all(p.labels[path] == text for p in batch)
    }


def _member(point: Point, task: Task | None, sweep: SweepFolder, has_folder: bool) -> Member:
    path = sweep.path / point.name
    history: dict[str, np.ndarray] = {}  # A member that diverged at once has left nothing.
    notes: dict[str, Any] = {}
    if has_folder:
        history, notes = _history_and_notes(RunFolder(path), point.config.planned_iterations)
    elif run := sweep.packs.read(point.name):
        history, notes = run.history(), run.counts()
    return Member(
        values=point.values,
        steps=notes.get("steps", 0),
        iterations=notes.get("iteration", 0),
        finished=notes.get("iteration", 0) >= point.config.planned_iterations,
        config=point.config,
        history=history,
        final_return=notes.get("recent_return"),
        _labels=point.labels,
        _policy=task.hooks.replaced.get("policy") if task else None,
        _run_dir=path,
        _absolute_dir=path.absolute(),
    )


def _history_and_notes(folder: RunFolder, planned: int) -> tuple[dict[str, Any], dict[str, Any]]:
    saved = max(folder.latest.iterations(), default=0)
    history = read_history(folder.metrics, saved or None) if folder.record.exists() else {}
    logged = {name: int(max(history.get(name, []), default=0)) for name in ("steps", "iteration")}
    # A last checkpoint has just been written or verified, so only its notes are read again.
    intact = saved if saved in (0, planned) else folder.latest.newest()
    notes = folder.latest.at(intact).notes() if saved else {}
    has_lost_rows = saved > logged["iteration"]
    return history, notes if has_lost_rows else notes | logged
