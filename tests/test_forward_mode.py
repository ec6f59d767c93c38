"""The hand-written backward passes leave every other transformation working."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec

from jaxppo import distributions
from jaxppo._backends.dense import dense
from jaxppo.networks import CNN, GRU, ActorCritic

RANDOM = np.random.default_rng(0)
X, KERNEL, BIAS = (RANDOM.normal(size=size).astype("f") / 2 for size in [(4, 3), (3, 2), (2,)])


def ours(kernel, bias, x):
    return jnp.sum(distributions.bound_log_std(jnp.tanh(dense(x, kernel, bias))) ** 3)


def plain(kernel, bias, x):
    return jnp.sum(jnp.tanh(x @ kernel + bias) ** 3)


def gradient(f):
    return jax.grad(f, (0, 1, 2))


def summed(f):
    return lambda *inputs: sum(jnp.sum(x**2) for x in jax.tree.leaves(f(*inputs)))


def by_row(f):
    return lambda kernel, bias, x: jax.vmap(f, (None, None, 1))(kernel, bias, x[None])


def by_kernel(f):
    return lambda kernel, *rest: jax.vmap(lambda k: f(k, *rest), 2)(jnp.dstack([kernel, -kernel]))


def on_two_devices(f, check_vma):
    mesh, whole = Mesh(jax.devices()[:2], "rows"), PartitionSpec()
    return jax.shard_map(
        lambda *inputs: jax.lax.psum(f(*inputs), "rows"),
        mesh=mesh,
        in_specs=(whole, whole, PartitionSpec("rows")),
        out_specs=whole,
        check_vma=check_vma,
    )


def in_a_scan(f):
    return lambda kernel, bias, x: jax.lax.scan(lambda b, r: (b, f(kernel, b, r)), bias, x[:, None])


TRANSFORMS = {
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1, 2)),
    "hessian": lambda f: jax.hessian(f, (0, 2)),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "reverse twice": lambda f: gradient(summed(gradient(f))),
    "reverse of forward": lambda f: gradient(summed(jax.jacfwd(f))),
    "vmap of rows": lambda f: gradient(summed(by_row(f))),
    "vmap of kernels": lambda f: gradient(summed(by_kernel(f))),
    "vmap of grad": lambda f: by_row(gradient(f)),
    "remat": lambda f: jax.hessian(jax.checkpoint(f)),
    "scan": lambda f: gradient(summed(in_a_scan(f))),
    "shard_map": lambda f: gradient(on_two_devices(f, True)),
    "unchecked shard_map": lambda f: gradient(on_two_devices(f, False)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_are_those_of_plain_code(name):
    both = jax.jit(lambda *inputs: [TRANSFORMS[name](f)(*inputs) for f in (ours, plain)])
    found, expected = (ravel_pytree(x)[0] for x in both(KERNEL, BIAS, X))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_beyond_its_bounds_a_log_std_is_flat_forwards_and_leads_inwards_in_reverse():
    raw, bound = jnp.array([-9.0, 0.0, 9.0]), distributions.bound_log_std
    assert jax.jvp(bound, (raw,), (jnp.ones(3),))[1].tolist() == [0, 1, 0]
    for function in (bound, jax.vmap(bound), jax.jit(jax.checkpoint(bound))):
        pull_back = jax.vjp(function, raw)[1]
        assert pull_back(jnp.ones(3))[0].tolist() == [0, 1, 1]
        assert pull_back(-jnp.ones(3))[0].tolist() == [-1, -1, 0]


def test_the_kls_curvature_through_a_whole_policy_is_the_fisher_information():
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)])
    policy = ActorCritic(spaces.Box(0, 1, (5, 5, 1)), actions, network=GRU(4, CNN((4,))))
    images = RANDOM.random((1, 5, 5, 1), "f")

    @jax.jit
    def measure(key):
        variables = policy.init(key)
        flat, unravel = ravel_pytree(variables.params)
        step = jax.random.normal(key, flat.shape)

        def at(flat):
            return policy.decide(variables.replace(params=unravel(flat)), images).distribution

        old, change = jax.jvp(at, (flat,), (step,))
        product = jax.jvp(jax.grad(lambda x: old.kl(at(x)).sum()), (flat,), (step,))[1]
        return step @ product, old.parts, change.parts

    found, (choice, _, bits), change = jax.device_get(measure(jax.random.key(0)))
    p, on = jax.nn.softmax(choice.logits), jax.nn.sigmoid(bits.logits)
    expected = np.sum(p * change[0].logits ** 2) - np.sum(p * change[0].logits) ** 2
    expected += np.sum(change[1].mean ** 2 + 2 * change[1].log_std ** 2)
    expected += np.sum(on * (1 - on) * change[2].logits ** 2)
    assert found == pytest.approx(float(expected), rel=1e-4)
