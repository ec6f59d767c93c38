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
from jaxppo.run import _program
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


def begin(
    config: Settings, starter: Starter, own: RunFolder | None, say: Callable[[str], None] = print
) -> Start:
    """Returns all that the next iteration needs."""
    task = starter.task
    resumable = own if own and own.latest.iterations() else None
    source = RunFolder(config.init_from) if config.init_from and not resumable else None
    if source:
        source.read()
    keys = starter.keys(np.uint32(config.seed))
    variables = task.initial_variables(keys.weights)
    weights = _placed(Weights(variables.params, variables.stats, Moments.empty()), task.mesh)
    imitated = None
    if source:
        checkpoints, iteration = source.newest()
        weights = checkpoints.restore(iteration, "weights", weights)
    if task.pretrain and not resumable:
        # On one device, so that the result does not depend on how many there are.
        local = _sharding.to_host(Variables(weights.params, weights.stats))
        fitted, metrics = task.pretrain(local, jax.random.key(config.seed ^ _IMITATION_SALT), say)
        weights = _sharding.to_host(weights._replace(params=fitted.params, stats=fitted.stats))
        if _processes.count() > 1:
            # An expert or an env may be random in ways that no seed reaches.
            weights = multihost_utils.broadcast_one_to_all(weights)
        imitated = _placed(jax.tree.map(np.array, weights), task.mesh), metrics
        weights = _placed(weights, task.mesh)
    state, counts = starter.state(weights, variables.frozen, keys), Counts()
    if resumable:
        state, counts = restore(resumable, state)
    return Start(state, variables.frozen, counts, imitated)


def _placed(weights: Weights, mesh: Mesh) -> Weights:
    everywhere = _sharding.replicated(mesh)
    places = jax.tree.map(lambda _: everywhere, weights)
    return jax.device_put(
        weights, places._replace(params=_sharding.by_parameter(weights.params, mesh))
    )


def _first_state(task: Task, weights: Weights, frozen: Tree, keys: _program.Keys) -> TrainState:
    state = _program.start(task, Variables(weights.params, weights.stats, frozen), keys)
    return state._replace(learner=state.learner.replace(return_moments=weights.return_moments))
