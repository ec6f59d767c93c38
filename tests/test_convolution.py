import jax
import numpy as np
import pytest
from probes import assert_trees_close

from jaxppo._backends.convolution import convolve


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 3)])
def test_patches_give_xlas_own_convolution_and_gradients(size, stride):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=s).astype("f") for s in ((2, 9, 11, 3), (size, size, 3, 5))]

    def native(x, kernel, stride):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, "VALID", None, None, layout)

    def results(function):
        output, pull_back = jax.vjp(lambda x, kernel: function(x, kernel, stride), *inputs)
        return output, pull_back(output)

    ours, theirs = (jax.jit(results, static_argnums=0)(f) for f in (convolve, native))
    assert_trees_close(ours, theirs, atol=1e-3)
