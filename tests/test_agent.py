import copy
import functools
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostCounter
from menu import Flat, Normed, host
from probes import Counter, assert_trees_close, box, tiny

import jaxppo
from jaxppo.masked import Moments
from jaxppo.networks import GRU, MLP, ActorCritic
from jaxppo.task import Weights


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return jaxppo.train(tiny(env="Pendulum-v1", run_dir=tmp_path_factory.mktemp("pendulum")))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return jaxppo.train(tiny(env=Counter(), run_dir=tmp_path_factory.mktemp("counter"))).agent


def test_a_loaded_agent_acts_as_the_trained_one(pendulum):
    observations = np.random.default_rng(0).normal(size=(5, 3))
    loaded = jaxppo.load(pendulum.run_dir)
    np.testing.assert_array_equal(loaded.act(observations), pendulum.agent.act(observations))
    np.testing.assert_array_equal(loaded.value(observations), pendulum.agent.value(observations))
    np.testing.assert_allclose(loaded.act(observations[2]), loaded.act(observations)[2], atol=1e-6)
    assert np.shape(loaded.value(observations[0])) == ()


def test_samples_vary_and_stay_in_the_space(pendulum, counter):
    agent, observations = pendulum.agent, np.zeros((200, 3))
    first, second = (agent.act(observations, deterministic=False) for _ in range(2))
    assert all(agent.action_space.contains(action) for action in first)
    assert (first != second).any()
    np.testing.assert_array_equal(*(agent.act(observations, False, seed=1) for _ in range(2)))
    assert counter.action_space.contains(counter.act([0]))


@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 2], r"shape \(2,\); give \(3,\)"), ([0, np.nan, 0], "NaN"), (([0] * 3, {}), "not fit")],
)
def test_a_wrong_observation_is_named(pendulum, observation, message):
    with pytest.raises(ValueError, match=message):
        pendulum.agent.act(observation)


@pytest.mark.parametrize("env", [Counter(4, 2.0), functools.partial(HostCounter, 4, 2.0)])
def test_evaluate_plays_exactly_the_episodes_asked_for(counter, env):
    scores = jaxppo.evaluate(counter, env, episodes=21)
    assert scores.returns.tolist() == [8] * 21
    assert (scores.mean_return, scores.mean_length, scores.finished.all()) == (8, 4, True)
    cut = jaxppo.evaluate(counter, env, episodes=2, max_steps=3)
    assert (cut.returns.tolist(), cut.finished.any()) == ([6, 6], False)


def test_short_episodes_are_not_over_counted(counter):
    envs = gymnasium.vector.SyncVectorEnv([lambda: HostCounter(1), lambda: HostCounter(9)])
    assert jaxppo.evaluate(counter, envs, episodes=4).mean_return == 5


def test_evaluate_refuses_another_envs_spaces(pendulum):
    with pytest.raises(ValueError, match="observation_space"):
        jaxppo.evaluate(pendulum.agent, "CartPole-v1")


def test_evaluate_compares_every_entry_of_a_long_space():
    ours, theirs = (spaces.MultiDiscrete([2] * 500 + [n] + [2] * 500) for n in (2, 3))
    agent = untrained(ours, spaces.Discrete(2), network=MLP(()))
    with pytest.raises(ValueError, match="The agent's observation_space is"):
        jaxppo.evaluate(agent, host(theirs, spaces.Discrete(2)), 1)


def test_load_names_what_is_wrong(pendulum):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jaxppo.load("mistyped")
    assert not Path("mistyped").exists()
    shutil.copytree(pendulum.run_dir, "moved")
    shutil.rmtree("moved/checkpoints/latest/4/weights")
    with pytest.raises(OSError, match="damaged"):
        jaxppo.load("moved")
    record = json.loads(Path("moved/run.json").read_text())
    Path("moved/run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        jaxppo.load("moved")


def untrained(observations, actions, env=None, **settings):
    policy = ActorCritic(observations, actions, **settings)
    shapes, random = jax.eval_shape(policy.init, jax.random.key(0)), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: random.random(x.shape, "f"), shapes)
    return jaxppo.Agent(policy, Weights(variables.params, variables.stats, Moments.empty()), env)


def test_the_pure_form_acts_alike_and_has_the_right_slopes(pendulum):
    agent, observations = pendulum.agent, np.float32([[0.6, 0.8, 1], [1, 0, -2]])

    def torque(params, observation):
        return agent.apply(params, observation)[0][0]

    both = jax.jit(jax.vmap(jax.value_and_grad(torque, (0, 1)), (None, 0)))
    torques, (by_params, by_observation) = both(agent.params, observations)
    np.testing.assert_allclose(torques, agent.act(observations)[:, 0], atol=1e-6)
    nudge = np.float32([0, 0, 0.01])
    slope = (agent.act(observations + nudge) - agent.act(observations - nudge))[:, 0] / 0.02
    np.testing.assert_allclose(by_observation[:, 2], slope, rtol=0.01)
    np.testing.assert_allclose(by_params["actor"]["head"]["bias"], 2)  # Torques span -2 to 2.
    with pytest.raises(TypeError, match=r"agent\.apply\(agent\.params"):
        jax.jit(agent.act)(observations)


def test_the_pure_form_remembers_samples_and_obeys_masks():
    seen = spaces.Dict({"a": box(2), "secret": box(1)})
    agent = untrained(seen, spaces.Discrete(3), network=GRU(4), critic_only_keys=["secret"])
    observation = {"a": np.float32([0.5, -1])}

    @jax.jit
    @jax.vmap
    def twice(key):
        memory = agent.apply(agent.params, observation)[1]
        return agent.apply(agent.params, observation, memory, action_mask=[1, 0, 1], key=key)

    actions, memory = twice(jax.random.split(jax.random.key(0), 50))
    assert set(actions.tolist()) == {0, 2}
    expected = agent.step(observation, agent.step(observation)[1])[1]
    assert_trees_close(jax.tree.map(lambda x: x[0], memory), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"2 observations, but action_mask is \(3,\)"):
        agent.apply(agent.params, {"a": np.zeros((2, 2))}, action_mask=[1, 0, 1])


@pytest.mark.parametrize("network", [MLP((4,)), GRU(4, Normed()), Flat])
def test_a_copy_acts_alike_whatever_its_env(network):
    agent = untrained(box(2), box(1, limit=np.inf), lambda: "not picklable", network=network)
    expected = agent.step([0.5, -1])
    for twin in (pickle.loads(pickle.dumps(agent)), copy.deepcopy(agent)):
        assert_trees_close(twin.step([0.5, -1]), expected)
        assert twin.step([0, 0], None, False)[0] != agent.step([0, 0], None, False)[0]


def test_an_agent_reaches_a_process_that_lacks_its_env(counter):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).value([1]))"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(counter))
    assert float(printed) == pytest.approx(counter.value([1]))
    assert copy.deepcopy(counter)._env == Counter()
