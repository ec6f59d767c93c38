"""Ratios, masks and saturated bits, for each kind of policy and each kind of collector."""

import functools
import math
import warnings

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostMenu
from menu import Flat, Menu, Normed, host, vector
from probes import all_finite, box, first_rollout, tiny

import jaxppo
from jaxppo.envs import open_env
from jaxppo.networks import CNN, GRU, LSTM, MLP, MinGRU, _actions

PICTURE = spaces.Box(0, 255, (5, 5, 1), np.uint8)
SMALL = MLP((8,))
PAIRS = {
    "compiled-gru": lambda actions: (Menu(box(3), actions, True), GRU(8, SMALL)),
    "compiled-cnn": lambda actions: (Menu(PICTURE, actions, True), CNN((8,))),
    "list-lstm": lambda actions: (host(box(3), actions, "method"), LSTM(8, SMALL)),
    "workers-nnx": lambda actions: (host(box(3), actions, "info"), Flat),
    "next-step-mingru": lambda actions: (
        vector("NextStep", box(3), actions, "info"),
        MinGRU(8, SMALL),
    ),
    "same-step-linen": lambda actions: (vector("SameStep", box(3), actions, "method"), Normed()),
    "disabled-mlp": lambda actions: (vector("Disabled", box(3), actions, "info"), SMALL),
}


@pytest.fixture
def start_with(monkeypatch):
    """Makes new policies start with the given logits, give or take their small random part."""

    def patch(logits):
        for head in (_actions._DiscreteHead, _actions._MultiBinaryHead):
            monkeypatch.setattr(head, "init", lambda _: {"bias": np.float32(logits)})

    return patch


def second_rollout(pair, actions):
    """Returns rows that start in the middle of an episode, and a scorer of them."""
    env, network = PAIRS[pair](actions)
    workers = 2 * pair.startswith("workers")
    config = tiny(env=env, network=network, rollout_steps=5, workers=workers, entropy_coef=0.1)
    with config.build() as task:
        key, collector = jax.random.key(0), task.collector
        variables = task.new_variables(key)
        collect = jax.jit(collector.collect) if collector.traceable else collector.collect
        state = jax.jit(collector.init)(variables, key)
        for seed in range(2):
            state, rows, _ = collect(variables, state, jax.random.key(seed))
    return jax.device_get(rows), task.learner, variables


@pytest.mark.parametrize("pair", PAIRS)
def test_a_masked_action_is_never_taken_however_likely(pair, start_with):
    start_with([100, 0, 0])
    rows, learner, variables = second_rollout(pair, spaces.Discrete(3))
    now = jax.device_get(jax.jit(learner.policy.evaluate)(variables, rows))
    assert rows.reward[rows.mask].all()  # The env pays for each legal action.
    np.testing.assert_allclose(now.log_prob[rows.mask], rows.log_prob[rows.mask], atol=1e-6)
    hidden = rows.mask & ~now.extras["distribution"].mask[..., 0]
    assert hidden.any()
    assert (rows.action[rows.mask] != 0).tolist() == hidden[rows.mask].tolist()
    np.testing.assert_allclose(now.entropy[hidden], math.log(2), atol=1e-3)
    if "cnn" in pair:
        assert rows.observation["seen"].dtype == np.uint8


@pytest.mark.parametrize("pair", PAIRS)
def test_209_saturated_bits_give_finite_gradients(pair, start_with):
    start_with(np.resize([100, -100], 209))
    rows, learner, variables = second_rollout(pair, spaces.MultiBinary(209))
    assert rows.reward[rows.mask].all()
    gradient = jax.jit(lambda rows: learner.gradient(variables, learner.prepare(rows)))
    assert gradient(rows)[1]["policy/kl"] < 1e-9
    opposite = rows.replace(action=~rows.action)
    shifted = [rows.replace(log_prob=rows.log_prob + sign * 209 * 0.5) for sign in (-1, 1)]
    assert all(all_finite(gradient(changed)) for changed in (opposite, *shifted))


def test_a_loaded_agent_obeys_masks(start_with):
    start_with([100, 0, 0])
    agent = jaxppo.load(jaxppo.train(tiny(env=host(box(3), spaces.Discrete(3), "info"))).run_dir)
    assert agent.act(np.zeros(3), action_mask=[1, 1, 1]) == 0
    assert agent.act(np.zeros(3), action_mask=[0, 1, 1]) != 0
    assert set(agent.act(np.zeros((200, 3)), False, [[0, 1, 1]] * 200, seed=0)) == {1, 2}
    for mask, message in (([0, 0, 0], "allows no action"), ([1, 1], "needs 3 entries")):
        with pytest.raises(ValueError, match=message):
            agent.act(np.zeros(3), action_mask=mask)
    with pytest.raises(ValueError, match="2 observations, but 3 action masks"):
        agent.act(np.zeros((2, 3)), action_mask=[0, 1, 1])


@pytest.mark.parametrize("masked", ["compiled", "key", "info", "method"])
def test_an_env_that_allows_no_action_is_a_clear_error(masked, monkeypatch):
    for module in ("menu", "host_envs"):
        monkeypatch.setattr(f"{module}.masks", lambda _: np.zeros((4, 3), np.int8))
    arguments = box(3), spaces.Discrete(3)
    config = tiny(env=Menu(*arguments, True) if masked == "compiled" else host(*arguments, masked))
    with pytest.raises(ValueError, match="allows no action"):
        jaxppo.train(config)


class Countdown(gymnasium.Env):
    """Shows its time, allows only the action of that number, and ends at time 2."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": np.arange(3) == 0}

    def step(self, action):
        self.time += 1
        return self.time, 0.0, self.time == 2, False, {"action_mask": np.arange(3) == self.time}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_whose_info_is_a_list_keeps_its_masks(mode):
    inner = gymnasium.vector.SyncVectorEnv([Countdown] * 2, autoreset_mode=mode)
    with open_env(gymnasium.wrappers.vector.DictInfoToList(inner), 2) as envs:
        views = [envs.reset([0, 1])]
        for time in range(2):
            view, outcome = envs.step(np.full(2, time))
            views.append(view)
    times = [0, 1, 2 if mode == "NextStep" else 0]
    assert [view.action_mask.argmax(1).tolist() for view in views] == [[x, x] for x in times]
    assert outcome.next_observation.tolist() == [2, 2]


def test_taxi_never_breaks_its_own_mask():
    name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
    rows, *_ = first_rollout(tiny(env=name))
    taxi = gymnasium.make(name).unwrapped
    steps = zip(rows.observation.ravel(), rows.action.ravel(), strict=True)
    assert all(taxi.action_mask(state)[action] for state, action in steps)


@pytest.mark.filterwarnings("ignore:.*every reward has been")
def test_an_agent_that_trained_with_masks_refuses_to_act_without_one():
    make = functools.partial(HostMenu, box(1), spaces.Discrete(3))
    config = tiny(env=functools.partial(make, "info"), run_dir="run")
    trained, finished = (jaxppo.train(config).agent for _ in range(2))
    for agent in (trained, finished, jaxppo.load("run")):
        with warnings.catch_warnings(action="error"):
            agent.act([0], action_mask=[1, 0, 1])
        for act in (agent.act, agent.step, functools.partial(agent.apply, agent.params)):
            with pytest.raises(ValueError, match="trained with action masks"):
                act([0])
    with pytest.raises(ValueError, match="Evaluate it in an env that gives masks"):
        jaxppo.evaluate(trained, make, 1)
