"""Gradient descent on any loss: shuffling, micro-batches, clipping, skipping and stopping."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxppo._backends import backend, control_flow, packing, shuffle
from jaxppo.types import Array, Metrics, Scalar, Schedule, Tree

__all__ = ["Descent", "GradientStep", "Loss", "Move", "Outcome"]

_COUNTS = ("update/gradient_steps", "update/skipped", "update/braked")


class GradientStep(NamedTuple):
    """The current minibatch, and the number of its gradient step."""

    number: Array
    """The planned gradient step's: `first_step`, and one more for each minibatch since."""
    minibatch: Tree
    """All of its rows, of which a loss may be given a micro-batch."""
    carry: Tree = None
    """From the last `Move`."""


class Move(NamedTuple):
    """What to do with a minibatch's gradient."""

    size: Scalar | Mapping[str, Scalar] = 1.0
    """A factor on the optimiser's update, or one for each top-level key of the parameters."""
    skip: Array | bool = False
    stop: Array | bool = False
    """Take neither this step nor any after it."""
    carry: Tree = None


class Outcome(NamedTuple):
    """What `Descent.run` returns."""

    params: Tree
    optimizer_state: optax.OptState
    carry: Tree
    metrics: Metrics
    """The loss's, averaged over the steps whose gradient was finite, and counts of the steps."""
    first_metrics: Metrics
    """Those of the first minibatch."""


Loss: TypeAlias = Callable[[Tree, Tree, GradientStep], tuple[Array, Metrics]]
"""Maps parameters, some rows and the step to a loss and scalar metrics.

Both are added up over the micro-batches, so divide by the size of `step.minibatch`.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Descent:
    """Minimises a loss over rows. The methods are pure, and written on whole arrays."""

    optimizer: optax.GradientTransformation
    epochs: int = 1
    minibatches: int = 1
    micro_batches: int = 1
    max_grad_norm: Scalar | Schedule | None = None
    shards: int = 1
    """How many devices share the rows. Each shuffles its own, so no rows travel."""
    axis_name: str | None = None
    """A `pmap` axis over which gradients and metrics are added up."""

    def run(
        self,
        loss: Loss,
        params: Tree,
        optimizer_state: optax.OptState,
        rows: Tree,
        key: Array,
        *,
        first_step: Array | int = 0,
        gradient: Callable[[Tree, GradientStep], tuple[Tree, Metrics]] | None = None,
        steer: Callable[[GradientStep, Metrics], Move] | None = None,
        carry: Tree = None,
        frozen: Tree = None,
    ) -> Outcome:
        """Takes the gradient steps of all epochs. One whose gradient is not finite is skipped.

        Args:
            loss: what to minimise.
            params: its first argument.
            optimizer_state: from `optimizer.init(params)`, or from the last outcome.
            rows: arrays whose first axis is shuffled and split into minibatches.
            key: for the shuffles.
            first_step: the number of the first gradient step, for schedules.
            gradient: gives the gradient and the metrics in place of `self.gradient(loss, ...)`.
            steer: decides on each step, given the loss's metrics.
            carry: what `steer` starts with.
            frozen: other weights that the loss reads. Only their size matters here.
        """
        planned, count = self.epochs * self.minibatches, self._count(rows)
        by_shard = jax.tree.map(
            lambda x: x.reshape(self.shards, count // self.shards, *x.shape[1:]), rows
        )
        order = shuffle.permutations(key, self.shards * self.epochs, count // self.shards)
        order = order.reshape(self.shards, planned, -1)
        pack, unpack = packing.packing_for(self.optimizer, params)
        straight = backend.straight_line((params, frozen))
        batch = count // (self.minibatches * self.shards)
        carried = pack if packing.stays_packed(params, batch) else unpack

        differentiate = gradient or functools.partial(self.gradient, loss)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def one_step(state: Tree, index: Array) -> tuple[Tree, Metrics]:
            take = jax.vmap(lambda x, rows: x.at[rows].get(mode="promise_in_bounds"))
            chosen = order[:, index]
            minibatch = jax.tree.map(lambda x: jax.lax.collapse(take(x, chosen), 0, 2), by_shard)
            step = GradientStep(first_step + index, minibatch, state[1])
            slope, metrics = differentiate(unpack(state[0][0]), step)
            move = steer(step, metrics) if steer else Move(carry=step.carry)

            def value(params: Tree) -> Array:
                return _over_devices(loss(unpack(params), minibatch, step)[0], self.axis_name)

            old = pack(state[0])
            (new, carry), metrics = self._step(
                old, pack(slope), metrics, value, step, move, straight
            )
            return ((carried(new[0]), new[1]), carry), metrics

        def record(index: Array, so_far: Tree) -> tuple[Tree, Array]:
            state, metrics = one_step(so_far[0], index)
            row = jnp.stack([metrics[name] for name in names]).astype(jnp.float32)
            return (state, so_far[1].at[index].set(row)), metrics["update/braked"]

        state = (carried(params), pack(optimizer_state)), carry
        names = list(one_step.eval_shape(state, jnp.zeros((), jnp.int32))[1])
        table = jnp.zeros((planned, len(names)), jnp.float32)
        (packed, carry), table = control_flow.loop(
            record, (state, table), planned, straight=straight
        )
        packed = pack(packed)
        metrics = _summarize(names, table) | {"update/weight_norm": optax.tree.norm(packed[0])}
        params, optimizer_state = unpack(packed)
        return Outcome(params, optimizer_state, carry, metrics, _named(names, table[0]))

    def gradient(self, loss: Loss, params: Tree, step: GradientStep) -> tuple[Tree, Metrics]:
        """Returns the gradient on `step.minibatch`, a micro-batch at a time, and the metrics."""
        return accumulated_gradient(
            lambda params, rows: loss(params, rows, step),
            *(params, step.minibatch, self.micro_batches, self.axis_name),
        )

    def _step(
        self,
        old: tuple[Tree, optax.OptState],
        gradient: Tree,
        metrics: Metrics,
        value_at: Callable[[Tree], Array],
        step: GradientStep,
        move: Move,
        straight: bool,
    ) -> tuple[Tree, Metrics]:
        norm = optax.tree.norm(gradient)

        def descend(old: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
            (params, optimizer_state), clipped, limit = old, gradient, self.max_grad_norm
            if limit is not None:
                limit = limit(step.number) if callable(limit) else limit
                clipped = optax.tree.scale(jnp.minimum(limit / norm, 1), gradient)
            updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
                clipped,
                optimizer_state,
                params,
                # Line searches and plateau schedules ask for these three.
                value=metrics["loss/total"],
                grad=clipped,
                value_fn=value_at,
            )
            return optax.apply_updates(params, _scaled(updates, move.size)), optimizer_state

        finite = jnp.isfinite(norm)
        stopped = finite & move.stop
        applied = finite & ~stopped & jnp.logical_not(move.skip)
        new = control_flow.branch(applied, descend, old, straight=straight)
        return (new, control_flow.select(finite, move.carry, step.carry)), metrics | {
            "update/gradient_norm": norm,
            "update/gradient_steps": applied,
            "update/skipped": ~applied & ~stopped,
            "update/braked": stopped,
        }

    def _count(self, rows: Tree) -> int:
        counts = {x.shape[0] if x.ndim else None for x in jax.tree.leaves(rows)}
        if len(counts) != 1 or None in counts:
            raise ValueError(f"Every array must have the same number of rows, not {counts}.")
        count, parts = counts.pop(), self.minibatches * self.micro_batches * self.shards
        if not count or count % parts:
            raise ValueError(
                f"{count} rows cannot be split equally for minibatches={self.minibatches} x "
                f"micro_batches={self.micro_batches} x shards={self.shards}. Give a multiple of "
                f"{parts}."
            )
        return count


def accumulated_gradient(
    loss: Callable[[Tree, Tree], tuple[Array, Metrics]],
    params: Tree,
    rows: Tree,
    micro_batches: int,
    axis_name: str | None,
) -> tuple[Tree, Metrics]:
    """Adds up the gradient and the metrics of `loss` over micro-batches, and over a `pmap` axis."""

    def of(micro_batch: Tree) -> tuple[Tree, Metrics]:
        (total, metrics), gradient = jax.value_and_grad(loss, has_aux=True)(params, micro_batch)
        return gradient, {"loss/total": total} | metrics

    def add(total: Tree, micro_batch: Tree) -> tuple[Tree, Metrics]:
        gradient, metrics = of(micro_batch)
        return optax.tree.add(total, gradient), metrics

    if micro_batches == 1:
        return _over_devices(of(rows), axis_name)
    split = control_flow.interleaved_parts(rows, micro_batches)
    gradient, metrics = jax.lax.scan(add, optax.tree.zeros_like(params), split)
    return _over_devices((gradient, jax.tree.map(jnp.sum, metrics)), axis_name)


def _over_devices(tree: Tree, axis_name: str | None) -> Tree:
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def _scaled(updates: Tree, size: Scalar | Mapping[str, Scalar]) -> Tree:
    if not isinstance(size, Mapping):
        return optax.tree.scale(size, updates)
    return {group: optax.tree.scale(size[group], updates[group]) for group in updates}


def _named(names: list[str], columns: Array) -> Metrics:
    return dict(zip(names, columns, strict=True))


def _summarize(names: list[str], table: Array) -> Metrics:
    """Adds up the counts, and averages the rest over the steps whose gradient was finite."""
    steps, sums = _named(names, table.T), _named(names, table.sum(0))
    finite = steps["update/gradient_steps"] + steps["update/braked"] > 0
    summary = _named(names, table.mean(0, where=finite[:, None]))
    summary |= {name: sums[name] for name in names if name in _COUNTS}
    counts = jnp.sum(~jnp.isfinite(table), 0)
    # NaN where there is no fault, so that the logs show only those that there are.
    faults = _named(names, jnp.where(counts > 0, counts, jnp.nan))
    terms = [name for name in names if name.startswith("loss/") and name != "loss/total"]
    summary |= {f"nonfinite/{name}": faults[name] for name in terms}
    return summary | {"nonfinite/gradient": faults["update/gradient_norm"]}
