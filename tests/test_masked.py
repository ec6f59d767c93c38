import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxppo import masked
from jaxppo._backends.shuffle import permutations


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_statistics_ignore_masked_nan(transform):
    random = np.random.default_rng(0)
    mask = random.random((2, 20)) < 0.6
    x = np.where(mask, random.normal(size=mask.shape), np.nan).astype("f")
    np.testing.assert_allclose(transform(masked.mean)(x, mask), np.nanmean(x, 1), rtol=1e-5)
    spread = np.nanstd(x, 1, ddof=1, keepdims=True)
    expected = np.nan_to_num((x - np.nanmean(x, 1, keepdims=True)) / spread)
    np.testing.assert_allclose(transform(masked.normalize)(x, mask), expected, atol=1e-5)


@pytest.mark.parametrize("advantages", [[3.0], [2.0, 2.0, 2.0]])
def test_constant_advantages_normalise_to_zero(advantages):
    result = masked.normalize(jnp.array(advantages), jnp.ones(len(advantages), bool))
    np.testing.assert_array_equal(result, 0)


def test_explained_variance():
    target, mask = jnp.array([0.0, 2, 4, 99]), jnp.array([1, 1, 1, 0], bool)
    assert masked.explained_variance(target / 2, target, mask) == pytest.approx(0.75)
    assert np.isnan(masked.explained_variance(target, jnp.ones(4), mask))


def test_moments_equal_those_of_all_the_usable_data():
    random = np.random.default_rng(0)
    x, mask = random.normal(1000, 3, (4, 50, 2)).astype("f"), random.random((4, 50)) < 0.7
    mask[1], mask[2, 0], x[2, 0, 1] = False, True, np.inf
    moments = masked.Moments.empty((2,))
    for part in zip(x, mask, strict=True):
        moments = jax.jit(masked.Moments.update)(moments, *part)
    usable = x[mask & np.isfinite(x).all(-1)].astype(float)
    np.testing.assert_allclose(moments.mean, usable.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, usable.var(0), rtol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 7, 512, 1000])
def test_shuffles_are_permutations(size):
    result = np.sort(permutations(jax.random.key(0), 5, size))
    np.testing.assert_array_equal(result, np.tile(np.arange(size), (5, 1)))


def test_shuffles_are_well_mixed():
    _, counts = np.unique(permutations(jax.random.key(0), 24_000, 4), axis=0, return_counts=True)
    assert len(counts) == 24
    assert np.sum((counts - 1000) ** 2 / 1000) < 50  # chi-squared, 23 degrees of freedom
    # Neighbours in a rollout share a minibatch no more often than chance has it.
    minibatch = np.argsort(permutations(jax.random.key(1), 400, 512)) // 128
    for distance in (1, 2, 128, 256):
        together = np.mean(minibatch[:, distance:] == minibatch[:, :-distance])
        assert together == pytest.approx(127 / 511, abs=0.006)
