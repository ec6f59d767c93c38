"""`networks.Memory`, against each cell called by hand on one episode at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen, nnx
from gymnasium import spaces
from onnx_files import session_for
from probes import assert_same_run, assert_trees_close, box, tiny

import jaxppo
from jaxppo.envs import Recall
from jaxppo.networks import MLP, ActorCritic, Memory
from jaxppo.types import Trajectory

ROWS, TIME, INPUTS = 3, 7, 4


class StateSpace(linen.RNNCellBase):
    """Diagonal and complex, as in S5. Its carry starts real, and has the batch in the middle."""

    size: int = 5

    @linen.compact
    def __call__(self, carry, x):
        def parameter(name, *shape):
            return jax.lax.complex(*self.param(name, linen.initializers.normal(0.5), (2, *shape)))

        rate = parameter("rate", self.size)
        decay = jnp.exp(-abs(rate.real) + 1j * rate.imag)
        carry = decay * carry + x @ parameter("write", x.shape[-1], self.size)
        return carry, (carry[0] @ parameter("read", self.size, 6)).real

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros((1, input_shape[0], self.size))


class Attention(linen.RNNCellBase):
    """A ring of the last inputs, whose index the batch shares, and a learned first content."""

    def setup(self):
        self.first = self.param("first", linen.initializers.normal(1.0), (3, INPUTS))
        self.attend = linen.MultiHeadAttention(2, qkv_features=4)

    def __call__(self, carry, x):
        ring = carry["ring"].at[:, carry["index"] % 3].set(x)
        seen = carry["seen"].at[carry["index"] % 3].set(True)
        output = self.attend(x[:, None], ring, mask=seen | (jnp.arange(3) == 2))[:, 0]
        return {"ring": ring, "seen": seen, "index": carry["index"] + 1}, output

    def initialize_carry(self, rng, input_shape):
        ring = jnp.broadcast_to(self.first, (input_shape[0], 3, INPUTS))
        return {"ring": ring, "seen": jnp.zeros(3, bool), "index": 0}


class Noisy(linen.RNNCellBase):
    """It carries its own key, so that learning sees the noise that acting saw."""

    def __call__(self, carry, x):
        carry, key = jax.random.split(carry)
        return carry, x + jax.random.normal(key, x.shape)

    def initialize_carry(self, rng, input_shape):
        return rng


class Forgets(linen.RNNCellBase):
    def __call__(self, carry, x):
        return None, jnp.sin(x)

    def initialize_carry(self, rng, input_shape):
        return None


CELLS = {
    "lstm": linen.OptimizedLSTMCell(5),
    "random start": linen.MGUCell(5, carry_init=linen.initializers.normal(1.0)),
    "state space": StateSpace(),
    "attention": Attention(),
}


def nnx_gru(example, rngs):
    return nnx.GRUCell(example.shape[-1], 5, rngs=rngs)


def example(cell):
    network = Memory(cell, MLP(()))
    policy = ActorCritic(box(INPUTS), box(2), network=network, normalize_observations=False)
    observation = np.random.default_rng(0).normal(size=(ROWS, TIME, INPUTS)).astype("f")
    terminated, truncated = np.zeros((2, ROWS, TIME), bool)
    terminated[0, [0, 4]] = truncated[1, 2] = True
    zeros, action = np.zeros((ROWS, TIME), "f"), np.zeros((ROWS, TIME, 2), "f")
    flags, memory = (terminated, truncated, zeros == 0), policy.blank_memory(ROWS)
    rows = Trajectory(observation, action, *[zeros] * 4, *flags, context=memory)
    return policy, jax.jit(policy.init)(jax.random.key(0)), rows


@pytest.mark.parametrize("name", [*CELLS, "key", "no carry"])
def test_values_and_gradients_are_those_of_the_cell_by_hand(name):
    cell = (CELLS | {"key": Noisy(), "no carry": Forgets()})[name]
    policy, variables, rows = example(cell)
    ended = rows.terminated | rows.truncated

    def by_hand(critic):
        step, values = jax.jit(lambda *x: cell.apply({"params": critic["memory"]}, *x)), []
        first = cell.bind({"params": critic["memory"]}).initialize_carry(
            jax.random.key(0), (1, INPUTS)
        )
        for row, time in np.ndindex(ROWS, TIME):
            if time == 0 or ended[row, time - 1]:
                carry = first
            carry, output = step(carry, rows.observation[row, time][None])
            values.append(output[0])
        head = critic["head"]
        return (jnp.stack(values) @ head["kernel"][0] + head["bias"]).reshape(ROWS, TIME)

    def ours(critic):
        params = variables.params | {"critic": critic}
        return policy.evaluate(variables.replace(params=params), rows).value

    def with_gradient(function):
        values, pull_back = jax.vjp(function, variables.params["critic"])
        return values, pull_back(jnp.cos(values))

    found, expected = (jax.jit(with_gradient, static_argnums=0)(f) for f in (ours, by_hand))
    assert_trees_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_built_nnx_cell_keeps_its_weights():
    cell = nnx.LSTMCell(INPUTS, 5, rngs=nnx.Rngs(1))
    policy, variables, rows = example(cell)
    carry, outputs = cell.initialize_carry((1, INPUTS), nnx.Rngs(0)), []
    for x in rows.observation[2]:
        carry, output = cell(carry, x[None])
        outputs.append(output[0])
    expected = np.stack(outputs) @ variables.params["critic"]["head"]["kernel"][0]
    np.testing.assert_allclose(policy.evaluate(variables, rows).value[2], expected, atol=1e-5)


@pytest.mark.parametrize("name", [*CELLS, "nnx"])
def test_a_run_loads_and_exports(name):
    network = Memory(CELLS.get(name, nnx_gru), MLP((INPUTS,)))
    env = "gymnasium:Pendulum-v1" if name == "attention" else "Pendulum-v1"
    result = jaxppo.train(tiny(env=env, network=network, learning_rate=0.03))
    assert result.history["policy/initial_kl"].max() < 1e-6
    with pytest.raises(ValueError, match=r"your own network, Memory.*network=\.\.\."):
        jaxppo.load(result.run_dir)
    with pytest.raises(ValueError, match="but the run used"):
        jaxppo.load(result.run_dir, network=network.cell)
    agent = jaxppo.load(result.run_dir, network=network)
    session, memory = session_for(jaxppo.export_onnx(agent, "policy.onnx")), None
    observations = np.random.default_rng(0).uniform(-1, 1, (6, 2, 3)).astype("f")
    width = onnx.load("policy.onnx").graph.input[1].type.tensor_type.shape.dim[1].dim_value
    flat = np.zeros((2, width), "f")
    for time, observation in enumerate(observations):
        restart = np.array([time == 4, False])
        expected, memory = result.agent.step(observation, memory, restart=restart)
        flat[restart] = 0
        action, flat = session.run(None, {"observation": observation, "memory": flat})
        np.testing.assert_allclose(action, expected, atol=1e-5)


def test_a_run_resumes_exactly():
    config = tiny(network=Memory(StateSpace(), MLP((4,))))
    jaxppo.train(config.replace(run_dir="broken", total_steps=128))
    assert_same_run(jaxppo.train(config.replace(run_dir="broken")), jaxppo.train(config), 0)
    with pytest.raises(ValueError, match=r"network\.cell\.size"):
        jaxppo.train(config.replace(run_dir="broken", network=Memory(StateSpace(6), MLP((4,)))))


def test_it_learns_to_recall(optimised):
    network = Memory(linen.MGUCell(16), MLP((16,)))
    config = jaxppo.presets.recall.replace(
        env=Recall(delay=3), network=network, total_steps=61_440, devices=1, quiet=True
    )
    assert jaxppo.train(config).final_return > 0.9  # Without memory, 0.25.


class Grows(linen.RNNCellBase):
    def __call__(self, carry, x):
        return jnp.concatenate([carry, x]), x

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros(input_shape)


class CarryOnly(Grows):
    def __call__(self, carry, x):
        return carry + x


class ComplexWeights(Grows):
    @linen.compact
    def __call__(self, carry, x):
        return carry, (x * self.param("w", lambda _: jnp.ones((), "complex64"))).real


class Drops(Grows):
    @linen.compact
    def __call__(self, carry, x):
        return carry, linen.Dropout(0.1, deterministic=False)(x)


class Decodes(nnx.GRUCell):
    def __init__(self, example, rngs):
        super().__init__(64, 4, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 64, decode=True, rngs=rngs)
        self.attend.init_cache((1, 8, 64))

    def __call__(self, carry, x):
        return carry, self.attend(x[:, None])[:, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linen.GRUCell(4), r"Pass it as networks\.Memory\(cell\)"),
        (lambda: Memory(linen.GRUCell), "the class GRUCell; pass an instance"),
        (lambda: Memory(nnx.GRUCell), r"example\.shape\[-1\]"),
        (lambda: Memory(linen.Dense(4)), "is a Dense, but must derive from RNNCellBase"),
        (lambda: Memory(64), "cell is 64"),
        (lambda: Memory(lambda x, rngs: nnx.Linear(64, 4, rngs=rngs)), "made a Linear"),
        (lambda: Memory(nnx.GRUCell(7, 4, rngs=nnx.Rngs(0))), "encoder's 64 features"),
        (lambda: Memory(Grows()), r"starts as \[1, 64\], and is \[2, 64\]"),
        (lambda: Memory(CarryOnly()), "must return its carry and one array"),
        (lambda: Memory(ComplexWeights()), "complex weights"),
        (lambda: Memory(Drops()), "dropout deterministic=True"),
        (lambda: Memory(Decodes), "Keep the cache in the carry"),
    ],
)
def test_what_is_no_cell_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        ActorCritic(box(3), spaces.Discrete(2), network=make()).init(jax.random.key(0))
