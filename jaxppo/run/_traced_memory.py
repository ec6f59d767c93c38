"""The memory of any policy's passes, from a walk through its traced program."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxppo import _sharding
from jaxppo._task import Task
from jaxppo.losses import Term
from jaxppo.types import Trajectory, Tree, Variables

_STAND_INS: dict[str, Any] = {
    "terms": {"all": Term(lambda now, batch: now.log_prob + now.entropy + now.value)},
    "advantage": lambda rows: (rows.reward, rows.value),
}


def gradient_bytes(task: Task, variables: Variables, trajectory: Trajectory) -> int:
    """The most that one device holds at once while it differentiates its part of a minibatch."""
    # The run's own terms and advantage are light, and may read extras that only a rollout has.
    learner, mesh = dataclasses.replace(task.learner, **_STAND_INS), task.mesh
    batch = jax.eval_shape(learner.prepare, trajectory)
    parts = learner.minibatches * learner.micro_batches * mesh.size

    def part(x: Any) -> jax.ShapeDtypeStruct:
        shape = x.shape
        if learner.policy.independent_steps:
            shape = shape[0] * shape[1], 1, *shape[2:]
        return jax.ShapeDtypeStruct((shape[0] // parts, *shape[1:]), x.dtype)

    weights = jax.tree.leaves((variables.params, variables.frozen))
    shapes = {shape for x in weights for shape in (x.shape, x.shape[::-1])}

    def size(x: Any) -> int:
        return _sharding.bytes_per_device(x, mesh) if x.shape in shapes else array_bytes(x)

    once = dataclasses.replace(learner, micro_batches=1)
    peak = _peak(jax.make_jaxpr(once.gradient)(variables, jax.tree.map(part, batch)).jaxpr, size)
    running_sum = sum(map(size, jax.tree.leaves(variables.params))) * (learner.micro_batches > 1)
    # A shard's gathered weights, and their gradient before it is split.
    gathered = 2 * max(map(array_bytes, weights)) * (mesh.shape[_sharding.MODEL] > 1)
    return peak + running_sum + gathered


def rollout_bytes(task: Task, variables: Variables, trajectory: Trajectory) -> int:
    """The most that one device holds while the critic reads all its rows, beside the next steps."""
    own = jax.tree.map(
        lambda x: x.update(shape=(len(x) // task.mesh.size, *x.shape[1:])), trajectory
    )
    program = jax.make_jaxpr(task.learner.policy.evaluate)(variables, own).jaxpr
    return _peak(program, array_bytes) + sum(map(array_bytes, jax.tree.leaves(own.observation)))


def _peak(program: core.Jaxpr, size: Callable[[Any], int]) -> int:
    """Walks a program in order, and holds each result until its last use."""
    last_use = {id(x): index for index, step in enumerate(program.eqns) for x in step.invars}
    last_use |= {id(x): len(program.eqns) for x in program.outvars}
    freed = [0] * (len(program.eqns) + 1)
    live = peak = 0
    for index, step in enumerate(program.eqns):
        inner = max((_peak(x, size) for x in core.jaxprs_in_params(step.params)), default=0)
        made = {id(x): size(x.aval) for x in step.outvars if id(x) in last_use}
        peak = max(peak, live + max(inner, sum(made.values())))
        for result, taken in made.items():
            freed[last_use[result]] += taken
        live += sum(made.values()) - freed[index]
    return peak


def array_bytes(x: Tree) -> int:
    return math.prod(x.shape) * x.dtype.itemsize
