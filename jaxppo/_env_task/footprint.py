"""Estimates the peak memory of a policy's rollout and update from their traced programs."""

from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxppo._backends import backend
from jaxppo._devices import program_bytes, sharding
from jaxppo.learner import Learner
from jaxppo.losses import Term
from jaxppo.task import Need, Shapes, Task
from jaxppo.types import Trajectory, Variables


def needs(task: Task, shapes: Shapes) -> dict[str, Need]:
    with backend.as_accelerator():
        collecting = _rollout_bytes(task, shapes.variables, shapes.trajectory)
        learning = _gradient_bytes(task, shapes.variables, shapes.trajectory)
    gradient = min(sharding.bytes_per_device(shapes.variables.params, task.mesh), learning)
    return {
        "the rollout": Need(0, collecting, "lower num_envs or rollout_steps"),
        "the update": Need(gradient, learning - gradient, "raise micro_batches or minibatches"),
    }


def _gradient_bytes(task: Task, variables: Variables, trajectory: Trajectory) -> int:
    """Returns one device's peak bytes while it computes the gradient of a micro-batch."""
    # A stand-in: the run's own loss is light, and may read extras that only a rollout has.
    terms = {"all": Term(lambda now, batch: now.log_prob + now.entropy + now.value)}
    learner = Learner(policy=task.policy, terms=terms, optimizer=task.learner.optimizer)
    batch, mesh = jax.eval_shape(learner.prepare, trajectory), task.mesh
    micro_batches = getattr(task.learner, "micro_batches", 1)
    splits = getattr(task.learner, "minibatches", 1) * micro_batches * mesh.size

    def micro_batch(x: Any) -> jax.ShapeDtypeStruct:
        shape = x.shape
        if learner.policy.independent_steps:
            shape = shape[0] * shape[1], 1, *shape[2:]
        return jax.ShapeDtypeStruct((shape[0] // splits, *shape[1:]), x.dtype)

    weights = jax.tree.leaves((variables.params, variables.frozen))
    shapes = {shape for x in weights for shape in (x.shape, x.shape[::-1])}

    def size(x: Any) -> int:
        return (
            sharding.bytes_per_device(x, mesh)
            if x.shape in shapes
            else program_bytes.array_bytes(x)
        )

    program = jax.make_jaxpr(learner.gradient)(variables, jax.tree.map(micro_batch, batch)).jaxpr
    running_sum = sum(map(size, jax.tree.leaves(variables.params))) * (micro_batches > 1)
    # A shard's gathered weights, and their gradient before it is split.
    gathered = 2 * max(map(program_bytes.array_bytes, weights)) * (mesh.shape[sharding.MODEL] > 1)
    return program_bytes.program_bytes(program, size) + running_sum + gathered


def _rollout_bytes(task: Task, variables: Variables, trajectory: Trajectory) -> int:
    """Returns one device's peak bytes while the critic reads its rows, with next observations."""
    own = jax.tree.map(
        lambda x: x.update(shape=(len(x) // task.mesh.size, *x.shape[1:])), trajectory
    )
    values = jax.make_jaxpr(lambda *x: task.learner.policy.evaluate(*x).value)(variables, own)
    program, _ = partial_eval.dce_jaxpr(values.jaxpr, [True])
    return program_bytes.program_bytes(program) + sum(
        map(program_bytes.array_bytes, jax.tree.leaves(own.observation))
    )
