"""Turns named terms into one loss: masks each, averages it, and applies its weight."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo import masked
from jaxppo._utils.functions import home_of
from jaxppo.losses import Term
from jaxppo.types import Array, Batch, Evaluation, Metrics, Tree, Variables

TermsAt = Callable[[dict[str, Tree]], Mapping[str, Term]]
"""Gives the terms for some weights, which a method's terms may read."""


@runtime_checkable
class SplitsBatches(Protocol):
    """A policy that knows better than the learner how to take a minibatch in parts."""

    def gradient_in_parts(
        self,
        variables: Variables,
        batch: Batch,
        loss: Callable[[Evaluation, Array], tuple[Array, Metrics]],
    ) -> tuple[Tree, Metrics]:
        """Adds up the gradients and metrics of `loss(evaluation, a part's mask)`."""

    def cost_metrics(self, variables: Variables, batch: Batch) -> Metrics: ...


class Size(NamedTuple):
    """Of a whole minibatch. A part's means divide by it, and so add up to the whole's."""

    steps: Array
    rows: Array
    """Those that hold a step."""

    @classmethod
    def of(cls, mask: Array, axis_name: str | None = None) -> "Size":
        size = cls(mask.sum(), mask.any(1).sum())
        return size if axis_name is None else jax.lax.psum(size, axis_name)

    @classmethod
    def of_whole(cls, part: Array, steps: Array | None, rows: Array | None) -> "Size":
        """What is not known of the whole is taken to be in proportion to the part."""
        own = cls.of(part)
        if steps is None:
            return own
        return cls(steps, own.rows * steps / jnp.maximum(own.steps, 1) if rows is None else rows)


def check_shapes(rows: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(rows.replace(context=None)):
        if jnp.shape(x)[:2] != rows.mask.shape:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has the shape {jnp.shape(x)}, but every array "
                f"of a batch must start with [rows, time] = {rows.mask.shape}."
            )


def without_padding(rows: Tree) -> Tree:
    check_shapes(rows)
    return masked.zero_out(rows.replace(context=None), rows.mask).replace(context=rows.context)


def total_loss(
    terms_at: TermsAt, now: Evaluation, batch: Batch, size: Size, measures: Mapping[str, Array]
) -> tuple[Array, Metrics]:
    """Returns the weighted sum of the terms' means, and the mean of each term and measure."""
    steps = jnp.maximum(size.steps, 1)
    per_step, others, weights = dict(measures), {}, {}
    for name, term in terms_at(now.params).items():
        weight = weights[f"loss/{name}"] = now.value_of(term.weight)
        if _may_spoil_the_gradient(term):
            seen = _without_gradient_at_zero(weight, now)
            value = terms_at(seen.params)[name].function(seen, batch)
        else:
            value = term.function(now, batch)
        shape = getattr(value, "shape", () if isinstance(value, float | int) else None)
        if shape == batch.mask.shape:
            per_step[f"loss/{name}"] = value
        elif shape == batch.mask.shape[:1]:
            total = jnp.where(batch.mask.any(1), value, 0.0).sum()
            others[f"loss/{name}"] = total / jnp.maximum(size.rows, 1)
        elif shape == ():
            others[f"loss/{name}"] = jnp.where(batch.mask.any(), value, 0.0) * (
                batch.mask.sum() / steps
            )
        else:
            raise ValueError(
                f"The loss term {name!r} returned {shape or type(value).__name__}, but must return "
                f"one number for each step, [rows, time] = {batch.mask.shape}, for each row, or in "
                "all. The learner does the masking and averaging."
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


def _may_spoil_the_gradient(term: Term) -> bool:
    """A term of weight 0 is only logged, but 0 would not cancel a user's gradient of NaN."""
    if isinstance(term.weight, float | int):
        return term.weight == 0
    return not _is_ours(term)


def _is_ours(term: Term) -> bool:
    return home_of(term.function).startswith("jaxppo.")


def are_stepwise(terms: Mapping[str, Term]) -> bool:
    """Ours read only one step's evaluation, unless they say so. A user's may read anything."""
    return all(_is_ours(x) and getattr(x.function, "stepwise", True) for x in terms.values())


def at_rest(terms: Mapping[str, Term], held: Mapping[str, Any]) -> tuple[str, ...]:
    """Names the users' terms whose weight is a coefficient that is now 0."""
    own = {
        name: x.weight for name, x in terms.items() if isinstance(x.weight, str) and not _is_ours(x)
    }
    return tuple(name for name, weight in own.items() if np.asarray(held.get(weight)) == 0)


def _without_gradient_at_zero(weight: Tree, now: Evaluation) -> Evaluation:
    def gate(x: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            return x
        if isinstance(weight, float | int):  # Then the term need not be differentiable at all.
            return x if weight else jax.lax.stop_gradient(x)
        return jnp.where(weight != 0, x, jax.lax.stop_gradient(x))

    assert now.scope
    variables = now.scope.variables.replace(params=jax.tree.map(gate, now.params))
    return jax.tree.map(gate, now).replace(
        scope=dataclasses.replace(now.scope, variables=variables)
    )
