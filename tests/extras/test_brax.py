"""Only Playground's DeepMind Control tasks are used: the others download their robots."""

from unittest import mock

import brax.envs
import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground
import numpy as np
import pytest
from brax.envs.base import State, Wrapper
from mujoco import mjx
from mujoco_playground import registry, wrapper
from mujoco_playground._src.dm_control_suite.cartpole import Balance
from probes import first_rollout, tiny

import jaxppo
from jaxppo import rollout
from jaxppo._backends import backend
from jaxppo.envs import Brax


class Walk(brax.envs.Env):
    """Counts to 5 from a random start, and pays the count. It edits its dicts, as Brax's do."""

    action_size, observation_size, backend = 2, None, "none"

    def reset(self, rng):
        observation = {"count": jnp.zeros(1), "start": jax.random.uniform(rng, (1,))}
        return State(None, observation, 0.0, 0.0, {"half": 0}, {"rng": rng})

    def step(self, state, action):
        state.obs["count"] += 1
        state.metrics["half"] = 0.5
        count = state.obs["count"][0]
        return state.replace(reward=count, done=(count >= 5).astype(float))


def test_playgrounds_physics_and_time_limit_pass_through():
    raw = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 3})
    env, key = Brax(raw), jax.random.key(0)
    envs = jax.jit(lambda: rollout.reset(env, key, 1))()
    _, steps = rollout.scan(env, lambda *_: (jnp.ones((1, 1)), None), envs, key, 6)
    assert steps.truncated[0].tolist() == [False, False, True] * 2
    assert not steps.terminated.any()
    assert (steps.observation[0, 0] != steps.observation[0, 3]).any()
    state, step = jax.tree.map(lambda x: x[0], envs.state.inner), jax.jit(raw.step)
    for time in range(3):
        state = step(state, jnp.ones(1))
        np.testing.assert_allclose(steps.next_observation[0, time], state.obs, atol=1e-5)
        np.testing.assert_allclose(steps.reward[0, time], state.reward, atol=1e-5)


def test_brax_wrappers_give_way_to_true_resets():
    env = brax.envs.training.wrap(Walk(), episode_length=4)
    rows, metrics, *_ = first_rollout(tiny(env=env))
    assert rows.truncated[0].tolist() == [False, False, False, True] * 4
    assert len(np.unique(rows.observation["start"])) == 16
    assert (metrics["episode/return"], metrics["episode/half"]) == (1 + 2 + 3 + 4, 2)
    with pytest.raises(ValueError, match="holds a AutoResetWrapper"):
        tiny(env=Wrapper(env))


def test_repeated_actions_earn_nothing_after_the_end():
    config = tiny(env=Brax(Walk(), action_repeat=2), critic_only_keys=("start",))
    result = jaxppo.train(config)
    assert (result.history["policy/initial_kl"] < 1e-8).all()
    scores = jaxppo.evaluate(jaxppo.load(result.run_dir), config.env, episodes=2)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([15, 15], [3, 3])


def test_one_of_braxs_own_envs_runs():
    # It has no physics: that of Brax 0.14 does not work with MuJoCo 4.
    env = brax.envs.create("fast", episode_length=2, batch_size=3)
    _, metrics, *_ = first_rollout(tiny(env=env))
    assert (metrics["episode/length"], metrics["episode/count"]) == (2, 32)


class Counter(Walk):
    def reset(self, rng):
        zero = jnp.float32(0)
        return mujoco_playground.State(zero, jnp.zeros(1), zero, zero, {}, {})

    def step(self, state, action):
        return state


class Levels(wrapper.Wrapper):
    """Pays a level that rises with each step, and is kept from episode to episode."""

    key = "AutoResetWrapper_preserve_info"

    def reset(self, rng):
        state = self.env.reset(rng)
        return state.replace(info=state.info | {self.key: jnp.float32(1), "lost": jnp.float32(0)})

    def step(self, state, action):
        level, lost = state.info[self.key], state.info["lost"]
        state = self.env.step(state, action)
        info = state.info | {self.key: level + 1, "lost": lost + 1}
        return state.replace(reward=level + lost / 10, info=info)


def test_a_curriculum_lasts_as_under_playgrounds_own_auto_reset():
    env = wrapper.wrap_for_brax_training(Levels(Counter()), episode_length=2, full_reset=True)
    ours = first_rollout(tiny(env=env))[0].reward[0, :6]
    state, step, theirs = env.reset(jax.random.PRNGKey(0)[None]), jax.jit(env.step), []
    for _ in range(6):
        state = step(state, jnp.zeros((1, 2)))
        theirs.append(state.reward[0])
    np.testing.assert_allclose(ours, theirs)
    np.testing.assert_allclose(ours, [1, 2.1, 3, 4.1, 5, 6.1])


@pytest.mark.four_cpus
def test_warps_data_is_reset_without_touching_the_contacts_of_all_envs():
    """It has no physics, since Warp is slow to compile that for a CPU."""
    model = mujoco.MjModel.from_xml_string(
        "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
    )
    blank = mjx.make_data(model, impl="warp", naconmax=5, njmax=3)

    class Counts(Walk):
        def reset(self, rng):
            return State(blank, jnp.zeros(1), 0.0, 0.0)

        def step(self, state, action):
            data = state.pipeline_state.replace(qpos=state.pipeline_state.qpos + 1)
            return state.replace(pipeline_state=data, reward=data.qpos[0])

    for platform in ("cpu", "gpu"):
        with backend.assume(platform):
            rows = first_rollout(tiny(env=Brax(Counts(), episode_length=3), stagger_steps=2))[0]
        assert rows.reward[::3, :5].tolist() == [[1, 1, 2, 3, 1], [1, 2, 1, 2, 3]]
    with pytest.raises(ValueError, match=r"under Warp.*devices=1"):
        jaxppo.train(tiny(env=Counts(), devices=2))
    members = jaxppo.sweep(
        tiny(env=Brax(Counts(), episode_length=3), total_steps=64), {"seed": [0, 1]}
    )
    assert [x.history["episode/return"][0] for x in members] == [1 + 2 + 3] * 2


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'CartpoleBalance'"):
        jaxppo.train(tiny(env="playground:Cartpole-Balance"))


def test_a_name_with_equal_kwargs_is_traced_once_for_all_runs():
    def trace(**kwargs):
        config = tiny(env="playground:CartpoleBalance", env_kwargs=kwargs)
        with mock.patch.object(Balance, "step", autospec=True, side_effect=Balance.step) as step:
            jaxppo.dry_run(config)
        with config.build() as task:
            return step.call_count, task.collector.env.episode_length

    counts = [trace(episode_length=length) for length in (7, 7, 8, 7)]
    assert counts == [(1, 7), (0, 7), (1, 8), (0, 7)]
