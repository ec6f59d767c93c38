"""A second run of the same shapes compiles nothing, and never gets another's program."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from probes import tiny
from rlhf_runs import tiny_rlhf
from stage_runs import tiny_stage
from tiny_models import write_model

import jaxppo
from jaxppo import envs, lm, losses, networks
from jaxppo._backends import backend
from jaxppo._devices.programs import Shared


@contextlib.contextmanager
def compilations():
    names = []

    def listen(name, _, **details):
        if name.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class Own(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(x)


class Paid(envs.CartPole):
    wage = np.ones(3000)

    def step(self, state, action, key):
        return super().step(state, action, key)._replace(reward=jnp.asarray(self.wage)[state.time])


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
@pytest.mark.parametrize("network", [networks.MLP((4,)), Own()])
def test_a_second_train_and_evaluate_compile_nothing(env, network):
    config = tiny(env=env, network=network, anneal_learning_rate=True)
    other = config.replace(seed=1, learning_rate=0.01, clip=0.1, total_steps=3 * config.total_steps)
    agent = jaxppo.train(config).agent
    jaxppo.evaluate(agent, env, 2)
    with compilations() as names:
        second = jaxppo.train(other)
        scores = jaxppo.evaluate(agent, env, 2, seed=5)
    assert names == []

    iterations = np.arange(second.iterations)
    rates = 0.01 * (1 - iterations / len(iterations))
    np.testing.assert_allclose(second.history["update/learning_rate"], rates, rtol=1e-5)
    if env == "CartPole-v1" and isinstance(network, networks.MLP):
        jax.clear_caches()
        with compilations() as names:
            jax.tree.map(
                np.testing.assert_array_equal, jaxppo.train(other).agent.params, second.agent.params
            )
            assert (
                jaxppo.evaluate(agent, env, 2, seed=5).returns.tolist() == scores.returns.tolist()
            )
        assert names


class Shifted(networks.ActorCritic):
    shift = 0

    def to_env(self, action):
        return action * 0 + self.shift


def test_a_new_agent_compiles_only_if_it_acts_otherwise():
    result = jaxppo.train(tiny(env="CartPole-v1", network=Own()))
    like, observation = result.agent.policy, np.zeros(4, np.float32)

    def loaded(shift):
        policy = Shifted(like.observation_space, like.action_space, **like.settings)
        policy.shift = shift
        return jaxppo.load(result.run_dir, policy=policy)

    first, same, other = map(loaded, (0, 0, 1))
    expected = first.act(observation), first.value(observation)
    with compilations() as names:
        assert (same.act(observation), same.value(observation)) == expected
        assert other.value(observation) == expected[1]
    assert names == []
    assert (other.act(observation), first.act(observation)) == (1, 0)


@pytest.mark.parametrize("kind", ["rlhf", "dpo"])
def test_a_second_run_of_a_language_model_compiles_nothing(kind, tmp_path):
    model = write_model(tmp_path / "model", "gpt2", n_layer=1)
    config = tiny_stage(kind, model) if kind == "dpo" else tiny_rlhf(model, lora=lm.LoRA(2))
    first = jaxppo.train(config.replace(run_dir="first"))
    with compilations() as names:
        second = jaxppo.train(config.replace(run_dir="second", learning_rate=0.0))
    assert names == []
    assert np.ptp(second.history["update/weight_norm"]) == 0
    assert np.ptp(first.history["update/weight_norm"]) > 0


def test_what_a_users_code_reads_may_change_between_runs(monkeypatch):
    env = Paid()
    for wage in (1.0, 2.0):
        monkeypatch.setattr(Paid, "wage", np.r_[np.full(600, wage), np.arange(2400)])
        result = jaxppo.train(tiny(env=env))
        assert result.history["rollout/reward_mean"][-1] == wage
        scores = jaxppo.evaluate(result.agent, env, 2)
        assert scores.mean_return == wage * scores.mean_length


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_run_traces_its_env_once(platform):
    calls = []

    class Large(envs.CartPole):
        def reset(self, key):
            calls.append("reset")
            state, observation = super().reset(key)
            return (state, jnp.zeros(100)), observation

        def step(self, state, action, key):
            calls.append("step")
            step = super().step(state[0], action, key)
            return step._replace(state=(step.state, state[1]))

    with backend.assume(platform):
        jaxppo.train(tiny(env=Large, eval_every=2, stagger_steps=3))
    assert calls == ["reset", "step"]


class Physics(NamedTuple):
    obs: jax.Array
    reward: float = 0.0
    done: float = 0.0


@pytest.mark.filterwarnings("ignore:Up to iteration")
def test_each_run_traces_a_brax_env_once_and_as_it_is_then():
    calls = []

    class Pays:
        action_size, wage = 1, 0.0

        def reset(self, key):
            calls.append("reset")
            return Physics(jnp.zeros(1))

        def step(self, state, action):
            calls.append("step")
            return Physics(state.obs, self.wage)

    env = envs.Brax(Pays(), episode_length=3)
    for env.env.wage in (1.0, 2.0):
        calls.clear()
        history = jaxppo.train(tiny(env=env, eval_every=4)).history
        assert history["rollout/reward_mean"][-1] == env.env.wage
        assert history["eval/return"][-1] == 3 * env.env.wage
        assert calls == ["reset", "step"]


def test_two_terms_that_differ_only_in_the_name_that_they_read():
    class Labelled(jaxppo.envs.CartPole):
        def step(self, state, action, key):
            return super().step(state, action, key)._replace(info={"a": 1.0, "b": 2.0})

    for name, number in {"a": 1, "b": 2}.items():
        term = losses.Term(lambda now, batch, name=name: batch.info[name])
        history = jaxppo.train(tiny(env=Labelled(), loss_terms={"x": term})).history
        assert history["loss/x"][-1] == number


def test_programs_that_read_other_arguments_are_not_confused():
    x, y = np.float32(1), np.float32(5)
    assert [Shared(f)(x, y) for f in (lambda a, b: 2 * a, lambda a, b: 2 * b)] == [2, 10]


def test_one_number_in_a_large_constant_counts():
    for last in (1, 2):
        table = np.r_[np.arange(100_000), last].astype(np.float32)
        assert Shared(lambda i, table=table: jnp.asarray(table)[i])(100_000) == last


def test_a_program_with_a_host_callback_is_its_own():
    heard = [], []
    for own in heard:
        jax.block_until_ready(Shared(functools.partial(jax.debug.callback, own.append))(1))
    jax.effects_barrier()
    assert heard == ([1], [1])


def test_a_result_has_its_callers_names():
    assert [Shared(lambda x, n=n: {n: x + 1})(1) for n in "ab"] == [{"a": 2}, {"b": 2}]


def test_jaxs_settings_count():
    with compilations() as names:
        for precision in ("default", "highest", "highest"):
            with jax.default_matmul_precision(precision):
                Shared(jnp.dot)(np.ones((3, 7)), np.ones((7, 3)))
    assert len(names) == 2


def test_a_patch_of_the_library_takes_effect(monkeypatch):
    jaxppo.train(tiny())
    monkeypatch.setattr(losses, "value_loss", lambda value, _: 0 * value + 7)
    assert jaxppo.train(tiny()).history["loss/value"][-1] == 7


def test_mutable_arrays_are_not_shared():
    refs = [jax.new_ref(jnp.float32(x)) for x in (1, 5)]
    assert [Shared(lambda x, ref=ref: x + ref[...])(0.0) for ref in refs] == [1, 5]
