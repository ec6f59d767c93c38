"""What the learner is given, from every kind of env."""

import functools
import os

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from host_envs import HostCounter
from probes import Counter, first_rollout, tiny

import jaxppo

TRUNCATES = functools.partial(HostCounter, truncates=True)
SOURCES = {
    "compiled": lambda: {"env": Counter(truncates=True)},
    "factory": lambda: {"env": functools.partial(TRUNCATES, reuses=True)},
    "workers": lambda: {"env": TRUNCATES, "workers": 3},
    **{
        mode.value: lambda mode=mode: {"env": SyncVectorEnv([TRUNCATES] * 4, autoreset_mode=mode)}
        for mode in AutoresetMode
    },
    "async": lambda: {
        "env": AsyncVectorEnv([TRUNCATES] * 4, context="spawn", autoreset_mode="SameStep")
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_only_true_transitions_are_trained_on(source):
    config = tiny(**SOURCES[source](), rollout_steps=12)
    rows, metrics, policy, variables = first_rollout(config)
    getattr(config.env, "close", lambda: None)()
    counts = rows.observation[..., 0][rows.mask].reshape(4, -1, 3)
    assert (counts == [0, 1, 2]).all()
    assert counts.shape[1] == (3 if source == "NextStep" else 4)
    assert metrics["episode/length"] == metrics["episode/return"] == 3
    np.testing.assert_array_equal(rows.truncated[rows.mask], counts.ravel() == 2)
    successors = (counts.reshape(-1, 1) + 1).astype("f")
    expected = policy.decide(variables, successors, None).value
    np.testing.assert_allclose(rows.next_value[rows.mask], expected, atol=1e-6)


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_the_ratio_starts_at_one_despite_clipping_and_normalisers(env):
    history = jaxppo.train(tiny(env=env, initial_log_std=1.0, learning_rate=0.01)).history
    assert (history["policy/initial_kl"] < 1e-9).all()
    assert (history["policy/kl"] > 1e-6).all()


@pytest.mark.parametrize("env", [Counter(5, 10.0), functools.partial(HostCounter, 5, 10.0)])
def test_returns_are_logged_raw_and_only_when_an_episode_ends(env):
    result = jaxppo.train(tiny(env=env, rollout_steps=2, total_steps=40, normalize_rewards=True))
    np.testing.assert_array_equal(
        result.history["episode/return"], [np.nan, np.nan, 50, np.nan, 50]
    )
    lines = (result.run_dir / "metrics.jsonl").read_text().splitlines()
    assert ["episode/return" in line for line in lines] == [False, False, True, False, True]


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_no_two_envs_share_a_random_stream(env):
    rows, *_ = first_rollout(tiny(env=env, num_envs=8, devices=4))
    assert len(np.unique(rows.observation[:, 0], axis=0)) == 8
    assert len(np.unique(rows.action.round(1), axis=0)) == 8


def test_a_policy_may_read_coefficients_while_it_acts_in_python_envs():
    class Leans(jaxppo.networks.ActorCritic):
        def read_out(self, variables, *inputs):
            named = variables.coefficients
            logits = named.get("sign", 0) * named.get("lean", np.zeros(2)) + named.get("other", 0)
            decision = super().read_out(variables, *inputs)
            leaning = jaxppo.distributions.Categorical(decision.distribution.logits + logits)
            return decision.replace(distribution=leaning)

    with tiny(env="gymnasium:CartPole-v1").build() as plain:
        policy = Leans(plain.policy.observation_space, plain.policy.action_space)
        key = jax.random.key(0)
        collect, variables = plain.replace(policy=policy).collector.collect, policy.init(key)
        for sign, action in ((1.0, 1), (-1.0, 0)):
            named = {"other": np.float32(3), "lean": np.float32([0, 99]), "sign": sign}
            rows = collect(variables.replace(coefficients=named), None, key)[1]
            assert (rows.action == action).all()


def test_workers_change_nothing():
    config = tiny(env="gymnasium:CartPole-v1")
    here, there = (first_rollout(config.replace(workers=n))[0] for n in (0, 2))
    np.testing.assert_equal(jax.tree.leaves(here), jax.tree.leaves(there))


def test_a_native_vector_env_trains():
    result = jaxppo.train(tiny(env=gymnasium.make_vec("CartPole-v1", 2), num_envs=None))
    ended = ~np.isnan(result.history["episode/return"])
    assert ended.any()
    assert result.agent.params["critic"]["head"]["bias"] > 0  # It starts at 0, and all steps pay.
    np.testing.assert_array_equal(
        result.history["episode/return"], result.history["episode/length"]
    )


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "code 7")]
)
def test_a_failing_worker_is_reported(fault, message):
    def make():
        print("What an env prints does no harm.")
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: fault())

    with pytest.raises(RuntimeError, match=message):
        jaxppo.train(tiny(env=make, num_envs=2, workers=2))
    assert not os.listdir()
