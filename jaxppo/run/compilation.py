"""Compiles a task into the function that the runner calls again and again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxppo._backends import backend, compiler
from jaxppo._devices import layout, program_bytes, programs, sharding
from jaxppo._update.state import copy_with
from jaxppo.task import Columns, ResetPoolSize, Task, TrainState, has_field, optionals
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

    def columns(self, count: int) -> list[Columns]:
        """As `rows`, for values that have a member axis first."""
        rows = np.array(self.values[:, :count].transpose(1, 2, 0), np.float64, order="C")
        return [dict(zip(self.names, row, strict=True)) for row in rows]


class Program:
    """Runs a task's iterations. Here a state has no frozen part, which is never donated."""

    def __init__(self, task: Task) -> None:
        self._task, self._pool = task, task.hooks.compilation.reset_pool
        self._programs: dict[Any, tuple[programs.Shared, Callable[[TrainState], TrainState]]] = {}
        self._learner = optionals(task.learner)
        # An argument, so that runs of different lengths share a program.
        length = has_field(task.learner, "anneal_over") and self._learner.anneal_over
        self._length = np.int32(length) if length else None

    def prepare(self, state: TrainState, frozen: Tree) -> None:
        """Compiles, or starts to, if the arguments' shapes are known before the first rollout."""
        task, footprint = self._task, self._task.hooks.footprint
        if task.collector.traceable:
            self._program(state, programs.Shared.program_for, frozen, 1)
        elif footprint.exact and "collector" not in task.hooks.replaced:
            by_row, rollout = sharding.by_row(task.mesh), footprint.shapes(task).trajectory
            rollout = jax.tree.map(lambda x: x.update(sharding=by_row), rollout)
            self._program(state, programs.Shared.compile_ahead, rollout, frozen)

    def advance(
        self, state: TrainState, frozen: Tree, count: int
    ) -> tuple[TrainState, list[Metrics]]:
        """The runner's one branch: `count` iterations if the collector can be traced, else one.

        Returns the new state and each iteration's metrics. It may use up the old state.
        """
        if not self._task.collector.traceable:
            state, rollout, metrics = self._task.collect(state.replace(frozen=frozen))
            state = state.replace(frozen=None)
            program, copy = self._program(state, programs.Shared.program_for, rollout, frozen)
            state, learned = self._update(program, copy(state), rollout, frozen, self._length)
            learned = jax.device_get(learned)  # At once, and not with a wait for each.
            return state, [{name: _plain(x) for name, x in (metrics | learned).items()}]
        program, copy = self._program(state, programs.Shared.program_for, frozen, 1)
        after, table = queue(
            lambda state, left: program(state, frozen, left, self._length), copy(state), count
        )
        rows, before = table.rows(count), self._pool
        self._pool = sufficient_pool(before, rows)
        if self._pool is before:
            return after, rows
        del after
        self._programs.clear()
        return self.advance(state, frozen, count)

    def _update(self, program: programs.Shared, state: TrainState, *others: Tree) -> Tree:
        """Collects the next rollout meanwhile, if the task can and the run will need it.

        The envs stay in this thread, which gets the signals. The update starts in another, because
        a CPU runs one thread's programs in their order, and so would make acting wait for it.
        """
        collect_ahead = self._task.hooks.collect_ahead
        if not collect_ahead or int(state.learner.iteration) + 1 >= self._task.iterations:
            return program(state, *others)
        compiled = program.program_for(state, *others)

        def update() -> Tree:
            return jax.block_until_ready(compiled(state, *others))

        with ThreadPoolExecutor(1) as thread:
            return collect_ahead(lambda: thread.submit(update)).result()

    def _program(
        self, state: TrainState, trace: Callable[..., Any], *arguments: Tree
    ) -> tuple[programs.Shared, Callable[[TrainState], TrainState]]:
        """Traces, unless it has. A JAX env's attribute that is first set makes a new form."""
        task, held = self._task, state.coefficients
        form = tuple((name, x.dtype, x.shape) for name, x in sorted(held.items()))
        logged = self._only_logged(held)

        def traced(task: Task) -> Any:
            program = main_program(task, state, self._pool)
            trace(program, state, *arguments, self._length)
            return program, self._copier(state)

        if logged and (task.config.callbacks or self._learner.methods):
            # These may raise a weight, so a term keeps its gradient, if JAX can take one.
            if not {(form, ()), (form, logged)} & self._programs.keys():
                with contextlib.suppress(ValueError):
                    self._programs[form, ()] = traced(task)
            logged = () if (form, ()) in self._programs else logged
        if (form, logged) not in self._programs:
            terms = self._learner.terms
            fixed = {name: dataclasses.replace(terms[name], weight=0.0) for name in logged}
            self._programs[form, logged] = traced(
                _with_learner(task, terms={**terms, **fixed}) if logged else task
            )
        return self._programs[form, logged]

    def _only_logged(self, held: Mapping[str, Array]) -> tuple[str, ...]:
        """Names the terms whose weight is a coefficient that is now 0, which need no gradient.

        One that is per step costs too little to be worth a program of its own.
        """
        terms = self._learner.terms if has_field(self._task.learner, "terms") else {}
        return tuple(
            name
            for name, term in terms.items()
            if not term.per_step and isinstance(term.weight, str)
            if np.asarray(held.get(term.weight)) == 0
        )

    def _copier(self, state: TrainState) -> Callable[[TrainState], TrainState]:
        """A small state is copied first, so that it can still be saved if the iterations fail.

        So is any whose weights go on acting during the update.
        """
        is_large = program_bytes.tree_bytes(state) > _MAX_BYTES_TO_COPY
        if self._pool or (is_large and not self._task.hooks.collect_ahead):
            return lambda state: state
        return programs.Shared(
            _copy,
            out_shardings=jax.tree.map(lambda x: x.sharding, state),
            compiler_options=compiler.for_one_call(),
        )


def main_program(task: Task, state: TrainState, pool: ResetPoolSize | None) -> programs.Shared:
    """Returns `repeat` under `jit` if the collector can be traced, and else the update alone."""

    def annealed_over(length: Any) -> Task:
        return task if length is None else _with_learner(task, anneal_over=length)

    def iterations(state: TrainState, frozen: Tree, count: Array, length: Any = None) -> Tree:
        return repeat(functools.partial(iterate, annealed_over(length), pool), state, frozen, count)

    def update(state: TrainState, rollout: Trajectory, frozen: Tree, length: Any = None) -> Tree:
        return _learn(annealed_over(length), state, rollout, frozen)

    return programs.Shared(
        iterations if task.collector.traceable else update,
        # If the reset pool turns out too small, the state is needed again.
        donate_argnums=() if pool else 0,
        out_shardings=(jax.tree.map(lambda x: x.sharding, state), sharding.replicated(task.mesh)),
        compiler_options=task.hooks.compilation.options(task, state.params, 1),
    )


def iterate(
    task: Task, pool: ResetPoolSize | None, state: TrainState, frozen: Tree
) -> tuple[TrainState, Metrics]:
    """`task.iterate`, laid out on the task's devices, and with the metrics for its checks."""
    with layout.tracing(task.mesh, pool.size if pool else None):
        state, trajectory, metrics = task.collect(state.replace(frozen=frozen))
    state, learned = _learn(task, state, trajectory, frozen)
    return state, metrics | learned


def sufficient_pool(
    pool: ResetPoolSize | None, rows: list[Metrics], runs: int = 1
) -> ResetPoolSize | None:
    """Takes the needs out of some iterations' metrics, and returns the same pool if it met them.

    Otherwise the iterations are void, and must run again. `runs` share each device's memory.
    """
    # A user's collector may have left the metric out.
    if pool is None or any(pool.metric not in row for row in rows):
        return None
    needed = max((int(row.pop(pool.metric)) for row in rows), default=0)
    return pool if needed <= pool.size else pool.larger(needed, runs)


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


def _with_learner(task: Task, **fields: Any) -> Task:
    return dataclasses.replace(task, learner=copy_with(task.learner, **fields))


def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _learn(
    task: Task, state: TrainState, trajectory: Trajectory, frozen: Tree
) -> tuple[TrainState, Metrics]:
    state, metrics = task.learn(state.replace(frozen=frozen), trajectory)
    if "update/weight_norm" not in metrics:  # No run saves weights that are not finite.
        metrics = metrics | {"update/weight_norm": optax.tree.norm(state.params)}
    return state.replace(frozen=None), metrics


def _plain(value: Any) -> float | str:
    return value if isinstance(value, str) else float(value)
