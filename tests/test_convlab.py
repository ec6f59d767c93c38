"""The adapter for ConvLab-2, on a stand-in. `benchmarks.convlab` runs the real one."""

import itertools
import random
import sys
from pathlib import Path

import convlab_stand_in as stand_in
import numpy as np
import pytest
from convlab_stand_in import SLOTS

import jaxppo
from jaxppo import Imitation, convlab, networks, presets
from jaxppo.convlab import _library


@pytest.fixture
def installed(monkeypatch, tmp_path_factory):
    stand_in.write_dialogues(tmp_path_factory.mktemp("convlab"))
    for name, module in stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, f"convlab2.{name}", module)
    yield
    _library._originals.cache_clear()
    _library.database.cache_clear()


def bits(*slots):
    return np.array([slot in slots for slot in SLOTS], np.int8)


def test_rewards_follow_the_verdict_once_and_stalling_does_not_pay(installed):
    env = convlab.MultiWOZ(act_cost=0.5)

    def play(*turns):
        env.reset(seed=3)
        steps = [env.step(bits(*slots)) for slots in turns]
        assert [step[2] for step in steps] == [False] * (len(turns) - 1) + [True]
        return [step[1] for step in steps], steps[-1][4]

    env.reset(seed=3)
    first, second = env._user.wanted
    other = next(slot for slot in SLOTS if slot not in (first, second))
    rewards, info = play([first], [second, other])
    assert rewards == [5 - 1.5, 40 + 5 - 3 - 2]
    assert info == {
        **dict.fromkeys(["success_rate", "completion", "inform_recall"], 1),
        "inform_precision": 2 / 3,
        "acts_per_turn": 1.5,
    }
    assert play([first, second], [first], [], [second])[0] == [10 - 2, -1.5, -1, 40 - 1.5]
    assert play(*[[]] * 5)[0] == [-1] * 4 + [-21]


def test_an_env_repeats_beside_another_and_leaves_no_trace(installed):
    env, other, before = convlab.MultiWOZ(), convlab.MultiWOZ(), random.getstate()
    alone = [env.reset(seed=seed)[0].tolist() for seed in (0, *[None] * 7)]
    beside = [(env.reset(seed=x), other.reset())[0][0].tolist() for x in (0, *[None] * 7)]
    assert alone == beside
    assert len(set(map(tuple, alone))) > 1
    assert random.getstate() == before
    assert not list(Path().iterdir())


def test_the_observation_holds_what_the_system_said(installed):
    env = convlab.MultiWOZ()
    env.reset(seed=0)
    assert env.step(bits("Area", "Post"))[0][4:8].tolist() == [0, 1, 0, 1]


def test_cached_queries_are_the_databases_own(installed):
    plain, cached = stand_in.Database(), _library.database()
    choices = itertools.product(["east", "west", "north", ""], ["2", "4", "dontcare"])
    queries = [[("stars", stars), ("area", area)] for area, stars in choices]
    assert [cached.query("hotel", x) for x in queries] == [plain.query("hotel", x) for x in queries]
    searches = stand_in.Database.searches
    assert [x["Ref"] for x in cached.query("hotel", queries[4][::-1])] == ["00000005"]
    assert stand_in.Database.searches == searches


def test_human_turns_become_steps(installed):
    shown = convlab.human_dialogues()
    assert shown["observations"][:2].tolist() == [
        [1, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 1, 0, 0, 0, 1],
    ]
    assert shown["actions"][:2].tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]
    assert shown["episode_ends"].tolist() == [False, True] * 12
    with pytest.raises(ValueError, match=r"parts is \['train'\].* holds \['val'\]"):
        convlab.human_dialogues("train")


@pytest.mark.filterwarnings("ignore:critic_warmup")
@pytest.mark.parametrize("source", ["humans", "rule"])
def test_the_preset_imitates_and_its_agent_serves_as_a_policy(source, installed):
    imitation = presets.convlab.imitation.replace(epochs=40, learning_rate=0.05)
    if source == "rule":
        imitation = imitation.replace(expert=convlab.rule_expert, steps=64)
    small = {"num_envs": 4, "rollout_steps": 8, "total_steps": 32, "devices": 1, "quiet": True}
    config = presets.convlab.replace(**small, network=networks.MLP(()), imitation=imitation)
    agent = jaxppo.load(jaxppo.train(config).run_dir)
    assert jaxppo.evaluate(agent, config.env, episodes=8).mean_return == 40 + 10 - 2
    policy = convlab.as_policy(agent)
    assert isinstance(policy, stand_in.MODULES["policy"].Policy)
    policy.init_session()
    state = stand_in.default_state() | {"user_action": [stand_in.request("Phone")]}
    assert policy.predict(state) == [stand_in.inform("Phone")]


def test_mistakes_are_named(installed):
    with pytest.raises(ValueError, match="must have trained in convlab"):
        convlab.as_policy("runs/convlab")
    with pytest.raises(ValueError, match="act_cost is 'high'"):
        convlab.MultiWOZ(act_cost="high")
    config = presets.convlab.replace(imitation=Imitation(demonstrations=list), devices=1)
    with pytest.raises(ValueError, match="demonstrations returned a list"):
        jaxppo.train(config)


def test_without_convlab_the_error_says_where_to_get_it():
    with pytest.raises(ImportError, match=r"convlab2 is not installed\. Put a clone"):
        convlab.MultiWOZ()
