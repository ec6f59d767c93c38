"""The normalisers survive an outlier and a constant feature, and otherwise are plain moments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostCounter
from probes import tiny

import jaxppo
from jaxppo import envs
from jaxppo._update import outliers
from jaxppo.masked import Moments
from jaxppo.networks import normalizer

ALL = np.ones((8, 128), bool)
update = jax.jit(normalizer.update)


def fed(*batches):
    moments = Moments.empty(batches[0].shape[2:])
    for batch in batches:
        moments = update(moments, np.float32(batch), ALL)
    return moments


def ordinary(seed):
    """Features of every usual kind: tiny, offset, heavy-tailed, a rare flag, a frequent force."""
    random = np.random.default_rng(seed)
    normal, uniform = random.normal(size=(3, 3, 8, 128)), random.random((2, 3, 8, 128))
    columns = 1e-3 * normal[0], 1000 + normal[1], np.exp(normal[2]), uniform[0] < 0.002
    return np.stack([*columns, 5000 * (uniform[1] < 0.05)], axis=-1)


@pytest.mark.parametrize("seed", range(3))
def test_ordinary_features_give_the_plain_moments(seed):
    data = ordinary(seed)
    moments = fed(*data)
    assert moments.samples == 3 * 1024
    np.testing.assert_allclose(moments.mean, data.mean((0, 1, 2)), rtol=1e-3)
    np.testing.assert_allclose(moments.variance, data.var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("values", [[1e9], [-3e38], [1e7, -1e9, 1e12], [1e9] * 8])
@pytest.mark.parametrize("batch", [0, 2])
def test_outliers_leave_the_moments_of_the_rest(values, batch):
    for feature in range(5):
        data, kept = ordinary(feature), np.ones((3, 8, 128), bool)
        data[batch, : len(values), 77, feature], kept[batch, : len(values), 77] = values, False
        np.testing.assert_allclose(fed(*data).variance, data[kept].var(0), rtol=1e-3, atol=1e-20)


def test_a_sensor_that_is_stuck_for_a_whole_row_is_left_out():
    data = ordinary(0)
    data[2, 7, :, 2] = 1e9
    rest = data.reshape(24, 128, -1)[:-1]
    np.testing.assert_allclose(fed(*data).variance, rest.var((0, 1)), rtol=1e-3)


def test_a_lasting_change_of_scale_is_followed():
    data = ordinary(0)
    data[2] *= 1e6
    np.testing.assert_allclose(fed(*data).variance[:3], data.var((0, 1, 2))[:3], rtol=0.1)


def test_a_constant_is_scaled_by_its_size_until_it_moves():
    constant = np.tile([9.81, 0, -4e6], (8, 128, 1))
    seen = normalizer.normalize(fed(constant, constant), np.float32([9.80, 1, -4e6]))
    np.testing.assert_allclose(seen, [-0.01 / 9.81, 1, 0], atol=1e-6)
    moved = fed(constant, constant + np.array([0.5, 2, 0]))
    seen = normalizer.normalize(moved, np.float32([10.31, 0, -4.4e6]))
    np.testing.assert_allclose(seen, [1, -1, -0.1], atol=1e-3)


def test_statistics_stored_with_no_variance_standardise_as_they_did():
    stored = Moments(np.float32([9.81]), np.float32([0]), np.float32(1024))
    assert normalizer.normalize(stored, np.float32([9.80])) == -10


def test_only_a_reward_that_dwarfs_all_others_is_clipped():
    random, none = np.random.default_rng(0), Moments.empty()
    sparse = np.zeros((8, 128))
    sparse[0, 0] = 1e9
    peaked = np.exp(-80 * random.random((8, 128)) ** 0.2)
    for reward in (sparse, peaked, 1e6 * random.normal(size=(8, 128)), 1 + sparse / 1e6):
        clipped, largest = outliers.clip_rewards(np.float32(reward), none)
        np.testing.assert_array_equal(clipped, np.float32(reward))
        assert np.isnan(largest)
    clipped, largest = outliers.clip_rewards(np.float32(2 - sparse), none)
    assert (clipped[0, 0], clipped[0, 1], largest) == (-20, 2, -1e9)


@dataclasses.dataclass(frozen=True)
class Glitchy(envs.CartPole):
    """Also shows its gravity. About once in 5,000 steps, the tilt is `glitch`."""

    gravity: float = 9.81
    glitch: float = 0.0
    observation_space = spaces.Box(-np.inf, np.inf, (5,))

    def reset(self, key):
        state, observation = super().reset(key)
        return state, jnp.append(observation, self.gravity)

    def step(self, state, action, key):
        step = super().step(state, action, key)
        error = self.glitch * (jax.random.uniform(key) < 2e-4)
        shown = jnp.append(step.observation.at[2].add(error), self.gravity)
        return step._replace(observation=shown)


def test_cartpole_is_learned_despite_outliers_and_holds_when_a_constant_shifts(optimised):
    config = jaxppo.Config(env=Glitchy(glitch=1e9), total_steps=100_000, devices=1, quiet=True)
    message = r"Glitchy, the observation, at index \[2\], holds 1e\+09, thousands of times"
    with pytest.warns(jaxppo.TrainingWarning, match=message):
        agent = jaxppo.train(config).agent
    assert jaxppo.evaluate(agent, Glitchy(gravity=9.80), 50).mean_return > 450


def test_one_extreme_reward_leaves_the_scale_usable_and_one_that_recurs_counts():
    made = []

    class Wild(HostCounter):
        steps = 0

        def __init__(self):
            super().__init__(length=1)
            made.append(self)

        def step(self, action):
            self.steps += 1
            wild = self is made[0] and self.steps > 16 and self.steps % 16 == 0
            observation, _, *rest = super().step(action)
            return observation, -1e7 if wild else 1.0, *rest

    scales = []
    config = tiny(env=Wild, total_steps=64 * 7)
    with pytest.warns(
        jaxppo.TrainingWarning, match=r"iteration 2, the env gave a reward of -1e\+07"
    ):
        history = jaxppo.train(
            config.replace(callbacks=[lambda x: scales.append(x.agent._weights.return_moments)])
        ).history
    assert scales[1].magnitude() == pytest.approx(10 * np.sqrt((127 + 100) / 128))
    assert np.isnan(history["clamp/reward"]).tolist() == [1, 0, 0, 0, 1, 1, 1]
    assert history["episode/return"][1] == pytest.approx((63 - 1e7) / 64)
