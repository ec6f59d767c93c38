"""A model with a score head, while it is trained: a row's one "decision" is its score."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxppo.lm.models import parallel
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.classifier import Texts, encoder_logits
from jaxppo.lm.models.completions import PackedRows, Reader, Rows
from jaxppo.lm.models.policy import LanguagePolicy
from jaxppo.types import Array, Evaluation, Variables

_HEADS = ("pooler", "score")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorePolicy(LanguagePolicy):
    """The score is `Evaluation.value`, at a row's marked place: just after its last token."""

    def pack(self, variables: Variables, rows: Rows) -> PackedRows:
        if self.model.is_decoder:
            return super().pack(variables, rows)
        # An encoder's tokens see later ones, so rows share nothing. Its layers are unrolled.
        mesh = parallel.mesh_of(variables.params, variables.frozen)
        return PackedRows(
            rows, mesh, 0, shares=False, budget=self.budget, together=self.together, most_sizes=2
        )

    def _evaluate_part(self, variables: Variables, reader: Reader) -> Evaluation:
        params = self.actor(variables)
        if self.model.is_decoder:
            scores = (reader.hidden(self.model, params) * params["score"]["kernel"][0]).sum(axis=1)
        else:
            scores = reader.before_tokens(self._encoder_scores(params, reader))
        zeros = jnp.zeros(reader.mask.shape, jnp.float32)
        return Evaluation(zeros, zeros, reader.as_rows(scores.astype(jnp.float32)))

    def _encoder_scores(self, params: Params, reader: Reader) -> Array:
        """For each slot, the score at the first token of its text."""
        devices, part = parallel.device_count(reader.mesh), reader.part
        tokens, positions = (x.reshape(devices, -1) for x in (part.tokens, part.positions))
        first = jnp.arange(tokens.shape[1]) - positions
        texts = Texts(tokens, positions + self.model.first_position, 0 * tokens, first)
        scores = encoder_logits(self.model, params, texts, None)[..., 0]
        return jnp.take_along_axis(scores, first, axis=1).ravel()

    def _trainable(self, model: Architecture, base: Params, key: Array) -> Params:
        """The head is trained whole, also beside adapters."""
        head = {name: jax.tree.map(jnp.copy, base[name]) for name in _HEADS if name in base}
        return super()._trainable(model, base, key) | head
