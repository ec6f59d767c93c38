"""Where packed runs start from: first states that are made together, or their last pack."""

import functools
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxppo._backends import compiler, control_flow
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import programs
from jaxppo._store.checkpoint import is_key, keys_as_bits, name_of
from jaxppo._store.folder import RunFolder
from jaxppo._store.packs import PackedRun, Packs
from jaxppo.masked import Moments
from jaxppo.run import start
from jaxppo.run.best import TRAINED
from jaxppo.run.journal import RunCounters, from_parts, named_arrays, parts_of
from jaxppo.run.packed import PackMember, PackStart
from jaxppo.run.record import Record, stored_agent
from jaxppo.run.sameness import compare, declared_by_task
from jaxppo.task import Task, TrainState, Weights
from jaxppo.types import Array, Tree


class PackStarter:
    """Starts and resumes the packed runs of one task."""

    def __init__(self, starter: start.Starter, packs: Packs) -> None:
        self._starter, self._task, self._packs = starter, starter.task, packs
        # Traced once, for its shapes and for the program.
        self._one = jax.jit(functools.partial(_first_state, self._task))
        self._many = programs.Shared(self._first_states, compiler_options=compiler.for_one_call())
        self._agent = json.loads(json.dumps(stored_agent(self._task)))
        self._salt = RunFolder(packs.folder).new_salt()
        self._records: dict[Hashable, Record] = {}
        self._same: dict[tuple[Record, int], tuple[bool, Any]] = {}

    @functools.cached_property
    def shapes(self) -> tuple[TrainState, Tree]:
        """Of one run's state, and of its frozen weights."""
        return self._one.eval_shape(np.uint32(0), start.first_values(self._task, {}))

    def record_for(self, config: RunSettings, setting: Hashable) -> Record:
        """Configs of one `setting` differ only in their seeds and folders."""
        if setting not in self._records:
            record = self._records[setting] = Record(config)
            record.declared |= declared_by_task(self._task)
            record.open_in_pack(self._agent, self._salt)
        return self._records[setting]

    def can_resume(self, member: PackMember, run: PackedRun) -> bool:
        """Whether nothing has changed that a resume would refuse, accept or warn of."""
        stored, evaluator = run.listing.shared_record, self._task.hooks.evaluator
        if run.listing.seed != member.config.seed:
            return False
        if (key := (member.record, id(stored))) not in self._same:
            changes = compare(run.listing.record, member.config, member.record.declared)
            same = not any(changes) and stored["agent"] == self._agent
            same &= run.best_metric == (evaluator.metric if evaluator.evaluate else TRAINED)
            same &= self._layout == {
                name: (kind.base, kind.shape)
                for name, (kind, *_) in (run.row.dtype.fields or {}).items()
                if name.startswith(("weights.", "training.", "coefficients."))
            }
            member.record.add_changing(stored["changing"])
            self._same[key] = same, stored  # Which keeps its id from being used again.
        return self._same[key][0]

    def begin(
        self, members: Sequence[PackMember], swept: Sequence[Mapping[str, Any]], at_once: int
    ) -> PackStart:
        """`swept` holds each member's own coefficients. One program serves `at_once` members."""
        self._task.hooks.restart()
        if any(member.config.init_from for member in members):
            state = stacked([self._begin_one(*pair) for pair in zip(members, swept, strict=True)])
        else:
            state = self._begin_all([x.config.seed for x in members], swept, at_once)
        arrays, size = named_arrays(state), len(members)
        tallies = {
            f"counts.{name}": np.full(size, np.nan if x is None else x)
            for name, x in vars(RunCounters()).items()
        }
        tallies |= {f"first.{name}": x for name, x in self._coefficients(swept).items()}
        tallies |= {f"best.{name}": np.zeros(size, int) for name in ("iteration", "steps")}
        tallies["best.score"] = np.full(size, np.nan)
        for name in (name for name in arrays if name.startswith("weights.")):
            tallies[f"best.{name}"] = np.zeros(arrays[name].shape, arrays[name].dtype)
        return PackStart(state, self.shapes[1], tallies, [])

    def resume(self, runs: Sequence[PackedRun]) -> PackStart:
        """Takes runs that are at the same iteration."""
        self._task.hooks.restart()
        names = [name for name in runs[0].row.dtype.names or () if name != "log"]
        arrays = {name: np.stack([run.row[name] for run in runs]) for name in names}

        def take(prefix: str, path: Any, like: Any) -> np.ndarray:
            if not math.prod(like.shape):
                return np.zeros((len(runs), *like.shape), like.dtype)
            return arrays.pop(prefix + name_of(path))

        like, frozen = self.shapes
        parts = parts_of(like) | {"coefficients": like.coefficients}
        parts = {
            x: jax.tree.map_with_path(functools.partial(take, f"{x}."), parts[x]) for x in parts
        }
        state = from_parts(parts, like)
        state = state.replace(learner=state.learner.replace(coefficients=parts["coefficients"]))
        histories, done = [run.history() for run in runs], runs[0].iteration
        columns = {
            name: np.stack([x.get(name, np.full(done, np.nan)) for x in histories], axis=1)
            for name in set[str]().union(*histories)
        }
        log = [{name: x[iteration] for name, x in columns.items()} for iteration in range(done)]
        return PackStart(state, frozen, arrays, log)

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        def as_bits(x: Any) -> Any:
            return jax.eval_shape(jax.random.key_data, x) if is_key(x) else x

        arrays = named_arrays(jax.tree.map(as_bits, self.shapes[0]))
        return {name: (x.dtype, x.shape) for name, x in arrays.items()}

    def _begin_one(self, member: PackMember, swept: Mapping[str, Any]) -> TrainState:
        with member.around():
            state = start.begin(member.config, self._starter, swept).state
        return jax.device_get(keys_as_bits(state))

    def _begin_all(
        self, seeds: Sequence[int], swept: Sequence[Mapping[str, Any]], at_once: int
    ) -> TrainState:
        inputs = np.array(seeds, np.uint32), self._coefficients(swept)
        groups = np.resize(np.arange(len(seeds)), (math.ceil(len(seeds) / at_once), at_once))
        take = functools.partial(np.take, axis=0)
        states = [
            self._many(*jax.tree.map(functools.partial(take, indices=x), inputs)) for x in groups
        ]
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(seeds)], *jax.device_get(states))

    def _first_states(self, seeds: Array, coefficients: Mapping[str, Array]) -> TrainState:
        return keys_as_bits(control_flow.map_each(self._one, seeds, coefficients)[0])

    def _coefficients(self, swept: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        first = jax.device_get(start.first_values(self._task, {}))
        return {name: np.array([own.get(name, x) for own in swept]) for name, x in first.items()}


def stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def _first_state(task: Task, seed: Array, swept: Mapping[str, Any]) -> tuple[TrainState, Tree]:
    variables = task.new_variables(key := jax.random.key(seed))
    weights = Weights(variables.params, variables.stats, Moments.empty())
    return start.first_state(task, weights, variables.frozen, key, swept), variables.frozen
