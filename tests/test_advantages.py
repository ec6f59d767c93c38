import jax
import numpy as np
import pytest

import jaxppo
from jaxppo._backends import backend
from jaxppo.advantages import running_returns


@pytest.fixture(autouse=True, params=["cpu", "gpu"])
def each_way_to_sum(request):
    with backend.assume(request.param):
        yield


def random_steps(seed, shape=(4, 3, 9)):
    random = np.random.default_rng(seed)
    return *random.normal(size=(3, *shape)).astype("f"), *(random.random((2, *shape)) < 0.2)


def looped_gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    result = np.zeros_like(rewards)
    for *row, start in np.ndindex(rewards.shape):
        for t in range(start, rewards.shape[-1]):
            at = (*row, t)
            error = rewards[at] - values[at] + (0 if terminated[at] else gamma * next_values[at])
            result[(*row, start)] += (gamma * gae_lambda) ** (t - start) * error
            if terminated[at] or truncated[at]:
                break
    return result


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(0, 1, 8), (1, 0, -1), (1, 1, -1)]
)
def test_only_truncation_bootstraps(terminated, truncated, expected):
    result = jaxppo.gae([1, 0], [2, 100], [10, 0], [terminated, 0], [truncated, 0], gamma=0.9)
    assert result[0] == pytest.approx(expected)


@pytest.mark.parametrize("later_reward", [1e6, np.nan])
def test_nothing_crosses_a_truncation(later_reward):
    rest = [2, 2, 2], [2, 10, 2], [0, 0, 0], [0, 1, 0]
    before, after = (jaxppo.gae([1, 1, reward], *rest) for reward in (0, later_reward))
    np.testing.assert_array_equal(before[:2], after[:2])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.pmap])
def test_gae_matches_its_definition(transform):
    steps = random_steps(0)
    ours = transform(lambda *x: jaxppo.gae(*x, gamma=0.9, gae_lambda=0.8))(*steps)
    np.testing.assert_allclose(ours, looped_gae(*steps, 0.9, 0.8), atol=1e-5)


@pytest.mark.parametrize("time", [1, 2, 8, 33])
def test_sums_reach_the_far_end_of_an_unbroken_row(time):
    rewards, never = np.arange(1.0, time + 1, dtype="f"), np.zeros(time, bool)
    ours = jax.jit(jaxppo.discounted_returns)(rewards, 0 * rewards, never, never, gamma=1.0)
    np.testing.assert_array_equal(ours, rewards[::-1].cumsum()[::-1])


def test_discounted_returns_bootstrap_at_truncation_and_at_the_end():
    ends = [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]
    result = jaxppo.discounted_returns([1, 2, 3, 4, 5], [9, 9, 9, 10, 20], *ends, gamma=0.5)
    np.testing.assert_allclose(result, [2, 2, 7.5, 9, 15])


def test_running_returns_carry_over_and_restart():
    rewards, ended = jax.numpy.ones((2, 3)), np.array([[0, 1, 0], [0, 0, 1]], bool)
    sums, carried = running_returns(rewards, ended, np.array([4.0, 0.0]), gamma=0.5)
    np.testing.assert_allclose(sums, [[3, 2.5, 1], [1, 1.5, 1.75]])
    np.testing.assert_allclose(carried, [1, 0])


def test_shapes_must_agree():
    with pytest.raises(AssertionError, match="shape"):
        jaxppo.gae(np.ones((3, 1)), *random_steps(0, (3,))[1:])
