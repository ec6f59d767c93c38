"""Many agents in JaxMARL's envs, and in PettingZoo's MPE."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_same_run, first_rollout, tiny

import jaxppo
from jaxppo import networks, presets
from jaxppo._backends import backend
from jaxppo.envs import open_env, reward_of

LISTENER = "jaxmarl:MPE_simple_speaker_listener_v4"


def test_a_rollouts_rows_are_what_jaxmarl_gives_each_agent():
    """In this env the adversary's reward and view differ from the others'."""
    key = jax.random.key(0)
    with open_env("jaxmarl:MPE_simple_adversary_v3", 1) as env:
        state, _ = env.reset(key)
        actions = jnp.array([1, 0, 0]), jnp.array([0, 2, 3])
        step = jax.jit(env.step)(state, actions, key)
        names = env.env.agents
        given = env.env.step_env(key, state[0], dict(zip(names, [1, 2, 3], strict=True)))
    assert [x.agents for x in env.agent_spec.groups] == [("adversary_0",), ("agent_0", "agent_1")]
    for seat, name in enumerate(names):
        view = step.observation[env.agent_spec.view_keys[env.agent_spec.group_of[seat]]]
        np.testing.assert_allclose(view[seat], given[0][name], atol=1e-6)
        assert step.info[reward_of(seat)] == pytest.approx(float(given[2][name]))


def test_groups_with_memory_and_a_central_critic_resume_and_load():
    fields = {"central_critic": True, "network": networks.GRU(4, networks.MLP(())), "devices": 1}
    config = tiny(env=LISTENER, total_steps=128, **fields)
    whole = jaxppo.train(config.replace(run_dir="whole"))
    jaxppo.train(config.replace(run_dir="parts", total_steps=64))
    assert_same_run(jaxppo.train(config.replace(run_dir="parts")), whole)
    team = jaxppo.load("parts")
    actions, memory = team.step({"speaker_0": np.zeros(3), "listener_0": np.zeros(11)})
    assert actions.keys() == memory.keys() == {"speaker_0", "listener_0"}
    assert jaxppo.evaluate(team, LISTENER, episodes=2).mean_return < 0


@pytest.mark.four_cpus
@pytest.mark.parametrize("groups", ["each", "auto"])
def test_a_gpus_code_on_two_devices_gives_the_cpus_run(groups):
    config = tiny(env=presets.spread.env, agent_groups=groups, stagger_steps=25, total_steps=128)
    with backend.assume("gpu"):
        on_gpu = jaxppo.train(config.replace(devices=2))
    with backend.assume("cpu"):
        assert_same_run(on_gpu, jaxppo.train(config.replace(devices=2)))


def test_smaxs_masks_and_global_state_are_used():
    config = tiny(env="jaxmarl:HeuristicEnemySMAX", central_critic=True, agent_groups="spaces")
    rollout = first_rollout(config)[0]
    masks = np.asarray(rollout.observation["action_mask"])
    assert not masks.all()
    assert np.take_along_axis(masks, np.asarray(rollout.action)[..., None], -1).all()
    assert rollout.observation["global_state"].shape[-1] == 120


def test_hanabis_legal_moves_are_the_masks():
    with open_env("jaxmarl:hanabi", 1) as env:
        (state, _), seen = jax.jit(env.reset)(jax.random.key(0))
        legal = env.env.get_legal_moves(state)
    np.testing.assert_array_equal(seen["action_mask"], [legal[x] for x in env.env.agents])


def test_jaxnavs_placeholder_for_a_mask_is_ignored():
    config = tiny(env="jaxmarl:jaxnav", env_kwargs={"num_agents": 2, "act_type": "Discrete"})
    (actions,) = first_rollout(config)[0].action
    assert set(actions.flat) == set(range(15))


def test_simple_spread_is_learned_and_carries_over_to_pettingzoos(optimised):
    """Chance gives about -26 in both."""
    team = jaxppo.train(presets.spread.replace(total_steps=200_000, devices=1, quiet=True)).agent
    for env in (presets.spread.env, "mpe2.simple_spread_v4:parallel_env"):
        assert jaxppo.evaluate(team, env, episodes=100).mean_return > -24


def test_mpe_trains_in_a_worker():
    config = tiny(env="mpe2.simple_tag_v4:parallel_env", env_kwargs={"max_cycles": 4}, devices=1)
    history = jaxppo.train(config.replace(workers=1, central_critic=True)).history
    assert history["episode/length"][-1] == 4
    assert {"episode/return/adversary", "episode/return/agent"} <= history.keys()
