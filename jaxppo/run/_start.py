"""Where a run starts from: new weights, another run's, or its own last checkpoint."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxppo import _compiler, _processes, _sharding
from jaxppo._settings import Settings
from jaxppo._task import Task, TrainState, Weights
from jaxppo.masked import Moments
from jaxppo.run import _program, _transfer
from jaxppo.run._folder import RunFolder
from jaxppo.run._journal import Counts, restore
from jaxppo.types import Metrics, Tree, Variables

_IMITATION_SALT = 0x5EED5EED


class Start(NamedTuple):
    state: TrainState
    frozen: Tree
    counts: Counts
    imitated: tuple[Weights, Metrics] | None
    """The result of imitation, if that has just run. The first iteration's log carries it."""


class Starter:
    """Makes a task's first state. Runs that share one compile this only once."""

    def __init__(self, task: Task) -> None:
        self.task = task
        jit = functools.partial(jax.jit, compiler_options=_compiler.for_one_call())
        self.keys = jit(_program.keys_of, out_shardings=_sharding.replicated(task.mesh))
        self.state = jit(functools.partial(_first_state, task), donate_argnums=0)

    @functools.cached_property
    def input_shapes(self) -> tuple[Weights, Tree]:
        """The weights and the frozen weights, as shapes with shardings."""
        mesh, variables = self.task.mesh, self.task.shapes().variables
        weights = Weights(variables.params, variables.stats, jax.eval_shape(Moments.empty))
        return (
            _with_shardings(weights, _places(weights, mesh)),
            _with_shardings(variables.frozen, _sharding.by_parameter(variables.frozen, mesh)),
        )

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The state, as shapes with shardings. Only the compiler knows some of those."""
        keys = jax.eval_shape(_program.keys_of, 0)
        keys = _with_shardings(keys, _sharding.replicated(self.task.mesh))
        program = self.state.lower(*self.input_shapes, keys)
        return _with_shardings(program.out_info, program.compile().output_shardings)


def begin(
    config: Settings, starter: Starter, own: RunFolder | None, say: Callable[[str], None] = print
) -> Start:
    """Returns all that the next iteration needs.

    A checkpoint is read into shapes, so that a device never holds new arrays beside stored ones.
    """
    task = starter.task
    if own and own.latest.iterations():
        frozen = _frozen(starter, config.seed)
        state, counts = restore(own, starter.state_shapes)
        if task.learner.reward_discount is None:  # An older run may have kept init_from's.
            moments = _transfer.without_scale(state.learner.return_moments)
            state = state._replace(learner=state.learner.replace(return_moments=moments))
        return Start(state, frozen, counts, None)
    keys, unscaled = starter.keys(np.uint32(config.seed)), False
    if config.init_from:
        RunFolder(config.init_from).read()  # Before a large model is.
        frozen = _frozen(starter, config.seed)
        weights, unscaled = _transfer.read(config, task, starter.input_shapes[0])
    else:
        weights, frozen = _new_weights(task, keys)
    imitated = None
    if task.pretrain:
        # On one device, so that the result does not depend on how many there are.
        local = _sharding.to_host(Variables(weights.params, weights.stats))
        fitted, metrics = task.pretrain(local, jax.random.key(config.seed ^ _IMITATION_SALT), say)
        weights = _sharding.to_host(weights._replace(params=fitted.params, stats=fitted.stats))
        if _processes.count() > 1:
            # An expert or an env may be random in ways that no seed reaches.
            weights = multihost_utils.broadcast_one_to_all(weights)
        imitated = _placed(jax.tree.map(np.array, weights), task.mesh), metrics
        weights = _placed(weights, task.mesh)
    state = starter.state(weights, frozen, keys)
    if unscaled:
        state = _transfer.with_measured_scale(task, state, frozen, config.gamma)
    return Start(state, frozen, Counts(), imitated)


def _new_weights(task: Task, keys: _program.Keys) -> tuple[Weights, Tree]:
    variables = task.initial_variables(keys.weights)
    weights = Weights(variables.params, variables.stats, Moments.empty())
    return _placed(weights, task.mesh), variables.frozen


def _frozen(starter: Starter, seed: int) -> Tree:
    """No checkpoint holds these. The new weights that come with them are freed on return."""
    shapes = starter.input_shapes[1]
    if not jax.tree.leaves(shapes):
        return shapes
    return starter.task.initial_variables(starter.keys(np.uint32(seed)).weights).frozen


def _places(weights: Weights, mesh: Mesh) -> Weights:
    places = jax.tree.map(lambda _: _sharding.replicated(mesh), weights)
    return places._replace(params=_sharding.by_parameter(weights.params, mesh))


def _placed(weights: Weights, mesh: Mesh) -> Weights:
    return jax.device_put(weights, _places(weights, mesh))


def _with_shardings(shapes: Tree, shardings: Tree) -> Tree:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        jax.tree.broadcast(shardings, shapes),
    )


def _first_state(task: Task, weights: Weights, frozen: Tree, keys: _program.Keys) -> TrainState:
    state = _program.start(task, Variables(weights.params, weights.stats, frozen), keys)
    return state._replace(learner=state.learner.replace(return_moments=weights.return_moments))
