import contextlib
import dataclasses

import chex
import fused_kernel
import jax
import jax.numpy as jnp
import numpy as np
import padded
import pytest

from jaxppo._backends import attention
from jaxppo.lm.models import head

hidden_states = jax.jit(padded.hidden_states, static_argnums=0)
TOKENS = np.array([[5, 9, 0, 7, 3, 2]])
ALL = np.ones_like(TOKENS, bool)


def plain_attention(query, key, value, visible):
    out = np.zeros(query.shape)
    group = query.shape[2] // key.shape[1]
    for row, time, h in np.ndindex(query.shape[:3]):
        seen = visible[row, time]
        weights = np.exp(key[row, h // group, seen] @ query[row, time, h] / query.shape[3] ** 0.5)
        out[row, time, h] = weights @ value[row, h // group, seen] / weights.sum()
    return out


@pytest.mark.parametrize("fused", [False, True])
def test_attention_equals_a_plain_loop(fused):
    random = np.random.default_rng(0)
    query, (key, value) = random.normal(size=(2, 3, 4, 8)), random.normal(size=(2, 2, 2, 5, 8))
    visible = (random.random((2, 3, 5)) < 0.5) | np.eye(3, 5, dtype=bool)
    inputs = [jnp.asarray(x, jnp.bfloat16 if fused else jnp.float32) for x in (query, key, value)]
    with fused_kernel.on_a_card() if fused else contextlib.nullcontext([]) as calls:
        got = np.asarray(jax.jit(attention.attend)(*inputs, visible), np.float32)
    expected = plain_attention(query, key, value, visible)
    np.testing.assert_allclose(got, expected, atol=0.03 if fused else 1e-5)
    assert [(x.query[1], x.key[1]) for x in calls] == [(3, 5)] * fused


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_padding_and_other_rows_change_no_log_prob(tiny, family):
    model, params = tiny(family)
    batch = np.array([[8, 8, 8, *TOKENS[0]], [*TOKENS[0], 4, 4, 4], list(range(9))])
    mask = np.array([[0] * 3 + [1] * 6, [1] * 6 + [0] * 3, [1] * 9], bool)

    def log_probs(tokens, mask):
        hidden = hidden_states(model, params, tokens, mask)
        return np.asarray(jax.nn.log_softmax(head.logits(model, params, hidden)))

    alone, together = log_probs(TOKENS, ALL)[0], log_probs(batch, mask)
    np.testing.assert_allclose(together[0, 3:], alone, atol=1e-4)
    np.testing.assert_allclose(together[1, :6], alone, atol=1e-4)
    assert np.isfinite(together).all()


def test_a_token_changes_only_later_positions(tiny):
    model, params = tiny("qwen3")
    changed = TOKENS.copy()
    changed[0, 3] = 11
    gap = abs(
        hidden_states(model, params, TOKENS, ALL) - hidden_states(model, params, changed, ALL)
    )
    assert (np.asarray(gap).max(axis=-1)[0] > 0).tolist() == [False] * 3 + [True] * 3


def test_remat_and_bfloat16_keep_the_float32_gradient(tiny):
    model, params = tiny("llama")

    def gradient(**options):
        variant = dataclasses.replace(model, **options)
        loss = jax.grad(lambda p: padded.hidden_states(variant, p, TOKENS, ALL)[..., 0].sum())
        traced = jax.jit(loss).trace(params)
        return traced.lower().compile()(params), str(traced.jaxpr).count("dot_general")

    (plain, products), (recomputed, more_products) = gradient(), gradient(remat=True)
    chex.assert_trees_all_close(plain, recomputed, atol=1e-4)
    assert more_products > products
    rounded, _ = gradient(compute_dtype="bfloat16")
    chex.assert_trees_all_equal_dtypes(rounded, params)
    exact, rough = (np.concatenate(jax.tree.leaves(g), axis=None) for g in (plain, rounded))
    assert 1e-4 < np.linalg.norm(exact - rough) / np.linalg.norm(exact) < 0.1
