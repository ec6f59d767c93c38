import dataclasses

import chex
import jax
import numpy as np
import pytest

from jaxppo._backends import transformer_tuning
from jaxppo.lm.models.head import log_prob_and_entropy


def test_worked_numbers(tiny):
    model = dataclasses.replace(tiny("gpt2")[0], vocab_size=3, width=1)
    params = {"embedding": np.log([[1.0], [1.0], [4.0]])}  # At temperature 2: 1/4, 1/4, 1/2.
    log_prob, entropy = log_prob_and_entropy(
        model, params, np.ones((2, 1)), np.array([0, 2]), np.array([2]), 2.0
    )
    np.testing.assert_allclose(log_prob, np.log([1 / 4, 1 / 2]), atol=1e-6)
    np.testing.assert_allclose(entropy, 1.5 * np.log(2), atol=1e-6)


@pytest.mark.parametrize(("block", "count"), [(1, 33), (7, 33), (7, 15), (33, 20)])
@pytest.mark.parametrize("spread", [1, 100])
def test_blocks_give_the_values_and_gradients_of_the_whole_softmax(
    tiny, block, count, spread, monkeypatch
):
    monkeypatch.setattr(transformer_tuning, "_CPU_BLOCK_LOGITS", 33 * block)
    monkeypatch.setattr(transformer_tuning, "_BLOCK_LOGITS", 33 * block)
    model, _ = tiny("gpt2")
    random = np.random.default_rng(0)
    matrix = random.normal(size=(33, 16)).astype(np.float32)
    hidden = spread * random.normal(size=(33, 16)).astype(np.float32) / 4
    tokens, weights = np.arange(33), random.normal(size=(2, count))

    def in_blocks(matrix, hidden):
        params = {"embedding": matrix}
        both = log_prob_and_entropy(model, params, hidden, tokens, np.array([count]), 0.7)
        return tuple(x[:count] for x in both)

    def whole(matrix, hidden):
        log_p = jax.nn.log_softmax(hidden @ matrix.T / 0.7)[:count]
        return log_p.diagonal(), -(jax.numpy.exp(log_p) * log_p).sum(-1)

    def with_gradients(function):
        values, pull_back = jax.vjp(function, matrix, hidden)
        return values, pull_back(tuple(weights.astype(np.float32)))

    got, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (in_blocks, whole))
    chex.assert_trees_all_close(got, expected, atol=1e-4 * spread, rtol=1e-4)


def test_with_remat_the_backward_pass_holds_no_full_logits(tiny):
    model = dataclasses.replace(tiny("gpt2")[0], vocab_size=50_000, remat=True)
    tokens = np.zeros(16_384, int)

    def loss(matrix, hidden):
        params, counts = {"embedding": matrix}, np.array([len(tokens)])
        return sum(log_prob_and_entropy(model, params, hidden, tokens, counts)).sum()

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(50_000, 16), (16_384, 16)])
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 50_000 * tokens.size / 2
