"""By default, agents with equal spaces can learn opposite things, whatever their names."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from probes import assert_trees_close, first_rollout, tiny
from team_envs import Opposites

import jaxppo
from jaxppo import networks


class Sides(ParallelEnv):
    """All see one sign, for 8 steps. Even players earn 1 by naming it, and odd ones by not."""

    def __init__(self, players=range(2)):
        self.possible_agents = [f"player_{number}" for number in players]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.time, self.agents = 0, list(self.possible_agents)
        return self._observe(), {}

    def step(self, actions):
        rewards = {x: float((a == self.sign) != int(x[-1]) % 2) for x, a in actions.items()}
        self.time += 1
        observations, over = self._observe(), dict.fromkeys(actions, self.time == 8)
        self.agents = [] if self.time == 8 else self.agents
        return observations, rewards, over, dict.fromkeys(over, False), {}

    def _observe(self):
        self.sign = self.random.integers(2)
        return dict.fromkeys(self.agents, np.float32([2 * self.sign - 1]))


# With more agents than features, a row's own layer is gathered.
@pytest.mark.parametrize("count", [2, 10])
def test_rivals_learn_opposite_policies_by_default(count, optimised):
    env = functools.partial(Sides, range(count))
    result = jaxppo.train(tiny(env=env, total_steps=1024, learning_rate=0.02, gamma=0.5))
    assert result.history["policy/initial_kl"].max() < 1e-6
    team = jaxppo.load(result.run_dir)
    assert jaxppo.evaluate(team, env, 2).mean_return == 8
    seen = np.float32([[-1], [1]])
    assert team["player_0"].act(seen).tolist() == [0, 1]
    assert team["player_1"].act(seen).tolist() == [1, 0]
    rows = {"view of player": seen, "group": np.zeros(2, int), "agent": np.ones(2, int)}
    whole = team.policy.decide(team.variables, rows)
    own = team["player_1"].policy.decide(team["player_1"].variables, seen)
    assert_trees_close(
        (whole.value, whole.distribution.parts[0].logits),
        (own.value, own.distribution.logits),
        1e-5,
    )
    assert jaxppo.evaluate(team, functools.partial(Sides, [1]), 2).mean_return == 8
    with pytest.raises(ValueError, match=r"'player_11', for which .* agent_groups='spaces'"):
        jaxppo.evaluate(team, functools.partial(Sides, [0, 11]), 1)
    with pytest.raises(KeyError, match="No policy belongs to 'player_11'"):
        team["player_11"]
    with pytest.raises(ValueError, match="a policy for each of player_0, player_1"):
        team.act(seen)


def test_many_agents_share_one_trunk():
    with tiny(env=functools.partial(Sides, range(300)), num_envs=2).build() as task:
        params = jax.eval_shape(task.policy.init, jax.random.key(0)).params
    trunk, shared_head = 8 + 8, 2 * 8 + 2
    assert sum(x.size for x in jax.tree.leaves(params["actor"])) == trunk + 301 * shared_head


def test_an_older_run_goes_on_sharing_one_policy():
    config = tiny(env=Sides, total_steps=64, run_dir="run")
    jaxppo.train(config.replace(agent_groups="spaces"))
    with pytest.raises(ValueError, match=r"were 2, with one policy.*Now .* layers of their own"):
        jaxppo.train(config.replace(total_steps=128))
    record = json.loads(Path("run/run.json").read_text())
    del record["agent"]["roster"]["headed"]
    Path("run/run.json").write_text(json.dumps(record))
    result = jaxppo.train(config.replace(total_steps=128))
    assert result.agent.groups == jaxppo.load("run").groups == {"player": ("player_0", "player_1")}


def test_what_needs_one_policy_says_how_to_share():
    with pytest.raises(ValueError, match=r"imitation fits one policy.*agent_groups='spaces'"):
        jaxppo.train(tiny(env=Sides, imitation=jaxppo.Imitation(expert=lambda _: 0)))
    with tiny(env=Sides).build() as task:
        policy = networks.ActorCritic(task.policy.observation_space, task.policy.action_space)
        with pytest.raises(ValueError, match=r"policy would serve all.*agent_groups='spaces'"):
            task.replace(policy=policy)


def test_a_team_that_trained_with_masks_needs_them():
    env = functools.partial(Opposites, masked=True)
    team = jaxppo.train(tiny(env=env, total_steps=64)).agent
    seen = dict.fromkeys(["red_0", "blue_0"], np.float32([1]))
    for masks in (None, {"red_0": [1, 0, 0]}, dict.fromkeys(seen)):
        with pytest.raises(ValueError, match="trained with action masks"):
            team.act(seen, action_mask=masks)
    assert team.act(seen, action_mask={"red_0": [0, 1, 0], "blue_0": None})["red_0"] == 1


def test_too_many_agents_are_refused_before_the_envs_are_made():
    made = []

    def make():
        made.append(1)
        return Sides(range(1000))

    with pytest.raises(ValueError, match=r"100,000 envs of 1,000 agents.*limit is 1,000,000"):
        jaxppo.train(tiny(env=make, num_envs=100_000))
    assert len(made) == 1
    with pytest.raises(ValueError, match=r"4 x 1,000 x 300,000.* 1,000,000,000 of their steps"):
        jaxppo.train(tiny(env=make, rollout_steps=300_000))


@pytest.mark.parametrize(("cyclic", "advice"), [(True, "aec_to_parallel"), (False, "to move")])
def test_only_an_env_that_can_be_converted_is_told_to_be(cyclic, advice):
    class Game(AECEnv):
        metadata = {"is_parallelizable": cyclic}  # noqa: RUF012

    with pytest.raises(ValueError, match=advice) as error:
        first_rollout(tiny(env=Game))
    assert ("aec_to_parallel" in str(error.value)) == cyclic
