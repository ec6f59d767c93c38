"""Packs completions into micro-batches, and unpacks the results as `[rows, time]`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxppo._backends import transformer_tuning
from jaxppo.lm.models import head, parallel, transformer
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.packing import MicroBatch, Packing, aligned, gathered
from jaxppo.types import Array, Tree

Context = dict[str, Array]
"""The prompts' `tokens` and `mask`, each `[rows, prompt length]`, padded on the left.

It may also have `completion_tokens` and `completion_mask`, `[rows, time]`: what exists after the
prompt, whether or not it is trained on.
"""


class Rows(NamedTuple):
    context: Context
    tokens: Array
    mask: Array
    """The tokens that are scored."""


class _Targets(NamedTuple):
    """The scored tokens of a micro-batch, in flat arrays that end with padding."""

    slots: Array
    """The slot from which each is predicted."""
    tokens: Array
    counts: Array
    places: Array
    """[rows, time]: each token's place among them, or -1."""


@dataclasses.dataclass(frozen=True)
class LabeledMicroBatch:
    """A micro-batch with the tokens to score. Its flat arrays hold those, and then padding."""

    inputs: MicroBatch
    targets: _Targets
    rows: int
    mesh: AbstractMesh | None

    @property
    def mask(self) -> Array:
        """The scored tokens that are in this micro-batch, [rows, time]."""
        return self.targets.places[: self.rows] >= 0

    def hidden(self, model: Architecture, params: Params) -> Array:
        """Computes the hidden state that predicts each scored token: flat, [slots, width].

        For an encoder it is the state of the row's first token.
        """
        tokens, positions, view, _ = self.inputs
        hidden, _ = transformer.forward(
            model, params, tokens, positions + model.first_position, view
        )
        slots = self.targets.slots
        if not model.is_decoder:
            slots -= self._take(positions.ravel(), slots)
        return self._take(hidden.reshape(-1, model.width), slots)

    def log_prob_and_entropy(
        self, model: Architecture, params: Params, hidden: Array, temperature: float
    ) -> tuple[Array, Array]:
        """Applies the language head to `hidden`. The results are flat, [slots]."""
        _, tokens, counts, _ = self.targets
        return head.log_prob_and_entropy(model, params, hidden, tokens, counts, temperature)

    def as_rows(self, flat: Array) -> Array:
        """Unpacks a flat result as [rows, time], with 0 outside `mask`."""
        return jnp.where(self.mask, self._take(flat, self.targets.places)[: self.rows], 0.0)

    def after(self, result: Array) -> tuple["LabeledMicroBatch", Array]:
        """Makes the next pass wait for `result`, so that one's activations are held at a time."""
        inputs, result = transformer_tuning.just_in_time(self.inputs, result)
        return dataclasses.replace(self, inputs=inputs), result

    def _take(self, flat: Array, places: Array) -> Array:
        return parallel.on_each_device(lambda x, at: x[jnp.maximum(at, 0)], self.mesh)(flat, places)


class PackedRows:
    """Rows of a prompt and a completion, packed for each device of a mesh."""

    def __init__(self, rows: Rows, mesh: AbstractMesh | None, **options: Any) -> None:
        """Packs the rows. `options` are for `Packing.of`."""
        self._count, self._mesh = len(rows.mask), mesh
        context, tokens, mask = parallel.with_equal_shares(rows, self._mesh)
        mask = mask.astype(bool)
        self._tokens = jnp.where(mask, tokens, context.get("completion_tokens", tokens))
        exists = mask | context.get("completion_mask", mask).astype(bool)
        whole, positions = aligned(
            jnp.concatenate([context["tokens"], self._tokens], axis=1),
            jnp.concatenate([context["mask"].astype(bool), exists], axis=1),
        )
        self._sources = jnp.where(mask, positions[:, -mask.shape[1] :] - 1, -1)
        lengths = self._sources.max(axis=1) + 1
        # Each scored token gets a slot of its own, so the head's inputs fit in the micro-batch.
        sharable = jnp.where(mask, self._sources, lengths[:, None]).min(axis=1).clip(0)
        self.packing = Packing.of(whole[:, :-1], lengths, sharable, mesh=mesh, **options)

    def fold(self, add: Callable[[Tree, LabeledMicroBatch], Tree], shapes: Tree) -> Tree:
        """Calls `total = add(total, micro_batch)` for each micro-batch, from zeros."""

        def add_labeled(total: Tree, inputs: MicroBatch) -> Tree:
            find = parallel.on_each_device(_targets, self._mesh)
            targets = find(inputs, self._sources, self._tokens)
            return add(total, LabeledMicroBatch(inputs, targets, self._count, self._mesh))

        return self.packing.fold(add_labeled, shapes)


def _targets(inputs: MicroBatch, sources: Array, tokens: Array) -> _Targets:
    slots = jnp.take_along_axis(inputs.slots, jnp.maximum(sources, 0), axis=1)
    inside = (sources >= 0) & (slots >= 0)
    places = jnp.cumsum(inside).reshape(inside.shape) - 1
    most = min(inputs.tokens.size, sources.size)
    return _Targets(
        slots=gathered(slots.ravel(), inside.ravel(), most),
        tokens=gathered(tokens.astype(jnp.int32).ravel(), inside.ravel(), most),
        counts=inside.sum()[None],
        places=jnp.where(inside, places, -1),
    )
