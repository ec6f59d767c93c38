import jax
import numpy as np
import pytest
from probes import assert_trees_close

from jaxppo._backends.dense import dense
from jaxppo.networks import MLP
from jaxppo.networks._feed_forward import FeedForward
from jaxppo.networks._orthogonal import Orthogonal, draw


@pytest.mark.parametrize("shape", [(1, 5), (4, 9), (17, 40), (40, 40), (40, 1), (40, 2), (40, 9)])
def test_values_and_gradients_are_those_of_the_plain_product(shape):
    random = np.random.default_rng(0)
    sizes = (7, shape[0]), shape, shape[1], (7, shape[1])
    x, kernel, bias, weights = (random.normal(size=size).astype("f") for size in sizes)
    value, pull_back = jax.vjp(dense, x, kernel, bias)
    expected = x @ kernel + bias, weights @ kernel.T, x.T @ weights, weights.sum(0)
    assert_trees_close((value, *pull_back(weights)), expected, atol=1e-4)


def test_first_kernels_are_orthogonal_and_all_differ():
    shapes = (9, 4), (9, 4), (4, 9), (3, 3, 2, 5)
    kernels = draw([Orthogonal(shape, 2.0) for shape in shapes], jax.random.key(0))
    assert not np.allclose(kernels[0], kernels[1])
    for kernel, shape in zip(kernels, shapes, strict=True):
        assert kernel.shape == shape
        singular_values = np.linalg.svd(kernel.reshape(-1, shape[-1]), compute_uv=False)
        np.testing.assert_allclose(singular_values, 2, atol=1e-5)


def test_layer_norm_comes_before_the_activation():
    x = np.random.default_rng(0).normal(size=(5, 3)).astype("f")
    network = FeedForward(MLP((6,), "relu", layer_norm=True), x)
    params = draw(network.init(), jax.random.key(0))
    y = x @ params["layers/0/kernel"]
    expected = np.maximum((y - y.mean(1)[:, None]) / np.sqrt(y.var(1)[:, None] + 1e-5), 0)
    np.testing.assert_allclose(network.apply(params, x), expected, atol=1e-5)
