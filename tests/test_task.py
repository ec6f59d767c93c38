"""The public task: its pure functions, and `train` with parts replaced."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, assert_same_run, assert_trees_close, differ, tiny
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import distributions, networks
from jaxppo.losses import Term

KEY = jax.random.key(3)
pytestmark = pytest.mark.filterwarnings("ignore:.*every reward has been")


@pytest.mark.parametrize("kind", ["compiled", "host", "language"])
def test_a_plain_loop_of_iterate_is_train(kind, tmp_path):
    config = tiny(env="gymnasium:CartPole-v1" if kind == "host" else "CartPole-v1")
    if kind == "language":
        config = tiny_rlhf(write_model(tmp_path / "model", "llama", num_hidden_layers=1))
    config = config.replace(seed=3, devices=2)
    result = jaxppo.train(config)
    with config.build() as task:
        state = task.init(KEY)
        for expected in result.history["loss/total"]:
            state, metrics = task.iterate(state)
            assert metrics["loss/total"] == pytest.approx(expected, abs=1e-4)
        assert_trees_close(task.agent(state).params, result.agent.params, atol=1e-4)
        if kind == "host":
            with pytest.raises(TypeError, match="cannot run under jit"):
                jax.jit(task.iterate)(state)


@pytest.mark.four_cpus
def test_iterate_is_pure_whatever_devices_the_task_has():
    with tiny(devices=None).build() as task:

        def run(key):
            return jax.lax.scan(lambda x, _: task.iterate(x), task.init(key), length=2)[0]

        keys = jax.random.split(KEY, 4)
        alone, batched, spread = jax.jit(run)(keys[1]), jax.vmap(run)(keys), jax.pmap(run)(keys)
        with pytest.raises(ValueError, match="holds 4 runs"):
            task.agent(batched)
    for states in (batched, spread):
        assert_trees_close(jax.tree.map(lambda x: x[1], states.params), alone.params, atol=1e-5)


@pytest.mark.four_cpus
def test_devices_along_an_axis_take_the_step_of_all_their_rows():
    config = tiny(env="Pendulum-v1", optimizer=optax.sgd(0.1), minibatches=1, max_grad_norm=None)
    with config.build() as one, config.replace(num_envs=16).build() as whole:
        task = one.replace(learner=one.learner.replace(axis_name="device"))
        first = jax.pmap(task.init, "device")(jax.random.split(KEY, 4))
        _, rollouts, _ = jax.pmap(task.collect, "device")(first)
        after, _ = jax.pmap(task.iterate, "device")(first)
        rows = jax.tree.map(lambda x: np.concatenate(x), jax.device_get(rollouts))
        start = whole.init(jax.random.split(KEY, 4)[0])
        expected = jax.jit(whole.learn)(start, rows)[0].learner
    assert differ(rows.observation[:4], rows.observation[4:8])
    for part in ("params", "stats", "return_moments"):
        replicas = jax.device_get(getattr(after.learner, part))
        assert all((x == x[0]).all() for x in jax.tree.leaves(replicas))
        ours = jax.tree.map(lambda x: x[0], replicas)
        assert_trees_close(ours, getattr(expected, part), atol=1e-5, rtol=1e-4)


@dataclasses.dataclass(frozen=True)
class Doubling:
    inner: object

    @property
    def traceable(self):
        return self.inner.traceable

    def init(self, variables, key):
        return self.inner.init(variables, key), jnp.zeros(())

    def collect(self, variables, state, key):
        inner, rows, metrics = self.inner.collect(variables, state[0], key)
        rows = rows.replace(reward=2 * rows.reward)
        return (inner, state[1] + 1), rows, metrics | {"mine/rollouts": state[1] + 1}


@pytest.mark.parametrize("env", [Counter(), HostCounter])
def test_a_wrapped_collector_and_a_changed_learner_keep_logs_and_resumes(env):
    config = tiny(env=env, run_dir="run", normalize_rewards=False, devices=2)
    with config.build() as plain:
        terms = plain.learner.terms | {"reward": Term(lambda _, batch: batch.reward, 0.0)}
        learner = plain.learner.replace(terms=terms)
        task = plain.replace(collector=Doubling(plain.collector), learner=learner)
        jaxppo.train(task.replace(callbacks=[lambda now: now.iteration == 2]))
        history = jaxppo.train(task).history
    assert history["mine/rollouts"].tolist() == [1, 2, 3, 4]
    assert history["loss/reward"].tolist() == [2] * 4
    with pytest.raises(ValueError, match=r"other parts.*Doubling"):
        jaxppo.train(config)


class NeverLeft(networks.ActorCritic):
    def read_out(self, *inputs):
        decision = super().read_out(*inputs)
        logits = decision.distribution.logits
        return decision.replace(distribution=distributions.Categorical(logits.at[:, 0].set(-1e9)))


def test_another_policy_acts_learns_is_evaluated_swept_and_loaded():
    with tiny(eval_every=2, eval_episodes=2).build() as plain:
        spaces = plain.policy.observation_space, plain.policy.action_space
        policy = NeverLeft(*spaces, network=networks.MLP((5,)))
        task = plain.replace(policy=policy)
        result = jaxppo.train(task.replace(seed=1))
        members = jaxppo.sweep(task, {"seed": [0, 1], "learning_rate": [3e-4]})
        with pytest.raises(ValueError, match="epochs=3 needs another task"):
            jaxppo.sweep(task, {"epochs": [3]})
        with pytest.raises(ValueError, match="Replace the policy first"):
            plain.replace(collector=Doubling(plain.collector)).replace(policy=policy)
    assert_same_run(members[1], result)
    assert result.history["policy/entropy"].max() == 0
    assert result.agent.params["critic"]["head"]["bias"] > 0  # It starts at 0, and all steps pay.
    assert np.nanmax(result.history["eval/length"]) < 12
    with pytest.raises(ValueError, match=r"a NeverLeft.*policy=\.\.\."):
        jaxppo.load(result.run_dir)
    assert jaxppo.load(result.run_dir, policy=policy).act(np.zeros(4)) == 1


def test_one_task_on_a_python_env_trains_the_same_run_twice():
    with tiny(env="gymnasium:CartPole-v1", total_steps=128).build() as task:
        members = jaxppo.sweep(task, {"seed": [1, 0]})
        assert_same_run(jaxppo.train(task), members[1], 0)
        jaxppo.train(task.replace(callbacks=[lambda now: now.envs.set("gravity", 1.0)]))
        with pytest.raises(ValueError, match="Build the task again"):
            jaxppo.train(task)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"colector": None}, "Did you mean 'collector'"),
        ({"entropy_coef": 0.1}, "build another config"),
        ({"collector": abs}, "lacks traceable, init, collect"),
        ({"policy": networks.MLP()}, "policy is a MLP"),
    ],
)
def test_a_wrong_part_is_named(changes, message):
    with tiny().build() as task, pytest.raises(TypeError, match=message):
        task.replace(**changes)


def test_annealing_follows_the_iterations_and_stops_at_zero():
    with tiny(anneal_learning_rate=True, learning_rate=0.4, total_steps=128).build() as plain:
        task = plain.replace(learner=plain.learner.replace(epochs=5, learning_rate=0.2, clip=0.1))
        state = task.init(jax.random.PRNGKey(0))
        _, metrics = jax.lax.scan(lambda x, _: task.iterate(x), state, length=4)
    np.testing.assert_allclose(metrics["update/learning_rate"], [0.2, 0.1, 0, 0])
    assert state.coefficients["clip"] == np.float32(0.1)


def test_init_starts_python_envs_anew():
    with tiny(env="gymnasium:CartPole-v1").build() as task:
        first, second = (task.collect(task.init(KEY))[1].observation for _ in range(2))
    np.testing.assert_array_equal(first, second)
    with pytest.raises(AttributeError, match=r"with config.build\(\) as task"):
        tiny().build().init(KEY)


@dataclasses.dataclass(frozen=True)
class Scaling(Doubling):
    factor: float = 1.0


def test_a_resume_refuses_parts_with_other_settings():
    with tiny(run_dir="run", total_steps=64).build() as task:

        def train(factor, **fields):
            parts = {"collector": Scaling(task.collector, factor)}
            return jaxppo.train(task.replace(**parts, learner=task.learner.replace(**fields)))

        train(1.0)
        assert train(1.0, micro_batches=2).iterations == 1
        with pytest.raises(ValueError, match=r"task.collector.factor was 1.0, and is now -1.0"):
            train(-1.0)
        with pytest.raises(ValueError, match=r"task.learner.epochs was 2, and is now 3"):
            train(1.0, epochs=3)
