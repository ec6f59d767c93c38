import dataclasses
import json
import os
import signal
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostCounter
from probes import Sign, assert_same_run, assert_trees_close, box, differ, tiny

import jaxppo
from jaxppo import Imitation, distributions, networks
from jaxppo._env_task.imitation import expert
from jaxppo._env_task.imitation.cloning import cloning_loss
from jaxppo.envs import Step, open_env
from jaxppo.losses import Term
from jaxppo.rollout import SteppedJaxEnvs
from jaxppo.run.bookkeeping import Run

QUICK = {"epochs": 20, "batch_size": 32, "learning_rate": 0.03}
SIGNS = np.array([[-1.0], [1.0]] * 50)


def imitate(env, imitation, **fields):
    result = jaxppo.train(tiny(env=env, imitation=imitation, total_steps=64, **fields))
    return jaxppo.load(result.run_dir, "imitation"), result


@dataclasses.dataclass(frozen=True)
class Acts(Sign):
    action_space: spaces.Space = None

    def step(self, state, action, key):
        return Step(state, state, 0.0, True, False)


@pytest.mark.parametrize(
    ("space", "answers", "fields"),
    [
        (spaces.Discrete(3, start=-1), [1, -1], {}),
        (spaces.MultiDiscrete([2, 4], start=[5, 0]), [[6, 3], [5, 1]], {}),
        (spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 0]], {}),
        (spaces.Box(0, 10, (2,)), [[2.0, 9.0], [7.0, 4.0]], {}),
        (spaces.Box(0, 10, (1,)), [[2.0], [7.0]], {"squash_actions": True}),
    ],
)
def test_arrays_are_imitated_for_every_action_space(space, answers, fields):
    imitation = Imitation(observations=SIGNS, actions=answers * 50, **QUICK)
    config = tiny(env=Acts(action_space=space), imitation=imitation, **fields)
    with config.build() as task:
        agent = task.agent(task.init(jax.random.key(0)))
    np.testing.assert_allclose(agent.act(SIGNS[:2]), answers, atol=0.2)
    assert (agent.params["actor"]["head"].get("log_std", np.zeros(1)) == 0).all()


def test_warm_up_leaves_the_imitated_actor_alone_and_a_resumed_run_keeps_its_reference():
    calls = []

    def balance(observation):
        calls.append(observation.shape)
        return int(observation[2] + 0.5 * observation[3] > 0)

    imitation = Imitation(expert=balance, steps=1000, kl_coef=0.5, **QUICK)
    config = tiny(imitation=imitation, critic_warmup=2, devices=2, learning_rate=0.01)
    whole = jaxppo.train(config)
    assert set(calls) == {(4,)}
    imitated = jaxppo.load(whole.run_dir, "imitation")
    assert jaxppo.evaluate(imitated, "CartPole-v1").mean_return > 300
    assert whole.history["imitation/loss"][0] < 0.5
    assert (whole.history["loss/reference"][:2] < 1e-6).all()
    assert whole.history["loss/reference"][3] > 1e-6

    config = config.replace(run_dir="run")
    warm = jaxppo.train(config.replace(callbacks=[lambda now: now.iteration == 2])).agent
    assert_trees_close(warm.params["actor"], imitated.params["actor"])
    assert_trees_close(warm._weights.stats, imitated._weights.stats)
    assert differ(warm.params["critic"], imitated.params["critic"])
    calls.clear()
    assert_trees_close(jaxppo.train(config).agent.params, whole.agent.params)
    assert not calls


class Recall(gymnasium.Env):
    """Shows a sign, then two blanks."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign], np.float32), {}

    def step(self, action):
        self.time += 1
        reward = float(self.time == 3 and (action == 1) == (self.sign > 0))
        return np.zeros(1, np.float32), reward, self.time == 3, False, {}


def test_a_recurrent_network_imitates_arrays_and_then_teaches_another():
    imitation = Imitation(
        observations=[[x] for sign in SIGNS[:, 0] for x in (sign, 0, 0)],
        actions=np.repeat(SIGNS > 0, 3),
        episode_ends=[0, 0, 1] * 100,
        **QUICK,
    )
    network = networks.GRU(8, networks.MLP((8,)))
    teacher, _ = imitate(Recall, imitation, network=network)
    taught = Imitation(expert=teacher, steps=301, kl_coef=1.0, **QUICK)
    result = jaxppo.train(tiny(env=Recall, imitation=taught, network=network, critic_warmup=4))
    assert jaxppo.evaluate(result.agent, Recall, 20).mean_return == 1
    # Rollouts of 16 steps cut episodes of 3, so this needs the reference's own memory.
    assert (result.history["loss/reference"] < 1e-6).all()


def test_steps_spent_on_resets_are_not_demonstrations():
    class Batched:
        def act(self, observations):
            return observations[:, 0] == 2

    vector = gymnasium.vector.SyncVectorEnv([HostCounter] * 2)
    with jaxppo.envs._open.open_env(vector, 2) as envs:
        shown = expert.record(Batched(), envs, 9, jax.random.key(0))
    assert shown.observation[:, 0].tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 0]
    assert shown.action.tolist() == [0, 0, 1, 0, 0, 0, 0, 1, 0]
    assert shown.ended.tolist() == [0, 0, 1, 0, 1, 0, 0, 1, 1]


def test_bits_that_are_on_weigh_more():
    bits, action = distributions.Bernoulli(jnp.zeros(3)), jnp.array([True, False, False])
    loss = cloning_loss(bits, action, 5.0, 0.0)
    assert loss == pytest.approx(7 * np.log(2))


def test_bits_that_are_off_are_fitted_to_their_target_unless_they_are_forbidden():
    chances, mask = jnp.array([0.8, 0.3, 0.3]), jnp.array([True, True, False])
    bits = distributions.Bernoulli(jnp.log(chances / (1 - chances)), mask)
    loss = cloning_loss(bits, jnp.array([True, False, False]), 1.0, 0.0, off_target=0.1)
    assert loss == pytest.approx(-np.log(0.8) - 0.1 * np.log(0.3) - 0.9 * np.log(0.7))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"actions": None}, "both observations and actions"),
        ({"expert": abs}, "both an expert and observations"),
        ({"actions": [0] * 99}, "99 actions, but 100 observations"),
        ({"actions": [0] * 99 + [2]}, r"2 at index 99, outside Discrete\(2\)"),
        ({"actions": [0.5] * 100}, "0.5 at index 0"),
        ({"actions": np.zeros((100, 2))}, r"shape \(100, 2\), but Discrete\(2\) needs \(steps\)"),
        ({"actions": []}, "actions is empty"),
        ({"observations": SIGNS * np.nan}, r"observations holds \[nan\] at index 0"),
        ({"observations": np.zeros((100, 3))}, r"observations has the shape \(100, 3\)"),
        ({"observations": "demos.npy"}, "not an array of numbers"),
        ({"on_weight": 5}, "not MultiBinary"),
        ({"action_masks": [[0, 1]] * 100}, "100.00% of the demonstrated actions"),
        (
            {"observations": None, "actions": None, "expert": lambda _: 7},
            "expert's actions holds 7",
        ),
        ({"observations": None, "actions": None, "expert": "runs/a"}, "jaxppo.load"),
    ],
)
def test_bad_demonstrations_are_refused_and_leave_no_files(fields, message):
    with pytest.raises(ValueError, match=message):
        imitate(Sign(), Imitation(**{"observations": SIGNS, "actions": [0] * 100} | fields))
    assert not os.listdir()


def test_imitation_is_logged_and_resumes_where_it_stopped(monkeypatch):
    imitation = Imitation(observations=SIGNS, actions=[0, 1] * 50, epochs=4, batch_size=32)
    config = tiny(env=Sign(), imitation=imitation, total_steps=64, checkpoint_every=1)
    whole, record = jaxppo.train(config), Run.record

    def interrupt(run, *arguments):
        if run.counts.iteration == 1:
            signal.raise_signal(signal.SIGINT)
        return record(run, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "record", interrupt)
        jaxppo.train(config.replace(run_dir="run"))
    log = Path("run/imitation/metrics.jsonl")
    before = log.read_text()
    assert len(before.splitlines()) == 2
    assert_same_run(jaxppo.train(config.replace(run_dir="run")), whole, 0)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert log.read_text().startswith(before)
    assert [row["steps"] for row in rows] == [100, 200, 300, 400]
    assert rows[-1]["loss/imitation"] == whole.history["imitation/loss"][0]


def test_imitation_alone_is_a_run_like_any_other():
    imitation = Imitation(expert=lambda x: int(x[0] > 0), steps=200, **QUICK)
    config = tiny(env=Sign(), imitation=imitation, total_steps=0, eval_every=10, run_dir="run")
    assert jaxppo.train(config.replace(callbacks=[lambda x: x.iteration == 3])).steps == 600
    result = jaxppo.train(config)
    assert (result.iterations, result.steps) == (20, 4000)
    assert result.history["eval/return"][-1] == 1
    assert "policy/kl" not in result.history
    before_ppo, _ = imitate(Sign(), imitation)
    for checkpoint in ("latest", "imitation"):
        assert_trees_close(jaxppo.load("run", checkpoint).params, before_ppo.params)
    with pytest.raises(ValueError, match=r"imitation alone.*init_from"):
        jaxppo.train(config.replace(total_steps=64))


def test_a_mended_run_starts_where_a_faulty_one_only_imitated():
    imitation = Imitation(observations=SIGNS, actions=[0, 1] * 50, epochs=1)
    config = tiny(env=Sign(), imitation=imitation, total_steps=64, run_dir="run")
    with pytest.raises(AttributeError):
        jaxppo.train(config.replace(loss_terms={"typo": Term(lambda now, _: now.valeu)}))
    with pytest.warns(jaxppo.TrainingWarning, match="holds only the pretraining"):
        assert jaxppo.train(config).iterations == 1
    assert Path("run/imitation.kept-1/metrics.jsonl").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_expert_may_see_its_own_env(workers):
    def knows_the_state(observation, env):
        assert np.allclose(env.unwrapped.state, observation)
        return int(env.unwrapped.state[2] > 0)

    with open_env("gymnasium:CartPole-v1", 4, workers) as envs:
        shown = expert.record(knows_the_state, envs, 64, jax.random.key(0))
    np.testing.assert_array_equal(shown.action, shown.observation[:, 2] > 0)


def test_an_expert_may_see_a_jax_envs_state():
    shown = expert.record(
        lambda _, state: int(state[0] > 0), SteppedJaxEnvs(Sign(), 16), 32, jax.random.key(0)
    )
    np.testing.assert_array_equal(shown.action, shown.observation[:, 0] > 0)
