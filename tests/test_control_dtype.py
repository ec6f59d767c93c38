"""`dtype="bfloat16"` for envs: what is rounded, what is not, and that acting and learning agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from menu import Flat, Normed
from probes import assert_trees_close, box, tiny

import jaxppo
from jaxppo import presets
from jaxppo._backends import backend
from jaxppo.networks import CNN, GRU, LSTM, MLP, ActorCritic, MinGRU
from jaxppo.types import Trajectory

PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "gpu"])


def low(x):
    return np.asarray(x).astype(jnp.bfloat16).astype("f")


def random_variables(policy):
    shapes, random = jax.eval_shape(policy.init, jax.random.key(0)), np.random.default_rng(0)
    params = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype("f"), shapes.params)
    return shapes.replace(params=params)


def policy_for(space, network, dtype="bfloat16"):
    settings = {"network": network, "dtype": dtype, "normalize_observations": False}
    return ActorCritic(space, spaces.Discrete(3), **settings)


@PLATFORMS
def test_only_the_trunks_operands_and_outputs_are_rounded(platform):
    policy = ActorCritic(box(3, limit=2000), box(1), network=MLP((40,)), dtype="bfloat16")
    variables = random_variables(policy)
    moments = jax.tree.map(lambda x: np.full(x.shape, 4, x.dtype), variables.stats)
    variables = variables.replace(stats=moments._replace(mean=np.full(3, 1000, "f")))
    # bfloat16 cannot tell these observations apart before they are normalised.
    x = 1000 + np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype("f")
    with backend.assume(platform):
        value = jax.jit(policy.decide)(variables, x).value
    layer, head = (variables.params["critic"][name] for name in ("encoder", "head"))
    product = low((x - 1000) / 2) @ low(layer["layers/0/kernel"])
    features = low(np.tanh(product + layer["layers/0/bias"]))
    np.testing.assert_allclose(value, features @ head["kernel"][0] + head["bias"], atol=2e-6)


@PLATFORMS
@pytest.mark.parametrize(
    ("space", "network"),
    [
        (box(3), MinGRU(9, MLP((40, 9), "silu", layer_norm=True))),
        (box(3), GRU(9, MLP((40, 9), "elu"))),
        (spaces.Box(0, 1, (5, 5, 2)), LSTM(9, CNN((9,), "tanh"))),
        (box(3), Normed()),
        (box(3), Flat),
    ],
    ids=["mingru", "gru", "lstm", "linen", "nnx"],
)
def test_the_ratio_starts_at_one_and_the_gradient_is_near_float32s(space, network, platform):
    policy, full = policy_for(space, network), policy_for(space, network, "float32")
    variables, random = random_variables(policy), np.random.default_rng(0)
    observation = random.random((16, 3, *space.shape), "f")
    action, zeros, no = np.zeros((16, 3), int), np.zeros((16, 3), "f"), np.zeros((16, 3), bool)
    rows = Trajectory(observation, action, *[zeros] * 4, no, no, ~no, policy.blank_memory(16))

    def learn(policy):
        def loss(params):
            now = policy.evaluate(variables.replace(params=params), rows)
            return (now.log_prob + now.value).sum(), now.log_prob

        return jax.jit(jax.grad(loss, has_aux=True))(variables.params)

    with backend.assume(platform):
        (gradient, learned), memory, decide = learn(policy), rows.context, jax.jit(policy.decide)
        for t in range(3):
            now = decide(variables, observation[:, t], memory)
            memory = now.memory
            np.testing.assert_allclose(now.distribution.log_prob(action[:, t]), learned[:, t], 2e-6)
    assert {x.dtype.name for x in jax.tree.leaves((now, gradient))} == {"float32"}
    with backend.assume("cpu"):
        exact, exact_log_prob = learn(full)
    assert 1e-4 < abs(learned - exact_log_prob).max() < 0.05
    for ours, theirs in zip(jax.tree.leaves(gradient), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.06 * np.linalg.norm(theirs)


def test_a_run_keeps_its_dtype_and_float32_weights_wherever_it_goes():
    config = tiny(network=MinGRU(4, MLP((8,))), dtype="bfloat16", run_dir="run")
    with backend.assume("gpu"):
        first = jaxppo.train(config.replace(total_steps=128))
    with backend.assume("cpu"):
        assert presets.auto("CartPole-v1", run_dir="run").dtype == "bfloat16"
        result = jaxppo.train(config)
    assert result.iterations == 4 > first.iterations
    assert result.history["policy/initial_kl"].max() < 1e-9 < result.history["policy/kl"].min()
    held = jax.tree.leaves(result.state)
    assert not any(x.dtype == jnp.bfloat16 for x in held)
    agent = jaxppo.load("run")
    assert agent.policy.settings["dtype"] == "bfloat16"
    assert_trees_close(agent.params, result.agent.params)
    with pytest.raises(ValueError, match='dtype was "bfloat16", and is now "float32"'):
        jaxppo.train(config.replace(dtype="float32", total_steps=512))


def test_another_type_is_refused():
    with pytest.raises(ValueError, match=r"dtype is 'float16'.*bfloat16"):
        tiny(dtype="float16")
