import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import all_finite

from jaxppo import losses
from jaxppo.distributions import (
    MAX_LOG_STD,
    MIN_LOG_STD,
    Bernoulli,
    Categorical,
    Gaussian,
    Joint,
    MultiCategorical,
    SquashedGaussian,
)

KEY = jax.random.key(0)
ROW = jnp.array([0.5, -1.0, 0.2])
EXAMPLES = [
    Categorical(ROW),
    MultiCategorical(jnp.stack([ROW, -ROW]), jnp.array([[1, 1, 1], [1, 1, 0]], bool)),
    Bernoulli(ROW, jnp.array([1, 1, 0], bool)),
    Gaussian(ROW, -ROW),
    SquashedGaussian(ROW, -ROW),
]
JOINT = Joint({"b": EXAMPLES[0], "a": (EXAMPLES[0], EXAMPLES[3])})


def repeated(distribution, count):
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), distribution)


@pytest.mark.parametrize("one", [*EXAMPLES, JOINT], ids=lambda one: type(one).__name__)
def test_entropy_is_the_mean_surprise_of_samples(one):
    surprise = jax.jit(lambda many: -many.log_prob(many.sample(KEY)).mean())(repeated(one, 40_000))
    assert surprise == pytest.approx(float(one.entropy()), abs=0.04)


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
@pytest.mark.parametrize("one", EXAMPLES, ids=lambda one: type(one).__name__)
def test_transforms_change_nothing(one, transform):
    def scores(distribution):
        return distribution.log_prob(distribution.mode()) + distribution.entropy()

    np.testing.assert_allclose(transform(scores)(repeated(one, 4)), jax.jit(scores)(one), rtol=1e-5)


def test_categorical_by_hand():
    choice = Categorical(jnp.log(jnp.array([0.25, 0.75])) + 7)
    assert choice.log_prob(1) == pytest.approx(math.log(0.75), abs=1e-6)
    assert choice.entropy() == pytest.approx(0.562335, abs=1e-6)


def test_gaussian_is_the_textbook_one_inside_its_bounds():
    def log_prob(log_std):
        return Gaussian(jnp.ones(1), log_std).log_prob(jnp.array([2.0]))

    value, slope = jax.value_and_grad(log_prob)(-0.5)
    assert value == pytest.approx(-math.e / 2 + 0.5 - math.log(2 * math.pi) / 2)
    assert slope == pytest.approx(math.e - 1)
    assert Gaussian(jnp.ones(1), -0.5).entropy() == pytest.approx(math.log(2 * math.pi) / 2)


@pytest.mark.parametrize(("raw", "bound"), [(-200.0, MIN_LOG_STD), (200.0, MAX_LOG_STD)])
def test_log_std_is_bounded_and_can_come_back(raw, bound):
    def loss(log_std):
        return -Gaussian(jnp.zeros(1), log_std).log_prob(jnp.ones(1))

    def entropy(log_std):
        return Gaussian(jnp.zeros(1), log_std).entropy()

    assert entropy(raw) == entropy(bound)
    value, slope = jax.value_and_grad(loss)(raw)
    assert all_finite((value, slope))
    assert np.sign(slope) == np.sign(raw)  # Descent leads back towards log-std 0.
    assert jax.grad(lambda x: -np.sign(raw) * entropy(x))(raw) == 0  # Nothing pushes further out.


def test_a_masked_action_is_never_taken():
    choice = Categorical(jnp.array([100.0, 0, 0]), jnp.array([0, 1, 1], bool))
    assert set(repeated(choice, 1000).sample(KEY).tolist()) == {1, 2}
    assert choice.mode() != 0
    assert choice.entropy() == pytest.approx(math.log(2))
    assert all_finite(jax.grad(lambda x: Categorical(x, choice.mask).entropy())(choice.logits))


@pytest.mark.parametrize(("logit", "log_ratio"), [(100.0, 0), (-100.0, 0), (0.0, 0.5)])
def test_many_bits_have_finite_gradients(logit, log_ratio):
    def loss(logits):
        bits = Bernoulli(logits)
        log_prob = bits.log_prob(jnp.arange(209) % 2)
        old = jax.lax.stop_gradient(log_prob) - 209 * log_ratio
        return losses.clipped_surrogate(log_prob, old, -1.0) - bits.entropy()

    assert all_finite(jax.value_and_grad(loss)(jnp.full(209, logit)))


def test_the_squashed_density_integrates_to_one():
    squashed = jnp.linspace(-1, 1, 4001)[1:-1, None]
    many = repeated(SquashedGaussian(jnp.array([0.3]), jnp.array([-0.5])), len(squashed))
    assert jnp.exp(many.log_prob(jnp.arctanh(squashed))).sum() / 2000 == pytest.approx(1, abs=1e-3)


def moved(one, change):
    field = dataclasses.fields(one)[0].name
    return dataclasses.replace(one, **{field: change(getattr(one, field))})


@pytest.mark.parametrize(
    ("p", "actions"),
    [
        (EXAMPLES[0], range(3)),
        (Categorical(jnp.arange(6.0), jnp.arange(6) != 4), [0, 1, 2, 3, 5]),
        (EXAMPLES[1], list(itertools.product(range(3), range(2)))),
        (EXAMPLES[2], list(itertools.product([0, 1], [0, 1], [0]))),
    ],
)
def test_discrete_kl_is_the_sum_over_all_actions(p, actions):
    q, actions = moved(p, jnp.cos), jnp.array(actions)
    log_p, log_q = (np.array(repeated(x, len(actions)).log_prob(actions)) for x in (p, q))
    assert p.kl(q) == pytest.approx(np.sum(np.exp(log_p) * (log_p - log_q)), rel=1e-5)
    assert repeated(p, 2).kl(p).tolist() == [0, 0]


@pytest.mark.parametrize("kind", [Gaussian, SquashedGaussian])
def test_gaussian_kl_by_hand(kind):
    p, q = kind(jnp.array([0.0, 3.0]), 0.0), kind(jnp.array([1.0, 3.0]), jnp.log(jnp.array([2, 1])))
    assert p.kl(q) == pytest.approx(math.log(2) + (1 + 1) / 8 - 0.5)
    assert q.kl(p) == pytest.approx(-math.log(2) + (4 + 1) / 2 - 0.5)


@pytest.mark.parametrize("one", EXAMPLES, ids=lambda one: type(one).__name__)
def test_kl_is_finite_at_extremes_and_on_padding(one):
    if isinstance(one, Gaussian):
        far = [type(one)(ROW * size, ROW * size) for size in (1e3, -1e3)]
    else:
        far = [moved(one, lambda x, size=size: x * size) for size in (1e3, -1e20)]
        far.append(moved(one, lambda x: x.at[..., 0].set(-jnp.inf)))
    padding = jax.tree.map(jnp.zeros_like, one)
    kl = jax.jit(jax.value_and_grad(lambda pair: pair[0].kl(pair[1]), allow_int=True))
    for pair in itertools.product([one, padding, *far], repeat=2):
        value, slopes = kl(pair)
        assert 0 <= value < np.inf
        assert all_finite([x for x in jax.tree.leaves(slopes) if x.dtype == np.float32])
    assert padding.kl(padding) == 0


def test_kl_refuses_another_kind_or_size():
    with pytest.raises(TypeError, match="Gaussian needs another, not a SquashedGaussian"):
        EXAMPLES[3].kl(EXAMPLES[4])
    with pytest.raises(ValueError, match=r"logits has \(3,\) and \(1,\)"):
        Bernoulli(ROW).kl(Bernoulli(ROW[:1]))


def test_a_joint_adds_up_parts_that_draw_apart():
    other = jax.tree.map(jnp.cos, JOINT)
    choice, (_, normal) = other.parts["b"], other.parts["a"]
    np.testing.assert_allclose(
        JOINT.kl(other), 2 * EXAMPLES[0].kl(choice) + EXAMPLES[3].kl(normal), 1e-6
    )
    action = repeated(JOINT, 4000).sample(KEY)
    by_chance = np.sum(jax.nn.softmax(ROW) ** 2)
    assert np.mean(action["b"] == action["a"][0]) == pytest.approx(float(by_chance), abs=0.03)
    with pytest.raises(ValueError, match="the same parts"):
        JOINT.kl(Joint({"b": choice}))
