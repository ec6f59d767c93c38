"""Compiles a task into the function that the runner calls again and again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo import _backend, _compiler, _sharding
from jaxppo._task import Task, TrainState
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

_MAX_ITERATIONS_PER_CALL = 256
_SECONDS_PER_CALL = 0.25
_MAX_BYTES_TO_COPY = 32 << 20

Advance = Callable[[TrainState, int], tuple[TrainState, list[Metrics]]]
"""Runs some iterations, and returns the new state and each one's metrics. It may use up the old."""


class Keys(NamedTuple):
    weights: Array
    collector: Array
    iterations: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """The metrics of some iterations, as one array, which is quicker to compile and to fetch."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Array | np.ndarray
    """`[iterations, names]`."""

    def rows(self, count: int) -> list[Metrics]:
        lists = np.asarray(self.values)[:count].tolist()
        return [dict(zip(self.names, row, strict=True)) for row in lists]


def keys_of(seed: int | Array) -> Keys:
    return Keys(*jax.random.split(jax.random.key(seed), 3))


def start(task: Task, variables: Variables, keys: Keys) -> TrainState:
    """Returns the state before the first iteration."""
    learner = task.learner.init(variables, task.rows)
    learner = learner.replace(
        params=_sharding.split_parameters(learner.params, task.mesh),
        optimizer=_sharding.split_parameters(learner.optimizer, task.mesh),
        running_return=_sharding.split_rows(learner.running_return, task.mesh),
    )
    return TrainState(learner, task.collector.init(variables, keys.collector), keys.iterations)


def iterate(task: Task, state: TrainState, frozen: Tree) -> tuple[TrainState, Metrics]:
    """One iteration of a task whose collector can be traced."""
    collect_key, learn_key = _keys(state.key, state.learner.iteration)
    collector, trajectory, metrics = task.collector.collect(
        state.learner.variables(frozen), state.collector, collect_key
    )
    state, learned = _learn(
        task, state._replace(collector=collector), trajectory, learn_key, frozen
    )
    return state, metrics | learned


def repeat(
    iteration: Callable[..., tuple[Tree, Metrics]], state: Tree, frozen: Tree, count: Array
) -> tuple[Tree, Table]:
    """Runs up to `count` iterations, and returns their metrics in a table of a fixed length.

    The count is traced, so one program serves any, and a run's result does not depend on how
    its iterations were grouped. Such a loop would stop a GPU for the host at each turn, so there
    the program is a single iteration whatever the count, and `queue` does the repeating.
    """
    iteration = jax.jit(iteration)  # Traced once, for its shapes and for the loop.
    names = tuple(iteration.eval_shape(state, frozen)[1])

    def once(state: Tree) -> tuple[Tree, Array]:
        state, metrics = iteration(state, frozen)
        return state, jnp.stack([metrics[name].astype(jnp.float32) for name in names])

    if _backend.branches_on_host():
        state, row = once(state)
        return state, Table(names, row[None])

    def record(index: Array, carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        state, row = once(carry[0])
        return state, carry[1].at[index].set(row)

    table = jnp.zeros((_MAX_ITERATIONS_PER_CALL, len(names)), jnp.float32)
    state, table = jax.lax.fori_loop(0, count, record, (state, table))
    return state, Table(names, table)


def queue(
    call: Callable[[Tree, Any], tuple[Tree, Table]], state: Tree, count: int | np.ndarray
) -> tuple[Tree, Table]:
    """Calls a compiled `repeat` until `count` iterations have run, and only then waits for them."""
    tables, done = [], 0
    while not done or done < np.max(count):
        state, table = call(state, count - done)
        tables.append(table.values)
        done += table.values.shape[-2]
    return state, Table(table.names, np.concatenate(jax.device_get(tables), axis=-2))


def iterations_per_call(seconds_each: float) -> int:
    """Enough to hide the cost of a call, and few enough that the run stays responsive."""
    return int(np.clip(_SECONDS_PER_CALL / seconds_each, 1, _MAX_ITERATIONS_PER_CALL))


def compiler_options(task: Task, state: TrainState, members: int = 1) -> dict[str, Any]:
    minibatch = task.steps_per_iteration // task.learner.minibatches
    return _compiler.for_many_calls(state.learner.params, members * minibatch)


def main_program(task: Task, state: TrainState) -> Any:
    """Returns `repeat` under `jit` if the collector can be traced, and else `_learn`."""
    many = functools.partial(repeat, functools.partial(iterate, task))
    return jax.jit(
        many if task.collector.traceable else functools.partial(_learn, task),
        # After a wrong guess, the state is needed again.
        donate_argnums=() if task.guess else 0,
        out_shardings=(jax.tree.map(lambda x: x.sharding, state), _sharding.replicated(task.mesh)),
        compiler_options=compiler_options(task, state),
    )


def compile_task(task: Task, state: TrainState, frozen: Tree) -> Advance:
    """The runner's one branch: many iterations a call if the collector can be traced, else one.

    A small state is copied first, so that it can still be saved if those iterations fail.
    """
    advance = (_compile_whole if task.collector.traceable else _compile_parts)(task, state, frozen)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    if task.guess or size > _MAX_BYTES_TO_COPY:
        return advance
    copy = jax.jit(
        functools.partial(jax.tree.map, jnp.copy),
        out_shardings=jax.tree.map(lambda x: x.sharding, state),
        compiler_options=_compiler.for_one_call(),
    )
    return lambda state, count: advance(copy(state), count)


def _compile_parts(task: Task, state: TrainState, frozen: Tree) -> Advance:
    learn = main_program(task, state)
    keys = jax.jit(_keys, compiler_options=_compiler.for_one_call())

    def advance_once(state: TrainState, _: int) -> tuple[TrainState, list[Metrics]]:
        collect_key, learn_key = keys(state.key, state.learner.iteration)
        collector, trajectory, metrics = task.collector.collect(
            state.learner.variables(frozen), state.collector, collect_key
        )
        state, learned = learn(state._replace(collector=collector), trajectory, learn_key, frozen)
        return state, [{name: _plain(x) for name, x in (metrics | learned).items()}]

    return advance_once


def _compile_whole(task: Task, state: TrainState, frozen: Tree) -> Advance:
    compiled = main_program(task, state).lower(state, frozen, 1).compile()

    def advance(state: TrainState, count: int) -> tuple[TrainState, list[Metrics]]:
        nonlocal task, compiled
        after, table = queue(lambda state, left: compiled(state, frozen, left), state, count)
        rows = table.rows(count)
        if not (larger := task.outgrown(rows)):
            return after, rows
        del after
        task, compiled = larger, main_program(larger, state).lower(state, frozen, 1).compile()
        return advance(state, count)

    return advance


def _learn(
    task: Task, state: TrainState, trajectory: Trajectory, key: Array, frozen: Tree
) -> tuple[TrainState, Metrics]:
    learner, metrics = task.learner.update(state.learner, trajectory, key, frozen)
    return state._replace(learner=learner), metrics


def _keys(key: Array, iteration: Array) -> tuple[Array, ...]:
    """Returns an iteration's keys for collecting and for learning."""
    numbers = 2 * iteration.astype(jnp.uint32) + jnp.arange(2, dtype=jnp.uint32)
    return tuple(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))


def _plain(value: Any) -> float | str:
    return value if isinstance(value, str) else float(value)
