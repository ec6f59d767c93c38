"""Turns named terms into one loss: masks each, averages it, and applies its weight."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from jaxppo import masked
from jaxppo.losses import Term
from jaxppo.types import Array, Batch, Evaluation, Metrics, Trajectory, Tree, Variables

TermsAt = Callable[[dict[str, Tree]], Mapping[str, Term]]
"""Gives the terms for some weights, which a method's terms may read."""


@runtime_checkable
class MicroBatching(Protocol):
    """A policy that makes its own micro-batches, as a language model's packs its tokens."""

    def micro_batched_gradient(
        self,
        variables: Variables,
        batch: Batch,
        loss: Callable[[Evaluation, Array], tuple[Array, Metrics]],
    ) -> tuple[Tree, Metrics]:
        """Adds up the gradients and metrics of `loss(evaluation, a micro-batch's mask)`."""

    def cost_metrics(self, variables: Variables, batch: Batch) -> Metrics: ...


class Size(NamedTuple):
    """Of a whole minibatch. A micro-batch's means divide by it, and so add up to the whole's."""

    steps: Array
    rows: Array
    """Those that hold a step."""

    @classmethod
    def of(cls, mask: Array, axis_name: str | None = None) -> "Size":
        size = cls(mask.sum(), mask.any(1).sum())
        return size if axis_name is None else jax.lax.psum(size, axis_name)

    @classmethod
    def in_proportion(cls, mask: Array, steps: Array | None) -> "Size":
        """Estimates it from a micro-batch's mask and the whole's steps. None: that is the whole."""
        own = cls.of(mask)
        return own if steps is None else cls(steps, own.rows * steps / jnp.maximum(own.steps, 1))


@jax.tree_util.register_pytree_node_class
class _NoParams:
    """Stands for the weights where reading them would give no gradient."""

    def __getitem__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "A term with per_step=True cannot read the weights, as evaluation.params and "
            "evaluation.on do. Leave per_step out for such a term."
        )

    __iter__ = __contains__ = get = items = keys = values = __getitem__
    tree_flatten = tree_unflatten = __getitem__


NO_PARAMS: Any = _NoParams()


def without_padding(rows: Tree) -> Tree:
    _check_shapes(rows)
    return masked.zero_out(rows.replace(context=None), rows.mask).replace(context=rows.context)


def as_batch(rows: Trajectory, advantage: Array, value_target: Array) -> Batch:
    for result in (advantage, value_target):
        if (shape := getattr(result, "shape", type(result).__name__)) != rows.mask.shape:
            raise ValueError(
                f"The advantage function returned {shape}, but must return one number for each "
                f"step, [rows, time] = {rows.mask.shape}."
            )
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Trajectory)}
    return Batch(**fields, advantage=advantage, value_target=value_target)


def rows_to_shuffle(batch: Batch, independent_steps: bool) -> Batch:
    """Makes each step a row of its own, if the policy can score it alone."""
    _check_shapes(batch)
    if not independent_steps:
        return batch
    return jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), batch)


def total_loss(
    terms_at: TermsAt, now: Evaluation, batch: Batch, size: Size, measures: Mapping[str, Array]
) -> tuple[Array, Metrics]:
    """Returns the weighted sum of the terms' means, and the mean of each term and measure."""
    steps = jnp.maximum(size.steps, 1)
    per_step, others, weights = dict(measures), {}, {}
    for name, term in terms_at(now.params).items():
        weight = weights[f"loss/{name}"] = now.value_of(term.weight)
        if term.per_step:
            value = term.function(_gated(weight, _with_params(now, NO_PARAMS)), batch)
        else:
            seen = _with_params(_gated(weight, now), _gated(weight, now.params))
            value = terms_at(seen.params)[name].function(seen, batch)
        shape = getattr(value, "shape", () if isinstance(value, float | int) else None)
        if shape == batch.mask.shape:
            per_step[f"loss/{name}"] = value
        elif shape == batch.mask.shape[:1]:
            total = jnp.where(batch.mask.any(1), value, 0.0).sum()
            others[f"loss/{name}"] = total / jnp.maximum(size.rows, 1)
        elif shape == () and not term.per_step:
            others[f"loss/{name}"] = jnp.where(batch.mask.any(), value, 0.0) * (
                batch.mask.sum() / steps
            )
        else:
            raise ValueError(
                f"The loss term {name!r} returned {shape or type(value).__name__}, but must return "
                f"one number for each step, [rows, time] = {batch.mask.shape}, for each row, or in "
                "all if per_step is False. The learner does the masking and averaging."
            )
    weighted = sum(weights[name] * x for name, x in per_step.items() if name in weights)
    rest = sum(weights[name] * x for name, x in others.items())
    per_step["loss/total"] = jnp.broadcast_to(weighted, batch.mask.shape)
    # One sum for all metrics, in the order of the loop's table, is faster than one for each.
    names = sorted(per_step)
    table = jnp.where(batch.mask, jnp.stack([per_step[n] for n in names], dtype=jnp.float32), 0.0)
    means = dict(zip(names, table.sum((1, 2)) / steps, strict=True)) | others
    loss = jnp.where(batch.mask, weighted, 0.0).sum() / steps
    if not others:
        return loss, means
    return loss + rest, means | {"loss/total": means["loss/total"] + rest}


def _gated(weight: Tree, tree: Tree) -> Tree:
    """Stops the gradient while a term's weight is 0, which would not cancel a NaN in it."""

    def gate(x: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            return x
        if isinstance(weight, float | int):  # Then the term need not be differentiable at all.
            return x if weight else jax.lax.stop_gradient(x)
        return jnp.where(weight != 0, x, jax.lax.stop_gradient(x))

    return jax.tree.map(gate, tree)


def _with_params(now: Evaluation, params: Tree) -> Evaluation:
    assert now.scope
    variables = now.scope.variables.replace(params=params)
    return now.replace(scope=dataclasses.replace(now.scope, variables=variables))


def _check_shapes(rows: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(rows.replace(context=None)):
        if jnp.shape(x)[:2] != rows.mask.shape:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has the shape {jnp.shape(x)}, but every array "
                f"of a batch must start with [rows, time] = {rows.mask.shape}."
            )
