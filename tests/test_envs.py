import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter

from jaxppo import envs, rollout

PAIRS = {"CartPole-v1": envs.CartPole, "Pendulum-v1": envs.Pendulum, "Acrobot-v1": envs.Acrobot}


@pytest.mark.parametrize("name", PAIRS)
def test_built_in_envs_follow_gymnasium_step_for_step(name):
    ours, theirs = PAIRS[name](), gymnasium.make(name)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    step, key, ends = jax.jit(ours.step), jax.random.key(0), set()
    theirs.action_space.seed(0)
    observation, _ = theirs.reset(seed=0)
    start = state = ours.reset(key)[0]
    for time in range(2500):
        action = theirs.action_space.sample()
        if name == "Acrobot-v1" and time > 500:
            action = 2 * int(observation[5] > 0)  # Pumping reaches the goal, and high speeds.
        # The tasks are chaotic, so each step starts from the same physics.
        state = state._replace(physics=np.float32(theirs.unwrapped.state))
        state, *result, _ = jax.device_get(step(state, action, key))
        observation, reward, *end, _ = theirs.step(action)
        np.testing.assert_allclose(result[0], observation, atol=2e-4)
        assert result[1] == pytest.approx(reward, abs=1e-4)
        assert list(map(bool, result[2:])) == end
        if any(end):
            ends.add(tuple(end))
            state, (observation, _) = start, theirs.reset()
    assert len(ends) == (2 if name == "Acrobot-v1" else 1)
    assert ours.max_steps == theirs.spec.max_episode_steps


@pytest.mark.parametrize("name", PAIRS)
def test_built_in_envs_start_as_gymnasium_does(name):
    theirs = gymnasium.make(name)
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    starts = rollout.reset(PAIRS[name](), jax.random.key(0), 2000).observation
    quantiles = [np.quantile(x, [0, 0.25, 0.75, 1], axis=0) for x in (starts, expected)]
    assert (np.abs(quantiles[0] - quantiles[1]) < 0.06 * np.ptp(expected, axis=0)).all()


class BulkyCounter(Counter):
    """Too large for its resets to be drawn in advance."""

    def reset(self, key):
        return jnp.zeros(100), jnp.zeros(1)

    def step(self, state, action, key):
        return state + 1, state[:1] + 1, 1, state[0] >= 2, False


@pytest.mark.parametrize("env", [Counter(), BulkyCounter()], ids=["small", "bulky"])
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_a_rollout_resets_and_keeps_the_last_observation(env, transform):
    def act(observation, key):
        return jnp.zeros(len(observation), int), {"double": 2 * observation[:, 0]}

    def run(key):
        return rollout.scan(env, act, rollout.reset(env, key, 2), key, 5)

    after, steps = transform(run)(jax.random.split(jax.random.key(0), 4))
    assert (steps.observation[..., 0] == np.array([0, 1, 2, 0, 1])).all()
    assert (steps.next_observation[..., 0] == np.array([1, 2, 3, 1, 2])).all()
    assert (steps.terminated == np.array([0, 0, 1, 0, 0])).all()
    assert (steps.extras["double"] == np.array([0, 2, 4, 0, 2])).all()
    assert (after.observation == 2).all()


def test_a_reward_with_a_shape_is_refused():
    class Wrong(Counter):
        action_space = spaces.Discrete(2)

        def step(self, state, action, key):
            return state, state, state, False, False

    env, key = Wrong(), jax.random.key(0)
    with pytest.raises(ValueError, match=r"reward the shape \(1,\)"):
        rollout.scan(env, lambda x, _: (x, None), rollout.reset(env, key, 2), key, 2)
