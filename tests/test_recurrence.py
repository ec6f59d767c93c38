"""What a recurrent policy learns from, against a plain loop over Flax's cells or the equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces
from probes import assert_trees_close, box

from jaxppo._backends import backend
from jaxppo.networks import GRU, LSTM, MLP, ActorCritic, MinGRU
from jaxppo.types import Trajectory, Variables

ROWS, INPUTS, SIZE = 3, 2, 9


def flax_step(kind):
    graph, state = nnx.split(nnx.eval_shape(lambda: kind(INPUTS, SIZE, rngs=nnx.Rngs(0))))
    names = ["/".join(path) for path, _ in nnx.to_flat_state(state)]

    def step(params, memory, x):
        weights = jax.tree.unflatten(jax.tree.structure(state), [params[name] for name in names])
        return nnx.merge(graph, weights)(memory, x)

    return step


def min_gru_step(params, h, x):
    gate, candidate = jnp.split(x @ params["kernel"] + params["bias"], 2, 1)
    h = (1 - jax.nn.sigmoid(gate)) * h + jax.nn.sigmoid(gate) * candidate
    return h, h


STEPS = {GRU: flax_step(nnx.GRUCell), LSTM: flax_step(nnx.OptimizedLSTMCell), MinGRU: min_gru_step}


def example(kind, time):
    """A policy, random weights, and rows with both kinds of end, masked steps and a memory."""
    network, random = kind(SIZE, MLP(())), np.random.default_rng(0)
    policy = ActorCritic(
        box(INPUTS), spaces.Discrete(2), network=network, normalize_observations=False
    )
    shapes = jax.eval_shape(lambda: (policy.init(jax.random.key(0)).params, policy.blank_memory(3)))
    params, memory = jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype("f"), shapes)
    if kind is MinGRU:  # So that it remembers across the scan's blocks.
        for trunk in params.values():
            trunk["memory"]["bias"][:4] = -5
    terminated, truncated, masked = np.zeros((3, ROWS, time), bool)
    terminated[0, [0, 7]] = truncated[1, [3, -1]] = masked[1, [4, 8]] = True
    zeros = np.zeros((ROWS, time), "f")
    observation = random.normal(size=(ROWS, time, INPUTS)).astype("f")
    flags = terminated, truncated, ~masked
    rows = Trajectory(observation, zeros.astype(int), *[zeros] * 4, *flags, context=memory)
    return policy, params, rows


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("kind", "time"), [(GRU, 11), (LSTM, 11), (MinGRU, 75)])
def test_outputs_and_gradients_are_those_of_a_plain_loop(kind, time, platform):
    policy, params, rows = example(kind, time)
    continues = rows.mask & ~rows.terminated & ~rows.truncated

    def ours(params, memory, observation):
        batch = rows.replace(context=memory, observation=observation)
        now = policy.evaluate(Variables(params, None), batch)
        return now.value + now.extras["distribution"].logits[..., 0]

    def plain(params, memory, observation):
        def through(role):
            def step(memory, now):
                memory, output = STEPS[kind](params[role]["memory"], memory, now[0])
                return jax.tree.map(lambda x: x * now[1][:, None], memory), output

            steps = observation.swapaxes(0, 1), continues.T
            outputs, head = jax.lax.scan(step, memory[role], steps)[1], params[role]["head"]
            return (outputs @ head["kernel"][0] + head["bias"][0]).T

        return through("actor") + through("critic")

    def with_derivatives(function, *inputs):
        output, pull_back = jax.vjp(function, *inputs)
        return output, pull_back(jnp.sin(output)), jax.jvp(function, inputs, inputs)[1]

    run, inputs = (
        jax.jit(with_derivatives, static_argnums=0),
        (params, rows.context, rows.observation),
    )
    with backend.assume(platform):
        found = run(ours, *inputs)
    assert_trees_close(found, run(plain, *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_mingru_acts_as_it_learns_and_no_nan_outlasts_an_episode(platform):
    policy, params, rows = example(MinGRU, 11)
    variables, memory, values = Variables(params, None), rows.context, []
    rows.observation[0, 2] = np.nan
    continues = rows.mask & ~rows.terminated & ~rows.truncated
    with backend.assume(platform):
        decide, learned = jax.jit(policy.decide), jax.jit(policy.evaluate)(variables, rows).value
        for t in range(11):
            now = jax.device_get(decide(variables, rows.observation[:, t], memory))
            memory = {role: np.where(continues[:, t, None], x, 0) for role, x in now.memory.items()}
            values.append(now.value)
    assert np.flatnonzero(np.isnan(learned)).tolist() == [2, 3, 4, 5, 6, 7]
    np.testing.assert_allclose(learned, np.transpose(values), atol=1e-5)
