"""Compiles a task into the function that the runner calls again and again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends import backend, compiler
from jaxppo._devices import fingerprints, layout, programs, sharding
from jaxppo._update import objective
from jaxppo.losses import Term
from jaxppo.task import ResetPoolSize, Task, TrainState, annealing_length, without_inputs
from jaxppo.types import Array, Metrics, Trajectory, Tree

_MAX_ITERATIONS_PER_CALL = 256
_SECONDS_PER_CALL = 0.25
_MAX_BYTES_TO_COPY = 32 << 20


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


class Program:
    """Runs a task's iterations. Here a state has no frozen part, which is never donated."""

    def __init__(self, task: Task) -> None:
        self._task, self._guess = task, task.support.guess
        self._compiled: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        # A term of weight 0 needs no gradient, unless something may yet raise the weight.
        self._skips_resting_terms = not (task.config.callbacks or task.learner.methods)
        self._length = annealing_length(task.learner)
        # Only a user's code reads it, and it would make this run's program unlike any other's.
        self._reads_info = not fingerprints.fingerprint(traced_parts(task, with_collector=False))

    def prepare(self, state: TrainState, frozen: Tree) -> Any:
        """Compiles, unless it has. A JAX env's attribute that is first set makes a new form."""
        task, held = self._task, state.coefficients
        resting = objective.at_rest(task.learner.terms, held) if self._skips_resting_terms else ()
        form = self._guess, resting, *((name, x.dtype, x.shape) for name, x in sorted(held.items()))
        if form not in self._compiled:
            if resting:
                terms = {name: Term(task.learner.terms[name].function, 0.0) for name in resting}
                learner = task.learner.replace(terms={**task.learner.terms, **terms})
                task = dataclasses.replace(task, learner=learner)
            program = main_program(task, state, self._guess)
            if task.collector.traceable:
                program = self._traced(lambda: program.program_for(state, frozen, 1, self._length))
                if program is None:
                    return self.prepare(state, frozen)
            elif task.support.footprint.exact and "collector" not in task.support.replaced:
                rollout = jax.tree.map(
                    lambda x: x.update(sharding=sharding.by_row(task.mesh)),
                    task.support.footprint.shapes(task).trajectory,
                )
                inputs = state, rollout, frozen, self._length
                if self._traced(lambda: program.compile_ahead(*inputs) or True) is None:
                    return self.prepare(state, frozen)
            self._compiled[form] = program, self._copier(state)
        return self._compiled[form]

    def advance(
        self, state: TrainState, frozen: Tree, count: int
    ) -> tuple[TrainState, list[Metrics]]:
        """The runner's one branch: `count` iterations if the collector can be traced, else one.

        Returns the new state and each iteration's metrics. It may use up the old state.
        """
        program, copy = self.prepare(state, frozen)
        if not self._task.collector.traceable:
            state, trajectory, metrics = self._task.collect(copy(state).replace(frozen=frozen))
            trajectory = trajectory if self._reads_info else trajectory.replace(info={})
            inputs = state.replace(frozen=None), trajectory, frozen, self._length
            if (result := self._traced(lambda: program(*inputs))) is None:
                program, _ = self.prepare(inputs[0], frozen)
                result = program(*inputs)
            state, learned = result
            learned = jax.device_get(learned)  # At once, and not with a wait for each.
            return state, [{name: _plain(x) for name, x in (metrics | learned).items()}]
        after, table = queue(
            lambda state, left: program(state, frozen, left, self._length), copy(state), count
        )
        rows, before = table.rows(count), self._guess
        self._guess = fitting_guess(before, rows)
        if self._guess is before:
            return after, rows
        del after
        self._compiled.clear()
        return self.advance(state, frozen, count)

    def _traced(self, call: Callable[[], Any]) -> Any:
        """None if a term has no gradient, and it is worth trying again without resting terms'."""
        try:
            return call()
        except ValueError as error:
            if self._skips_resting_terms or "Reverse-mode" not in str(error):
                raise
        self._skips_resting_terms = True
        self._compiled.clear()
        return None

    def _copier(self, state: TrainState) -> Callable[[TrainState], TrainState]:
        """A small state is copied first, so that it can still be saved if the iterations fail."""
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        if self._guess or size > _MAX_BYTES_TO_COPY:
            return lambda state: state
        return programs.Shared(
            _copy,
            out_shardings=jax.tree.map(lambda x: x.sharding, state),
            compiler_options=compiler.for_one_call(),
        )


def main_program(task: Task, state: TrainState, guess: ResetPoolSize | None) -> Any:
    """Returns `repeat` under `jit` if the collector can be traced, and else the update alone."""

    def iterations(state: TrainState, frozen: Tree, count: Array, length: Any = None) -> Tree:
        one = functools.partial(iterate, _annealed_over(task, length), guess)
        return repeat(one, state, frozen, count)

    def update(state: TrainState, rollout: Trajectory, frozen: Tree, length: Any = None) -> Tree:
        return _learn(_annealed_over(task, length), state, rollout, frozen)

    traceable = task.collector.traceable
    return programs.Shared(
        iterations if traceable else update,
        depends_on=("main", traced_parts(task, with_collector=traceable), guess and guess.size),
        # After a wrong guess, the state is needed again.
        donate_argnums=() if guess else 0,
        out_shardings=(jax.tree.map(lambda x: x.sharding, state), sharding.replicated(task.mesh)),
        compiler_options=compiler_options(task, state),
    )


def traced_parts(task: Task, with_collector: bool) -> Any:
    """What a task's programs depend on. Coefficients and the run's length reach them as data."""
    if type(task) is not Task:
        return task
    collector = task.collector if with_collector else None
    return without_inputs(task.learner), collector, task.mesh, task.rows


def iterate(
    task: Task, guess: ResetPoolSize | None, state: TrainState, frozen: Tree
) -> tuple[TrainState, Metrics]:
    """`task.iterate`, laid out on the task's devices, and with the metrics for its checks."""
    with layout.tracing(task.mesh, guess.size if guess else None):
        state, trajectory, metrics = task.collect(state.replace(frozen=frozen))
    state, learned = _learn(task, state, trajectory, frozen)
    return state, metrics | learned


def fitting_guess(
    guess: ResetPoolSize | None, rows: list[Metrics], runs: int = 1
) -> ResetPoolSize | None:
    """Takes the needs out of some iterations' metrics, and returns the same guess if it met them.

    Otherwise the iterations are void, and must run again. `runs` share each device's memory.
    """
    if guess is None:
        return None
    if any(guess.metric not in row for row in rows):  # A user's collector has left it out.
        return None
    needed = max((int(row.pop(guess.metric)) for row in rows), default=0)
    return guess if needed <= guess.size else guess.larger(needed, runs)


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
        return state, jnp.stack([jnp.asarray(metrics[name], jnp.float32) for name in names])

    if backend.branches_on_host():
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
    sizes = members * minibatch, task.steps_per_iteration
    return {
        **compiler.for_many_calls(state.learner.params, *sizes),
        **task.support.compiler_options,
    }


def _annealed_over(task: Task, length: Any) -> Task:
    if length is None:
        return task
    return dataclasses.replace(task, learner=dataclasses.replace(task.learner, anneal_over=length))


def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _learn(
    task: Task, state: TrainState, trajectory: Trajectory, frozen: Tree
) -> tuple[TrainState, Metrics]:
    state, metrics = task.learn(state.replace(frozen=frozen), trajectory)
    return state.replace(frozen=None), metrics


def _plain(value: Any) -> float | str:
    return value if isinstance(value, str) else float(value)
