import json

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper
from probes import first_rollout, tiny

import jaxppo
from jaxppo import cli, rollout
from jaxppo.envs import Gymnax
from jaxppo.networks import GRU, MLP

# MNISTBandit would download its images.
NAMES = [name for name in gymnax.registered_envs if not name.startswith("MNIST")]


@pytest.mark.parametrize("name", NAMES)
def test_every_env_fits_the_collector(name):
    with tiny(env=f"gymnax:{name}").build() as task:

        def collect(key):
            variables = task.new_variables(key)
            return task.collector.collect(variables, task.collector.init(variables, key), key)[1]

        assert jax.eval_shape(collect, jax.random.key(0)).reward.shape == (4, 16)


def test_a_time_limit_keeps_the_true_last_observation():
    env, params = gymnax.make("CartPole-v1")
    ours, key = Gymnax(env, params.replace(max_steps_in_episode=3)), jax.random.key(0)
    _, steps = rollout.scan(
        ours, lambda x, _: (jnp.ones(len(x), int), None), rollout.reset(ours, key, 1), key, 6
    )
    assert steps.truncated[0].tolist() == [False, False, True] * 2
    assert not steps.terminated.any()
    theirs = gymnasium.make("CartPole-v1").unwrapped
    for before, after in zip(steps.observation[0], steps.next_observation[0], strict=True):
        theirs.state = np.array(before)
        np.testing.assert_allclose(after, theirs.step(1)[0], atol=1e-5)
    assert (steps.observation[0, 0] != steps.observation[0, 3]).all()


def test_wrappers_apply():
    env = LogWrapper(FlattenObservationWrapper(gymnax.make("Breakout-MinAtar")[0]))
    rows, metrics, *_ = first_rollout(tiny(env=env))
    assert rows.observation.shape == (4, 16, 400)
    assert metrics["episode/length"] == metrics["episode/returned_episode_lengths"]


def test_other_params_are_another_run():
    env, params = gymnax.make("MemoryChain-bsuite")
    config = tiny(env=(env, params), network=GRU(8, MLP((8,))), run_dir="run")
    assert (jaxppo.train(config).history["policy/initial_kl"] < 1e-8).all()
    with pytest.raises(ValueError, match="other settings"):
        jaxppo.train(config.replace(env=(env, params.replace(memory_length=2))))


def test_a_run_by_name_is_scored_from_its_folder_alone(capsys):
    result = jaxppo.train(tiny(env="gymnax:Breakout-MinAtar"))
    assert (result.history["policy/initial_kl"] < 1e-8).all()
    assert cli.main(["eval", str(result.run_dir), "--episodes", "3", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 3


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'Breakout-MinAtar'"):
        jaxppo.train(tiny(env="gymnax:Breakout"))
