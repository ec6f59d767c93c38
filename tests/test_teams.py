"""Many agents, through PettingZoo. tests/extras has JaxMARL."""

import pickle

import jax
import numpy as np
import pytest
from gymnasium import spaces
from onnx_files import session_for
from probes import assert_same_run, assert_trees_close, differ, first_rollout, tiny
from team_envs import Opposites, Relay

import jaxppo
from jaxppo import networks
from jaxppo.cli import main
from jaxppo.envs import open_env

LEARNS = {"total_steps": 2048, "learning_rate": 0.02, "gamma": 0.5}


class Others(Opposites):
    possible_agents = ("blue_1", "blue_0", "red_5")


def test_agents_join_and_leave_as_masked_rows():
    config = tiny(env=Relay, num_envs=2, rollout_steps=4, central_critic=True)
    rows, metrics, *_ = first_rollout(config.replace(agent_groups="spaces"))
    assert rows.mask.tolist() == [[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]] * 2
    assert rows.reward[:2].tolist() == [[1, 1, 0, 0], [0, 10, 10, 10]]
    assert np.argwhere(rows.terminated[:3]).tolist() == [[0, 1]]
    assert np.argwhere(rows.truncated[:3]).tolist() == [[1, 3]]
    assert rows.observation["observation"][1, 1:, 0].tolist() == [1, 2, 3]
    assert rows.next_observation["global_state"][1, 1:, 0].tolist() == [102, 103, 104]
    assert rows.info["cost"][1].tolist() == [0, 2, 3, 4]
    names = "episode/return", "episode/length", "episode/count", "episode/cost"
    assert [metrics[name] for name in names] == [(2 + 30) / 2, 4, 2, (2 + 4) / 2]
    assert metrics["rollout/absent_steps"] == 2 * 7


def test_workers_change_nothing_and_a_step_is_one_of_an_env():
    def raise_the_pay(progress):
        progress.envs.set("bonus", 1.0)

    config = tiny(env=Relay, total_steps=128, callbacks=[raise_the_pay], stagger_steps=2)
    here, there = (jaxppo.train(config.replace(workers=n)) for n in (0, 1))
    assert_same_run(here, there, 0)
    assert (here.steps, here.iterations) == (128, 2)
    assert here.history["episode/return"][0] == 16 < here.history["episode/return"][1]
    scores = jaxppo.evaluate(here.agent, Relay, 19)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([16] * 19, [4] * 19)


def test_each_group_learns_its_own_policy_with_memory_masks_and_a_central_critic(optimised, capsys):
    kwargs = {"uneven": True, "masked": True, "hidden": True}
    config = tiny(env=Opposites, env_kwargs=kwargs, central_critic=True, run_dir="run", **LEARNS)
    config = config.replace(network=networks.MinGRU(8, networks.MLP((8,))), eval_every=16)
    jaxppo.train(config.replace(total_steps=1024))
    result = jaxppo.train(config)
    assert result.history["iteration"].tolist() == list(range(1, 33))
    assert result.history["policy/initial_kl"].max() < 1e-6
    assert result.history["eval/return/red"][-1] == result.history["eval/return/blue"][-1] == 1
    team = pickle.loads(pickle.dumps(jaxppo.load("run")))
    assert team.groups == {"red_0": ("red_0",), "red_1": ("red_1",), "blue": ("blue_0",)}
    assert_trees_close(team.params, result.agent.params)
    env, total = Opposites(**kwargs), 0
    for seed in range(4):
        (observations, infos), memory = env.reset(seed=seed), None
        while env.agents:
            masks = {name: info.get("action_mask") for name, info in infos.items()}
            actions, memory = team.step(observations, memory, action_mask=masks)
            observations, rewards, *_, infos = env.step(actions)
            total += sum(rewards.values())
    assert total == 4 * 3

    assert main(["export", "run", "red.onnx"]) == 1
    assert "--group NAME" in capsys.readouterr().err
    assert main(["export", "run", "red.onnx", "--group", "red_1"]) == 0
    seen, mask = np.float32([[1], [-1]]), np.array([[True, True, False]] * 2)
    inputs = {"observation": seen, "action_mask": mask, "memory": np.zeros((2, 8), "f4")}
    action, memory = session_for("red.onnx").run(None, inputs)
    expected = team["red_1"].step(seen, action_mask=mask)
    assert_trees_close((action, memory), (expected[0], expected[1]["actor"]), 1e-5)


def test_one_policy_cannot_serve_opposite_goals_and_two_can(optimised):
    config = tiny(env=Opposites, **LEARNS)
    shared = jaxppo.train(config.replace(agent_groups="spaces")).agent
    assert jaxppo.evaluate(shared, Opposites).mean_return == pytest.approx(2 * 2 / 3)
    assert shared.act(np.float32([[1], [-1]])).clip(0, 1).tolist() == [1, 0]
    assert shared.act({"blue_0": np.float32([-1])}) == {"blue_0": 0}
    run = jaxppo.train(config.replace(agent_groups="names"))
    apart = run.agent
    assert jaxppo.evaluate(apart, Opposites).mean_return == 2
    assert jaxppo.evaluate(apart, Others).mean_return == 2
    assert apart["blue_7"] is apart["blue"]
    start = config.replace(agent_groups="names", env=Others, init_from=run.run_dir, total_steps=64)
    assert jaxppo.evaluate(jaxppo.train(start).agent, Others).mean_return == 2


def test_a_groups_rows_train_no_other_groups_weights():
    with tiny(env=Opposites, agent_groups="names", central_critic=True).build() as task:
        state = task.init(jax.random.key(0))
        state, rows, _ = task.collect(state)
        only_blue = rows.replace(mask=rows.mask & (rows.observation["group"] == 0))
        after, _ = jax.jit(task.learn)(state, only_blue)
    for role in ("actor", "critic"):
        before, now = (x.params[role]["groups"] for x in (state, after))
        assert not differ(before["1"], now["1"])
        assert differ(before["0"], now["0"])
    counts = [x["observation"].samples for x in after.learner.stats["groups"].values()]
    assert counts == [64, 0]


def test_a_resume_with_other_groups_is_refused(monkeypatch):
    config = tiny(env=Opposites, agent_groups="names", total_steps=64, run_dir="run")
    jaxppo.train(config)
    monkeypatch.setattr(Opposites, "possible_agents", ("red_0", "red_1", "yellow_0"))
    with pytest.raises(ValueError, match=r"were 3, with policies for blue.*Now .* red.*yellow"):
        jaxppo.train(config.replace(total_steps=128, accept_changes=True))


class TwoMasks(Opposites):
    """Its `info` forbids action 2, and red's observation action 0."""

    key = "secret"

    def observation_space(self, agent):
        own = super().observation_space(agent)
        parts = {self.key: own, "action_mask": spaces.MultiBinary(3)}
        return spaces.Dict(parts) if "red" in agent else own

    def _observe(self):
        seen = {self.key: np.zeros(1, "f4"), "action_mask": np.int8([0, 1, 1])}
        infos = {x: {"action_mask": [1, 1, 0]} for x in self.agents}
        return {x: seen if "red" in x else seen[self.key] for x in self.agents}, infos


def test_both_masks_hold_and_one_group_may_hide_a_key():
    rows = first_rollout(tiny(env=TwoMasks, critic_only_keys=("secret",)))[0]
    blues, reds = (x.reshape(4, 3, -1) for x in rows.action)
    assert (set(reds[:, :2].flat), set(blues[:, 2].flat)) == ({1}, {0, 1})


def test_a_team_needs_both_masks_to_act():
    team = jaxppo.train(tiny(env=TwoMasks, total_steps=64)).agent
    seen = {"secret": [0], "action_mask": [0, 1, 1]}
    assert team["red_0"].act(seen, action_mask=[1, 1, 0]) == 1
    with pytest.raises(ValueError, match="trained with action masks"):
        team["red_0"].act(seen)


class Stuck(Opposites):
    def _observe(self):
        seen, _ = super()._observe()
        return seen, {x: {"action_mask": [x != "red_1"] * 3} for x in self.agents}


@pytest.mark.parametrize("groups", ["spaces", "names"])
def test_an_empty_mask_names_its_agent(groups):
    with pytest.raises(ValueError, match="env Stuck, the action mask of 'red_1' allows no action"):
        first_rollout(tiny(env=Stuck, agent_groups=groups))


class Forgetful(Opposites):
    """Blue never has a mask, and red_1 has one only at a reset."""

    def _observe(self):
        seen, _ = super()._observe()
        masked = ["red_0"] + ["red_1"] * (self.time == 0)
        return seen, {x: {"action_mask": [1, 1, 0]} if x in masked else {} for x in self.agents}


def test_an_agent_whose_mask_stops_coming_is_named():
    with pytest.raises(ValueError, match=r"red_1's info\[.action_mask.\] came with some steps"):
        first_rollout(tiny(env=Forgetful))


def test_a_misspelt_attribute_gets_the_envs_own_name_suggested():
    with open_env(Relay, 1) as envs, pytest.raises(AttributeError, match="Did you mean 'bonus'"):
        envs.set("bonsu", 1.0)


class Blind(Relay):
    def step(self, actions):
        seen, *rest = super().step(actions)
        return {x: seen[x] for x in self.agents}, *rest


class Lingers(Relay):
    def step(self, actions):
        result = super().step(actions)
        self.agents = self.agents or ["b"]
        return result


@pytest.mark.parametrize(
    ("env", "message"), [(Blind, "b was truncated without a last"), (Lingers, "still in agents")]
)
def test_an_ambiguous_episode_end_gives_a_warning(env, message):
    with open_env(env, 1) as envs:
        envs.reset([0] * 3)
        with pytest.warns(jaxppo.TrainingWarning, match=message):
            outcomes = [envs.step(np.zeros(3, int))[1] for _ in range(4)]
    assert outcomes[-1].endings[0].totals == (16, 4)


class Clash(TwoMasks):
    key = "global_state"


class Stranger(Relay):
    possible_agents = ("a",)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"env": Relay()}, "single PettingZoo env.*parallel_env"),
        ({"env": Stranger}, "'b' is not in possible_agents"),
        ({"agent_groups": {"x": ["red_0", "red_1"]}}, "'blue_0' is in 0 of agent_groups"),
        ({"agent_groups": {"x": ["red_9"]}}, "has 'red_9'.*Did you mean"),
        ({"agent_groups": {"x": "red_0"}}, "must list some agents"),
        (
            {"agent_groups": {"x": Opposites.possible_agents}, "env_kwargs": {"uneven": True}},
            "red_0 and blue_0 cannot share",
        ),
        ({"agent_groups": {"red_0": ["red_1", "blue_0"], "x": ["red_0"]}}, "a group 'red_0'"),
        ({"env": Clash, "central_critic": True}, "which central_critic would replace"),
        ({"central_critic": True, "shared_trunk": True}, "central_critic.*no effect"),
        ({"central_critic": True, "env": "CartPole-v1"}, "central_critic.*has one agent"),
    ],
)
def test_mistakes_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.train(tiny(**{"env": Opposites} | fields))
