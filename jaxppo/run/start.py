"""Where a run starts from: new weights, another run's, or its own last checkpoint."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import layout, processes, programs, sharding
from jaxppo._store.folder import RunFolder
from jaxppo._update import named_coefficients
from jaxppo.masked import Moments
from jaxppo.run import transfer
from jaxppo.run.changes import Changes
from jaxppo.run.compilation import Program
from jaxppo.run.journal import RunCounters, restore
from jaxppo.task import Task, TrainState, Weights, optionals
from jaxppo.types import Array, Tree, Variables


class Start(NamedTuple):
    """All that the next iteration needs."""

    state: TrainState
    frozen: Tree
    counts: RunCounters
    changes: Changes


class Starter:
    """Holds a task's programs. Runs that share one compile them only once."""

    def __init__(self, task: Task) -> None:
        self.task, self.program = task, Program(task)
        jit = functools.partial(programs.Shared, compiler_options=compiler.for_one_call())
        self.make_key = jit(jax.random.key, out_shardings=sharding.replicated(task.mesh))
        self.make_state = jit(functools.partial(first_state, task), donate_argnums=0)
        self._drawn = jit(task.new_variables)
        self.of_pretraining: Starter | None = None
        """That of the last run's pretraining, which the next may be able to use."""

    def new_variables(self, key: Array) -> Variables:
        return (self.task.new_variables if self.task.hooks.read_variables else self._drawn)(key)

    @functools.cached_property
    def input_shapes(self) -> tuple[Weights, Tree]:
        """The policy's weights and the frozen ones, as shapes with shardings."""
        mesh, variables = self.task.mesh, self.task.hooks.footprint.shapes(self.task).variables
        weights = Weights(variables.params, variables.stats, jax.eval_shape(Moments.empty))
        return (
            _with_shardings(weights, _places(weights, mesh)),
            _with_shardings(variables.frozen, sharding.by_parameter(variables.frozen, mesh)),
        )

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The state, as shapes with shardings. Only the compiler knows some of those."""
        key = _with_shardings(
            jax.eval_shape(jax.random.key, 0), sharding.replicated(self.task.mesh)
        )
        program = self.make_state.program_for(*self.input_shapes, key, first_values(self.task, {}))
        shapes = _with_shardings(program.compiled.out_info, program.compiled.output_shardings)
        return program.out_tree.unflatten(jax.tree.leaves(shapes))


def resume(
    config: RunSettings,
    starter: Starter,
    folder: RunFolder,
    swept: Mapping[str, Any],
    changed: Collection[str] = (),
) -> Start:
    """Reads into shapes, so that a device never holds new arrays beside stored ones.

    A coefficient in `changed` takes the config's value, whatever the run had set it to.
    """
    task, frozen = starter.task, _frozen(starter, config.seed)
    newest = processes.by_first(lambda: folder.latest.newest(whole=True))
    state, notes = restore(folder.latest.at(newest), starter.state_shapes)
    changes = Changes(task, swept)
    state = changes.restore(task.hooks.storage.migrate_state(task, state), notes, config, changed)
    return Start(state, frozen, RunCounters(**notes), changes)


def begin(
    config: RunSettings,
    starter: Starter,
    swept: Mapping[str, Any],
    pretrain: Callable[[Weights], Weights] | None = None,
) -> Start:
    """`swept` holds coefficients that differ from the task's own."""
    task, finish = starter.task, None
    if config.init_from:
        source = transfer.source_of(config, task)  # Before a large model is read.
        frozen = _frozen(starter, config.seed)
        weights, finish = transfer.read(source, config, task, starter.input_shapes[0])
    else:
        variables = starter.new_variables(starter.make_key(np.uint32(config.seed)))
        weights, frozen = (
            Weights(variables.params, variables.stats, Moments.empty()),
            variables.frozen,
        )
        del variables
    if pretrain:
        weights = pretrain(sharding.to_host(weights))
    start = begin_with(weights, frozen, config.seed, starter, swept)
    return start._replace(state=finish(start.state, frozen)) if finish else start


def begin_with(
    weights: Weights, frozen: Tree, seed: int, starter: Starter, swept: Mapping[str, Any]
) -> Start:
    weights = placed(weights, starter.task.mesh)
    state = starter.make_state(
        weights, frozen, starter.make_key(np.uint32(seed)), first_values(starter.task, swept)
    )
    return Start(state, frozen, RunCounters(), Changes(starter.task, swept))


def placed(weights: Weights, mesh: Mesh) -> Weights:
    return jax.device_put(weights, _places(weights, mesh))


def first_values(task: Task, swept: Mapping[str, Any]) -> dict[str, Any]:
    """The coefficients are an argument, so that runs which differ in them share a program."""
    return {**named_coefficients.initial(optionals(task.learner).all_coefficients), **swept}


def _frozen(starter: Starter, seed: int) -> Tree:
    """No checkpoint holds these. The new weights that come with them are freed on return."""
    shapes = starter.input_shapes[1]
    if not jax.tree.leaves(shapes):
        return shapes
    return starter.new_variables(starter.make_key(np.uint32(seed))).frozen


def _places(weights: Weights, mesh: Mesh) -> Weights:
    places = jax.tree.map(lambda _: sharding.replicated(mesh), weights)
    return places._replace(params=sharding.by_parameter(weights.params, mesh))


def _with_shardings(shapes: Tree, shardings: Tree) -> Tree:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        jax.tree.broadcast(shardings, shapes),
    )


def first_state(
    task: Task, weights: Weights, frozen: Tree, key: Array, swept: Mapping[str, Any]
) -> TrainState:
    with layout.tracing(task.mesh):
        state = task.init(key, Variables(weights.params, weights.stats, frozen, swept))
    learner = state.learner.replace(return_moments=weights.return_moments)
    return state.replace(learner=learner, frozen=None)
