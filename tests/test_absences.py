"""An agent that is left out of `agents` for a while, with no flag, has not ended."""

import functools

import jax
import numpy as np
import pytest
from probes import first_rollout, tiny
from team_envs import Relay
from turn_envs import Invest, Remember, Turns

import jaxppo
from jaxppo import networks
from jaxppo._env_task.imitation.expert import record
from jaxppo._python_envs import AgentGrouping
from jaxppo.envs import open_env


@pytest.mark.parametrize(("time", "workers"), [(1, 0), (3, 1), (10, 0)])
def test_a_step_lasts_until_its_agents_next_turn_also_across_rollouts(time, workers):
    config = tiny(env=Turns, num_envs=2, rollout_steps=time, workers=workers, agent_groups="spaces")
    steps = [[], []]
    with config.build() as task:
        variables = task.new_variables(jax.random.key(0))
        for index in range(-(-10 // time)):
            rows = task.collector.collect(variables, None, jax.random.key(index))[1]
            columns = rows.observation[..., 0], rows.reward - rows.action, rows.info["time"]
            table = np.stack([*columns, rows.terminated], -1)
            for row, own in enumerate(steps):
                own += table[row][np.asarray(rows.mask[row])].tolist()
            goes_on = np.asarray(rows.mask & ~rows.terminated)
            later = np.asarray(rows.observation + 2)[goes_on]
            np.testing.assert_array_equal(np.asarray(rows.next_observation)[goes_on], later)
            values = task.policy.decide(variables, later).value if len(later) else []
            np.testing.assert_allclose(np.asarray(rows.next_value)[goes_on], values, atol=1e-6)
    assert steps[0][:6] == [[0, 10, 0, 0], [2, 30, 2, 0], [4, 0, 4, 1]] * 2
    assert steps[1][:4] == [[1, 20, 1, 0], [3, 40, 3, 1]] * 2


def test_a_time_limit_truncates_the_agent_that_waits_too():
    env = functools.partial(Turns, limit=True)
    rows = first_rollout(tiny(env=env, num_envs=2, rollout_steps=5))[0]
    assert not rows.terminated.any()
    assert rows.truncated[:2].sum(1).tolist() == [1, 1]


class Vanishes(Relay):
    """`a` leaves for good, with no flag."""

    def step(self, actions):
        seen, rewards, _, truncated, infos = super().step(actions)
        return seen, rewards, {}, truncated, infos


def test_an_agent_that_never_comes_back_has_terminated():
    rows = first_rollout(tiny(env=Vanishes, num_envs=2, rollout_steps=4))[0]
    assert rows.mask[0].tolist() == [1, 1, 0, 0]
    assert rows.terminated[0].tolist() == [0, 1, 0, 0]


def test_an_older_run_still_ends_an_agent_that_is_absent():
    with open_env(Turns, 1, grouping=AgentGrouping(legacy=True)) as envs:
        envs.reset([0, 0])
        assert envs.step(np.zeros(2, int))[1].terminated.tolist() == [True, False]


def test_agents_that_take_turns_learn_to_invest(optimised):
    team = jaxppo.train(tiny(env=Invest, total_steps=3072, learning_rate=0.01, gamma=0.8)).agent
    assert jaxppo.evaluate(team, Invest, 1).mean_return == 27


def test_a_memory_lasts_through_an_absence(optimised):
    network = networks.GRU(8, networks.MLP((8,)))
    config = tiny(env=Remember, network=network, rollout_steps=15, learning_rate=0.02)
    result = jaxppo.train(config.replace(total_steps=3000))
    assert result.history["policy/initial_kl"].max() < 1e-6
    assert jaxppo.evaluate(result.agent, Remember, 16).mean_return == 1
    env, total = Remember(), 0
    for seed in range(4):
        (seen, _), memory = env.reset(seed=seed), None
        while env.agents:
            actions, memory = result.agent.step(seen, memory)
            seen, rewards, *_ = env.step(actions)
            total += sum(rewards.values())
    assert total == 4 * 2
    with open_env(Remember, 4) as envs:
        shown = record(result.agent["a"], envs, 32, jax.random.key(0))
    cues, named = (x.reshape(4, 2, 2, 2)[:, 0] for x in (shown.observation / 2, shown.action))
    assert (named[..., 1] == cues[..., 0]).all()
    assert list(result.agent.step({"a": [1]}, memory, restart={"b": True})[1]) == ["a"]


def test_an_expert_is_recorded_in_whole_episodes():
    with open_env(Turns, 1) as envs:
        shown = record(lambda _: 0, envs, 10, jax.random.key(0))
    assert shown.observation[:, 0].tolist() == [0, 2, 4] * 2 + [1, 3] * 2
    assert shown.ended.tolist() == [0, 0, 1] * 2 + [0, 1] * 2


class PaysTheDead(Relay):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {"a": 1.0} | rewards, *rest


def test_a_reward_after_an_agents_end_is_refused():
    with pytest.raises(ValueError, match="a got a reward after it had been terminated"):
        first_rollout(tiny(env=PaysTheDead))
