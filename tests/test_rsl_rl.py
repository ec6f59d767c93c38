"""rsl_rl's VecEnv, through a stand-in. tests/parity/test_rsl_rl.py has the real packages."""

import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from onnx_files import session_for
from PIL import Image, ImageSequence
from vec_envs import Reach, Resettable

import jaxppo
from jaxppo import networks
from jaxppo._backends import backend
from jaxppo._devices import shared_card
from jaxppo.envs import RslRl, _tensors

THREE = "policy", "critic", "index"


def config_for(env, **fields):
    usual = {"rollout_steps": 8, "total_steps": 128, "network": networks.MLP((16,)), "devices": 1}
    return jaxppo.Config(env=env, **usual | {"quiet": True} | fields)


def rollouts(env, count=2, **fields):
    """Returns the policy, the variables, the rollouts joined in time, and each one's metrics."""
    with config_for(env, **fields).build() as task:
        state, parts, metrics = task.init(jax.random.key(0)), [], []
        for _ in range(count):
            state, rollout, row = task.collect(state)
            parts.append(rollout.replace(context=None))
            metrics.append(row)
    joined = jax.tree.map(lambda *xs: np.concatenate(xs, 1), *parts)
    return task.policy, state.learner.variables(None), joined, metrics


def history_of(env):
    return [np.stack(x, 1) for x in zip(*env._history, strict=True)]


@pytest.fixture
def off_the_host(monkeypatch):
    """Takes a card's way, in which JAX itself reads and gives the tensors."""
    start = _tensors.Tensors.__init__

    def init(self, example):
        start(self, example)
        self.on_host = False

    monkeypatch.setattr(_tensors.Tensors, "__init__", init)


@pytest.mark.parametrize("way", ["host", "device", "beside a card", "all devices"])
def test_a_rollout_is_what_the_env_saw_although_it_writes_over_all(way, request):
    if way == "device":
        request.getfixturevalue("off_the_host")
    env, devices = Reach(fall=4), None if way == "all devices" else 1
    with backend.assume("gpu" if way == "beside a card" else backend.platform()):
        *_, rollout, metrics = rollouts(env, initial_log_std=1.0, devices=devices)
    states, actions, rewards = history_of(env)
    np.testing.assert_array_equal(rollout.observation["policy"], states[..., :1])
    np.testing.assert_array_equal(rollout.observation["critic"], states[..., :2])
    np.testing.assert_array_equal(rollout.action, actions)
    np.testing.assert_array_equal(rollout.reward, rewards)
    assert abs(actions).max() > 3
    steps = np.arange(1, 17)
    assert (rollout.truncated[::2] == (steps % 6 == 0)).all() and not rollout.truncated[1::2].any()
    assert (rollout.terminated[1::2] == (steps % 4 == 0)).all()
    assert not rollout.terminated[::2].any()
    ended = [*rewards[::2, 6:12].sum(1), *rewards[1::2, 8:].reshape(-1, 4).sum(1)]
    assert metrics[1]["episode/count"] == len(ended)
    assert metrics[1]["episode/return"] == pytest.approx(np.mean(ended), 1e-5)
    logged = {name: x for name, x in metrics[1].items() if name.startswith("env/")}
    each = rewards[:, 8:].mean()
    assert logged == pytest.approx({"env/count": 12.5, "env/level": 2, "env/Reward/each": each})


@pytest.mark.parametrize("final", [False, True])
def test_a_time_out_bootstraps_from_the_last_observation_or_else_the_one_before(final):
    policy, variables, rollout, _ = rollouts(Reach(fall=4, final=final))
    last = jax.tree.map(lambda x: x[rollout.truncated], rollout.next_observation)
    assert (last["critic"][:, 1] == 5 + final).all()
    expected = policy.decide(variables, last).value if final else rollout.value[rollout.truncated]
    np.testing.assert_allclose(rollout.next_value[rollout.truncated], expected, atol=1e-5)
    assert not rollout.next_value[rollout.terminated].any()
    going = ~(rollout.terminated | rollout.truncated)[:, :-1]
    following = rollout.value[:, 1:][going]
    np.testing.assert_allclose(rollout.next_value[:, :-1][going], following, atol=1e-5)


def test_a_memory_is_cleared_where_the_learner_clears_it():
    config = config_for(Reach(fall=4), network=networks.GRU(8), total_steps=256, learning_rate=0.01)
    assert jaxppo.train(config).history["policy/initial_kl"].max() < 1e-8


def test_it_learns_resumes_evaluates_and_exports_the_actor_alone():
    fields = {"learning_rate": 0.01, "gamma": 0.0, "run_dir": "run", "eval_every": 20}
    config = config_for(Reach(32), total_steps=2560, eval_env=lambda: Resettable(4), **fields)
    jaxppo.train(config)
    with warnings.catch_warnings(action="error"):
        history = jaxppo.train(config.replace(env=Reach(32), total_steps=7680)).history
    assert len(history["episode/return"]) == 30 and history["eval/return"][-1] > -0.2
    with pytest.raises(ValueError, match=r"env\.fall was null, and is now 3"):
        jaxppo.train(config.replace(env=Reach(32, fall=3), total_steps=9999))
    agent, goals = jaxppo.load("run"), np.float32([[-0.5], [0.5]])
    session = session_for(jaxppo.export_onnx(agent, "policy.onnx"))
    (actions,) = session.run(None, {"observation.policy": goals})
    np.testing.assert_allclose(actions, agent.act({"policy": goals}), atol=1e-5)
    np.testing.assert_allclose(actions, goals, atol=0.2)


@pytest.mark.parametrize("devices", [1, None])
def test_a_curriculum_that_follows_the_step_count_goes_on_after_a_resume(devices):
    class Counting(Reach):
        def step(self, actions):
            self.unwrapped.common_step_counter += 1
            return *super().step(actions)[:3], {"log": vars(self.unwrapped)}

    for total_steps in (128, 256):
        env = Counting()
        env.unwrapped = types.SimpleNamespace(common_step_counter=100)
        config = config_for(env, total_steps=total_steps, run_dir="run", devices=devices)
        history = jaxppo.train(config).history
    assert history["env/common_step_counter"].tolist() == [104.5, 112.5, 120.5, 128.5]


@pytest.fixture(scope="module")
def agent():
    with config_for(Reach()).build() as task:
        return task.agent(task.init(jax.random.key(0)))


def test_a_new_critic_is_quieter_than_a_step_of_reward(agent):
    random = np.random.default_rng(0)
    groups = {"policy": random.normal(size=(64, 1)), "critic": random.normal(size=(64, 2))}
    assert 0 < abs(agent.value(groups)).max() < 0.05


def test_a_video_has_the_simulators_own_pictures(agent):
    class Drawn(Resettable):
        render_mode = "rgb_array"

        def render(self):
            return np.full((16, 16, 3), 40 * self.episode_length_buf[0], np.uint8)

    jaxppo.record_video(agent, Drawn(1, THREE), "video.gif")
    with Image.open("video.gif") as video:
        shades = [x.convert("L").getpixel((0, 0)) for x in ImageSequence.Iterator(video)]
    np.testing.assert_allclose(shades, 40 * np.arange(6), atol=8)


def test_evaluation_counts_only_whole_episodes_of_an_env_that_cannot_be_reset(agent):
    env = Reach(4, THREE)
    env.episode_length_buf[:] = [0, 5, 2, 0]
    scores = jaxppo.evaluate(agent, env, 4)
    rewards = history_of(env)[2]
    expected = [rewards[row, first : first + 6].sum() for row, first in enumerate([0, 1, 4, 0])]
    np.testing.assert_allclose(scores.returns, expected, rtol=1e-5)
    assert (scores.lengths == 6).all() and not env._closed


def test_evaluation_follows_its_seed_and_leaves_the_global_generators_alone(agent):
    class Global(Resettable):
        def seed(self, seed):
            np.random.seed(seed)
            self._random = np.random

    made, before = [], np.random.get_state()[1].copy()

    def make():
        made.append(Global())
        return made[-1]

    first, again, other = (jaxppo.evaluate(agent, make, seed=x).mean_return for x in (1, 1, 2))
    assert first == again != other and all(env._closed for env in made)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize(
    ("env", "fields", "actor", "critic"),
    [
        (Reach(groups=["state"]), {}, {"state"}, set()),
        (Reach(groups=["actor", "critic"]), {}, {"actor"}, {"critic"}),
        (Reach(groups=THREE), {"critic_only_keys": ("index",)}, {"policy"}, {"critic", "index"}),
        (
            RslRl(Reach(groups=THREE), {"actor": ["index", "policy"]}),
            {},
            {"index", "policy"},
            set(),
        ),
        (RslRl(Reach(groups="abc"), {"policy": ["b"], "critic": ["a", "b"]}), {}, {"b"}, {"a"}),
    ],
)
def test_which_groups_the_actor_sees(env, fields, actor, critic):
    with config_for(env, **fields).build() as task:
        assert set(task.policy.settings["critic_only_keys"]) == critic
        assert set(task.policy.observation_space) == actor | critic


def test_nested_groups_and_pixels_keep_their_shapes_and_types():
    class Camera(Reach):
        def _groups(self, state):
            pixels = np.tile(state[:, 1, None, None, None], (1, 5, 5, 3)).astype(np.uint8)
            return {"policy": {"camera": pixels, "goal": state[:, 0].astype(np.float64)}}

    env = Camera()
    seen, states = rollouts(env, 1)[2].observation["policy"], history_of(env)[0]
    assert (seen["camera"].dtype, seen["camera"].shape) == (np.uint8, (8, 8, 5, 5, 3))
    np.testing.assert_array_equal(seen["camera"][..., 4, 4, 2], states[..., 1])
    np.testing.assert_array_equal(seen["goal"], states[..., 0])


def test_staggering_moves_the_envs_clocks_and_logs_only_whole_episodes():
    *_, rollout, metrics = rollouts(Reach(limit=8), stagger_steps=1000)
    assert sorted(rollout.truncated.argmax(1)) == list(range(8))
    assert [(x["episode/count"], x["episode/length"]) for x in metrics] == [(1, 8), (8, 8)]


def test_a_callback_reaches_the_env():
    def harder(progress):
        progress.envs.set("fall", progress.envs.get("max_episode_length")[0] - 4)

    lengths = jaxppo.train(config_for(Reach(), callbacks=[harder], total_steps=192)).history
    assert lengths["episode/length"][0] == 6 and lengths["episode/length"][2] < 4


def test_training_starts_new_episodes_after_an_evaluation_in_its_own_simulator(agent):
    env = Resettable()
    with config_for(env).build() as task:
        state, *_ = task.collect(task.init(jax.random.key(0)))
        jaxppo.evaluate(agent, RslRl(env), 1, max_steps=3)
        env._history.clear()
        with pytest.warns(UserWarning, match="an evaluation has played in the training simulator"):
            _, rollout, metrics = task.collect(state)
    np.testing.assert_array_equal(rollout.observation["critic"], history_of(env)[0][..., :2])
    assert metrics["episode/length"] == 6


def test_a_row_that_is_not_finite_is_left_out_and_located():
    class Exploding(Reach):
        def _draw(self):
            super()._draw()
            self._state[3, 0] = np.nan if self._count == 2 else self._state[3, 0]

    env = Exploding()
    with pytest.warns(UserWarning, match=r"observation.* was NaN .* in env 3, at step 2 of iter"):
        result = jaxppo.train(config_for(env))
    assert result.history["update/gradient_steps"].all() and np.isfinite(history_of(env)[1]).all()


def broken(**methods):
    return type("Broken", (Reach,), methods)()


def with_step(change):
    return broken(step=lambda self, actions: change(*Reach.step(self, actions)))


@pytest.mark.parametrize(
    ("env", "fields", "message"),
    [
        (Reach(groups=THREE), {}, r"\['critic', 'index', 'policy'\]. Say which.*envs.RslRl"),
        (Reach(groups=["state", "privileged_state"]), {}, "Say which of them"),
        (RslRl(Reach(), {"actor": ["polcy"]}), {}, r"\['polcy'\], but Reach has the groups"),
        (Reach(), {"shared_trunk": True}, r"the actor would see \['critic'\]"),
        (Reach(), {"num_envs": 4}, "the vector env has 8"),
        (lambda: Reach(4), {}, "Set num_envs to 4"),
        (RslRl(same := Reach()), {"eval_every": 1, "eval_env": same}, "an eval_env of its own"),
        (Reach(), {"async_rollouts": True}, "async_rollouts is True, but would have no effect"),
        (Reach(), {"workers": 2}, "does not run in workers"),
        (broken(get_observations=lambda _: (np.zeros((8, 1)), {})), {}, "gave a tuple.*rsl_rl 3"),
        (with_step(lambda *x: (*x, {})), {}, "In the env Broken, step must return"),
        (with_step(lambda o, r, d, e: (o, r[:4], d, e)), {}, r"the reward has the shape \(4,\)"),
        (with_step(lambda o, r, d, e: ({}, r, d, e)), {}, "the observation lacks 'critic'"),
        (types.SimpleNamespace(unwrapped=Reach()), {}, "RslRlVecEnvWrapper"),
    ],
)
def test_what_cannot_work_is_refused_by_its_cause(env, fields, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.train(config_for(env, **fields))


def test_a_policy_of_your_own_may_not_show_the_actor_the_critics_group():
    with config_for(Reach()).build() as task:
        own = networks.ActorCritic(task.policy.observation_space, task.policy.action_space)
        with pytest.raises(ValueError, match=r"actor would see \['critic'\]"):
            task.replace(policy=own)


def test_init_from_warns_if_the_actor_reads_another_group_of_the_same_size():
    def config(actor, critic, **fields):
        env = RslRl(Reach(groups=THREE), {"actor": [actor], "critic": [critic]})
        return config_for(env, total_steps=64, **fields)

    jaxppo.train(config("policy", "index", run_dir="first"))
    with pytest.warns(UserWarning, match=r"own groups were \['index'\], and are now \['policy'\]"):
        jaxppo.train(config("index", "policy", init_from="first"))


def test_each_member_of_a_sweep_needs_a_simulator_of_its_own():
    config, grid = config_for(Reach, run_dir="sweep"), {"seed": [0, 1]}
    with config.build() as task:
        for shared in (config.replace(env=RslRl(Reach())), task):
            with pytest.raises(ValueError, match="Members would share one VecEnv"):
                jaxppo.sweep(shared, grid)
    assert not Path("sweep").exists()
    for member in jaxppo.sweep(config, grid).members:
        assert member.history["env/count"].tolist() == [4.5, 12.5]


def test_obs_groups_must_list_the_actors():
    with pytest.raises(ValueError, match="must list the groups of the actor"):
        RslRl(Reach(), {"critic": ["critic"]})


SHARING = """
import os, jaxppo
from jax._src import xla_bridge

def make():
    from vec_envs import Reach
    assert not xla_bridge.backends_are_initialized()
    return Reach()

config = jaxppo.Config(env=make, callbacks=[lambda _: True], rollout_steps=8, quiet=True)
assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
start = xla_bridge._init_backend

def started(platform):
    print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), flush=True)
    os._exit(0)

xla_bridge._init_backend = started
jaxppo.train(config)
"""


def test_jax_starts_only_once_it_has_been_told_to_share_the_card():
    variables = {name: x for name, x in os.environ.items() if "_CLIENT_" not in name}
    tests = Path(__file__).parent
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (tests, tests.parent)))
    command = [sys.executable, "-c", SHARING]
    assert subprocess.check_output(command, env=variables, text=True) == "false\n"


def test_a_card_that_jax_has_taken_already_gets_a_warning(monkeypatch):
    def card(held):
        stats = {"pool_bytes": held, "bytes_limit": 6e10, "peak_bytes_in_use": 1e6}
        return types.SimpleNamespace(memory_stats=lambda: stats)

    for name in shared_card.SHARE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with warnings.catch_warnings(action="error"):
        shared_card.warn_if_taken(card(2e6))
    with pytest.warns(UserWarning, match=r"holds 60\.0 GB.*PREALLOCATE=false"):
        shared_card.warn_if_taken(card(6e10))
