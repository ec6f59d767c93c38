"""A supervised term in PPO, as in InstructGPT (Ouyang et al. 2022, arXiv:2203.02155)."""

import dataclasses
from typing import Any

from jaxppo import masked
from jaxppo.lm.data import (
    Examples,
    LossMasker,
    Tokenizer,
    for_language_model,
    load_examples,
    stream_indices,
)
from jaxppo.lm.stages import batches
from jaxppo.types import Array, Batch, Evaluation, Trajectory


class Likelihood:
    """The mean loss a token on the examples that came with a minibatch, at temperature 1."""

    def __call__(self, now: Evaluation, batch: Batch) -> Array:
        assert now.scope
        policy: Any = now.scope.policy
        plain = dataclasses.replace(policy, temperature=1.0, critic=None, shortest=0)
        rows = batches.as_trajectory(batch.context["supervised"])
        return -masked.mean(plain.evaluate(now.scope.variables, rows).log_prob, rows.mask)


def load(given: Any, tokenizer: Tokenizer, max_length: int) -> Examples:
    encode = for_language_model(LossMasker(tokenizer, max_length), tokenizer)
    limit = "max_prompt_tokens + max_new_tokens"
    edition = tokenizer.tokenization.edition
    return load_examples(
        given, "supervised_data", encode, pairs=False, columns=None, limit=limit, edition=edition
    )


def attached(rollout: Trajectory, examples: Examples | None, seed: int, batch: int) -> Trajectory:
    """Gives each row of the rollout with this number the next example of an endless stream."""
    if examples is None:
        return rollout
    rows: int = rollout.mask.shape[0]
    drawn = stream_indices(seed + 2**32, batch * rows, rows, len(examples)).tolist()
    arrays = batches.arrays_of(examples, drawn, rows, examples.longest)
    return rollout.replace(context=rollout.context | {"supervised": arrays})
