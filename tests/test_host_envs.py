"""Nested actions and attributes, in every kind of batch of Gymnasium envs."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from host_envs import Workshop, wrapped_workshop

from jaxppo._python_envs import spaces
from jaxppo.envs import open_env

VECTORS = {
    "sync": lambda: SyncVectorEnv([wrapped_workshop] * 2),
    "async": lambda: AsyncVectorEnv([wrapped_workshop] * 2, context="spawn"),
}
ACTIONS = {
    "arm": (np.zeros((2, 2), np.float32), np.ones((2, 2), bool)),
    "dials": np.ones((2, 2), np.int32),
    "tool": np.array([1, 3], np.int32),
}


@pytest.fixture(scope="module", params=["list", "workers", *VECTORS])
def envs(request):
    with contextlib.ExitStack() as stack:
        env = wrapped_workshop
        if request.param in VECTORS:
            env = stack.enter_context(contextlib.closing(VECTORS[request.param]()))
        yield stack.enter_context(open_env(env, 2, workers=2 * (request.param == "workers")))


def rewards(envs):
    envs.reset([0, 1])
    return envs.step(spaces.as_actions(Workshop.action_space, ACTIONS))[1].reward.tolist()


def test_each_env_gets_its_own_nested_action(envs):
    envs.set("reward", 1.0)
    assert rewards(envs) == [1, 3]


def test_an_attribute_is_set_under_the_wrappers(envs):
    envs.set("reward", 2.0)
    assert envs.get("reward") == [2, 2]
    assert rewards(envs) == [2, 6]


def test_each_env_gets_a_whole_list_of_its_own(envs):
    envs.set("goals", [1, 2])
    assert envs.call("take_goal", plus=10) == [12, 12]
    assert envs.get("goals") == [[1], [1]]


def test_get_does_not_call(envs):
    envs.set("shape", abs)
    assert envs.get("shape") == [abs, abs]


def test_a_wrong_name_is_refused_and_the_envs_go_on(envs):
    for reach in (envs.get, envs.call, lambda name: envs.set(name, 1)):
        with pytest.raises(AttributeError, match=r"has 'rewrd'\. Did you mean 'reward'"):
            reach("rewrd")
    with pytest.raises(ValueError, match="the rollout would not know"):
        envs.call("reset")
    assert envs.get("length") == [3, 3]


@pytest.mark.parametrize("envs", ["workers"], indirect=True)
def test_workers_outlive_errors(envs):
    with pytest.raises(KeyError, match="no such part"):
        envs.call("fail")
    with pytest.raises(TypeError, match="'stream' gave cannot leave its worker"):
        envs.call("stream")
    with pytest.raises(TypeError, match="'shape' is given cannot go to workers"):
        envs.set("shape", (x for x in ()))
    with pytest.raises(TypeError, match="'length' is not a method"):
        envs.call("length")
    envs.set("shape", lambda x: x + 1)
    assert envs.call("shape", 1) == [2, 2]


def test_a_native_vector_env_has_no_envs_to_reach():
    with (
        open_env(gymnasium.make_vec("CartPole-v1", 2), 2) as envs,
        pytest.raises(TypeError, match="'gravity' cannot be reached"),
    ):
        envs.set("gravity", 1.0)
