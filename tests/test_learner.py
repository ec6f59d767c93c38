"""The learner alone, on a toy language model: padded rows of tokens after a prompt."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import all_finite, assert_trees_close, first_rollout, tiny

from jaxppo import advantages, losses
from jaxppo._backends.packing import Elementwise
from jaxppo._devices import sharding
from jaxppo.distributions import Categorical
from jaxppo.learner import Learner
from jaxppo.types import Evaluation, Trajectory, Variables

KEY = jax.random.key(0)
STOP, VOCABULARY, ROWS, TIME = 0, 4, 32, 5


class Bigram:
    independent_steps = False

    def init(self, key):
        logits = 0.1 * jax.random.normal(key, (VOCABULARY, VOCABULARY))
        return Variables({"actor": logits, "critic": jnp.zeros(VOCABULARY)})

    def evaluate(self, variables, batch):
        previous = jnp.concatenate([batch.context[:, None], batch.action[:, :-1]], axis=1)
        tokens = Categorical(variables.params["actor"][previous])
        value = variables.params["critic"][previous]
        return Evaluation(tokens.log_prob(batch.action), tokens.entropy(), value)

    def update_stats(self, stats, trajectory):
        return stats


@jax.jit
def generate(variables, key):
    """Each 2 in a completion earns 1. The padding is NaN wherever it can be."""
    prompt_key, *keys = jax.random.split(key, TIME + 1)
    tokens = [jax.random.randint(prompt_key, (ROWS,), 1, VOCABULARY)]
    for key in keys:
        tokens.append(Categorical(variables.params["actor"][tokens[-1]]).sample(key))
    action = jnp.stack(tokens[1:], axis=1)
    mask = jnp.cumsum(action == STOP, axis=1) - (action == STOP) == 0
    last = jnp.arange(TIME) == mask.sum(1, keepdims=True) - 1
    blank = jnp.zeros(mask.shape)
    rows = Trajectory(None, action, blank, blank, blank, blank, last, last & False, mask, tokens[0])
    scored = Bigram().evaluate(variables, rows)
    floats = {
        "log_prob": scored.log_prob,
        "value": scored.value,
        "next_value": jnp.roll(scored.value, -1, axis=1),
        "reward": action == 2,
    }
    return rows.replace(**{name: jnp.where(mask, x, jnp.nan) for name, x in floats.items()})


def make(**fields):
    defaults = {
        "policy": Bigram(),
        "terms": losses.ppo_terms(entropy_coef=0.01),
        "advantage": advantages.gae_targets(1.0, 0.95),
        "optimizer": optax.adam(0.05),
        "epochs": 2,
        "minibatches": 2,
    }
    return Learner(**defaults | fields)


@pytest.fixture(scope="module")
def variables():
    return Bigram().init(KEY)


@pytest.fixture(scope="module")
def rows(variables):
    return generate(variables, KEY)


def update(learner, variables, rows):
    before = learner.init(variables, ROWS)
    return before, *jax.jit(learner.update)(before, rows, KEY)


def test_a_token_policy_learns(variables):
    learner = make()
    state, step = learner.init(variables, ROWS), jax.jit(learner.update)
    for key in jax.random.split(KEY, 25):
        state, metrics = step(state, generate(state.variables(), key), key)
        assert metrics["policy/initial_kl"] < 1e-9
        assert metrics["update/gradient_steps"] == 4
    assert (jax.nn.softmax(state.params["actor"])[1:, 2] > 0.9).all()


def test_nan_in_padding_changes_neither_loss_nor_gradient(variables, rows):
    learner = make()
    batch = learner.prepare(rows)
    batch = batch.replace(advantage=jnp.where(batch.mask, batch.advantage, jnp.nan))
    assert not all_finite(batch)
    clean = jax.tree.map(jnp.nan_to_num, batch)
    gradient = jax.jit(learner.gradient)
    assert_trees_close(gradient(variables, batch), gradient(variables, clean))


@pytest.mark.parametrize(("micro_batches", "devices"), [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_tokens_weigh_the_same_however_they_are_split(variables, rows, micro_batches, devices):
    mask = jnp.zeros((ROWS, TIME), bool).at[0, 0].set(True).at[-1, :3].set(True)
    batch = make().prepare(rows).replace(mask=mask, reward=jnp.zeros(mask.shape).at[0, 0].set(4))
    batch = jax.device_put(batch, sharding.by_row(sharding.make_mesh(devices)))
    learner = make(terms={"given": losses.Term(lambda _, b: b.reward)}, micro_batches=micro_batches)
    assert jax.jit(learner.gradient)(variables, batch)[1]["loss/given"] == 1


@pytest.mark.parametrize(("micro_batches", "devices"), [(4, 1), (1, 4), (2, 4)])
def test_the_raw_gradient_does_not_depend_on_the_split(variables, rows, micro_batches, devices):
    batch = make().prepare(rows)
    expected = jax.jit(make().gradient)(variables, batch)
    batch = jax.device_put(batch, sharding.by_row(sharding.make_mesh(devices)))
    split = jax.jit(make(micro_batches=micro_batches).gradient)(variables, batch)
    assert_trees_close(split, expected, atol=1e-6)


def test_each_epoch_sees_each_row_once(variables, rows):
    # The gradient of this loss in slot i of the critic is row i's share of its minibatch.
    class Tally(Bigram):
        def evaluate(self, variables, batch):
            value = variables.params["critic"][batch.context][:, None] + 0 * batch.value
            return Evaluation(batch.log_prob, 0 * value, value)

    term = {"seen": losses.Term(lambda now, _: -now.value)}
    learner = make(policy=Tally(), terms=term, optimizer=optax.sgd(1), epochs=3, shards=4)
    rows = jax.tree.map(jnp.nan_to_num, rows).replace(
        context=jnp.arange(ROWS), mask=jnp.ones_like(rows.mask)
    )
    _, after, _ = update(learner, Variables({"critic": jnp.zeros(ROWS)}), rows)
    np.testing.assert_allclose(after.params["critic"], 3 / 16, rtol=1e-5)


def test_a_non_finite_gradient_changes_nothing_and_is_counted(variables, rows):
    poison = {"poison": losses.Term(lambda now, _: now.value * jnp.inf)}
    before, after, metrics = update(make(terms=losses.ppo_terms() | poison), variables, rows)
    assert_trees_close((after.params, after.optimizer), (before.params, before.optimizer))
    assert (metrics["update/skipped"], metrics["update/gradient_steps"]) == (4, 0)


def test_kl_early_stopping_ends_the_iteration(variables, rows):
    _, _, metrics = update(make(optimizer=optax.adam(2.0), target_kl=0.1), variables, rows)
    assert (metrics["update/braked"], metrics["update/gradient_steps"]) == (1, 1)


def test_the_log_ratio_clamp_is_counted(variables, rows):
    _, after, metrics = update(make(), variables, rows.replace(log_prob=rows.log_prob - 1000))
    assert metrics["clamp/log_ratio"] == 1
    assert all_finite(after)


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.adafactor(0.1), optax.MultiSteps(optax.adamw(0.1), 2)],
    ids=["line search", "factored", "accumulating"],
)
def test_any_optimiser_works(variables, rows, optimizer):
    learner = make(optimizer=optimizer)
    before, after, _ = update(learner, variables, rows)
    loss = jax.jit(lambda state: learner.loss(state.variables(), learner.prepare(rows))[0])
    assert loss(after) < loss(before)


def test_a_term_of_another_shape_is_refused(variables, rows):
    learner = make(terms={"mine": losses.Term(lambda now, _: now.value[:, :1])})
    with pytest.raises(ValueError, match=r"'mine' returned \(32, 1\).*\[rows, time\]"):
        learner.loss(variables, learner.prepare(rows))


def test_packed_parameters_learn_as_unpacked_ones_do():
    config = tiny(env="Pendulum-v1", critic_learning_rate=0.01)
    trajectory, _, _, variables = first_rollout(config)
    adam = optax.adam(1.0, eps=1e-5)
    with config.build() as task:
        packed, plain = (
            jax.jit(learner.update)(learner.init(variables, 4), trajectory, jax.random.key(0))
            for learner in (task.learner, task.learner.replace(optimizer=adam, unit_rate=True))
        )
    assert isinstance(task.learner.optimizer, Elementwise)
    assert_trees_close(packed[0], plain[0], atol=1e-6, rtol=1e-4)


def test_early_stopping_halves_the_actors_steps_and_calm_iterations_restore_them():
    config = tiny(optimizer=optax.sgd(1.0), epochs=1, minibatches=1)
    trajectory, _, _, variables = first_rollout(config)
    with config.build() as task:
        update, start = jax.jit(task.learner.update), task.learner.init(variables, 4)
    braked, metrics = update(start, trajectory.replace(log_prob=trajectory.log_prob - 3), KEY)
    assert (metrics["update/braked"], braked.throttle) == (1, 0.5)
    full, half = (
        update(start.replace(throttle=x), trajectory, KEY)[0] for x in jnp.array([1, 0.5])
    )
    assert (full.throttle, half.throttle) == (1, pytest.approx(0.525))
    midway = jax.tree.map(lambda a, b: (a + b) / 2, start.params["actor"], full.params["actor"])
    assert_trees_close(half.params, {"actor": midway, "critic": full.params["critic"]}, atol=1e-6)


@pytest.mark.parametrize("overridden", ["prepare", "loss", "gradient"])
def test_an_update_goes_through_what_a_subclass_overrides(variables, rows, overridden):
    def prepare(self, trajectory):
        return Learner.prepare(self, trajectory).replace(mask=trajectory.mask & False)

    def loss(self, variables, batch, count=None):
        total, metrics = Learner.loss(self, variables, batch, count)
        return 0 * total, metrics

    def gradient(self, variables, batch):
        slope, metrics = Learner.gradient(self, variables, batch)
        return optax.tree.zeros_like(slope), metrics

    idle = type("Idle", (Learner,), {overridden: locals()[overridden]})(**vars(make()))
    before, after, _ = update(idle, variables, rows)
    assert_trees_close(after.params, before.params)


def test_a_subclass_that_overrides_the_loss_gets_the_whole_minibatch():
    class Decaying(Learner):
        def loss(self, variables, batch, count=None):
            return optax.tree.norm(variables.params, squared=True) / 2, {}

    trajectory, _, policy, variables = first_rollout(tiny())
    learner = Decaying(**vars(make(policy=policy)))
    steps = jax.tree.map(lambda x: x[:1, :1].repeat(8192, 0), learner.prepare(trajectory))
    assert_trees_close(learner.gradient(variables, steps)[0], variables.params)
