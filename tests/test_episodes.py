"""A host env's info and its own count of episodes reach the logs and the scores."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from host_envs import Game, HostCounter, clipped_game
from probes import Counter, first_rollout, tiny

import jaxppo
from jaxppo._env_task.evaluation import EvaluationSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*every reward has been")
INFO = {"is_success": 1, "cost": 3, "lives": 0, "goal/gap": 0.25}
SOURCES = {
    "factory": lambda make: {"env": make},
    "workers": lambda make: {"env": make, "workers": 2},
    **{
        mode.value: lambda make, mode=mode: {"env": SyncVectorEnv([make] * 4, autoreset_mode=mode)}
        for mode in AutoresetMode
    },
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("game")
    return jaxppo.train(tiny(env=clipped_game, eval_every=2, run_dir=folder))


def episodes(**fields):
    rows, metrics, *_ = first_rollout(tiny(**fields))
    return rows, {k.removeprefix("episode/"): x for k, x in metrics.items() if "episode/" in k}


def test_the_logs_have_the_envs_own_return_and_info(result):
    for name, value in (INFO | {"return": 60, "length": 6}).items():
        assert result.history[f"episode/{name}"].tolist() == [value] * 4
        assert result.history[f"eval/{name}"][-1] == value
    assert result.history["rollout/reward_mean"].tolist() == [1] * 4


@pytest.mark.parametrize("lives", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_whole_games_are_counted_from_every_source(source, lives, result):
    fields = SOURCES[source](functools.partial(clipped_game, lives=lives))
    rows, logged = episodes(**fields)
    games = 4 if lives and source == "NextStep" else 8
    assert logged == INFO | {"return": 60, "length": 6, "count": games}
    assert (rows.reward[rows.mask] == 1).all()
    scores = jaxppo.evaluate(result.agent, fields["env"], 5)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([60] * 5, [6] * 5)
    assert {name: x.tolist() for name, x in scores.info.items()} == {
        name: [value] * 5 for name, value in INFO.items()
    }


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_envs_own_recorder_counts(mode):
    wrappers = gymnasium.wrappers.vector
    recorded = wrappers.RecordEpisodeStatistics(SyncVectorEnv([Game] * 4, autoreset_mode=mode))
    _, logged = episodes(env=wrappers.ClipReward(recorded, -1, 1))
    assert logged == INFO | {"return": 60, "length": 6, "count": 8}


def test_without_recorded_statistics_the_steps_are_summed():
    assert episodes(env=functools.partial(clipped_game, recorded=False))[1]["return"] == 6
    logged = episodes(env=lambda: gymnasium.wrappers.TimeLimit(clipped_game(), 4))[1]
    assert logged == {"return": 4, "length": 4, "count": 16, "cost": 2, "lives": 1}


@pytest.mark.parametrize("source", SOURCES)
def test_an_early_end_outside_the_recorder_is_an_episode(source):
    class GivesUp(gymnasium.Wrapper):
        """In every second game, at the first step."""

        games = 0

        def reset(self, **arguments):
            self.games += 1
            return self.env.reset(**arguments)

        def step(self, action):
            observation, reward, terminated, *rest = self.env.step(action)
            return observation, reward, terminated or self.games % 2 == 0, *rest

    steps = 18 if source == "NextStep" else 14
    logged = episodes(**SOURCES[source](lambda: GivesUp(clipped_game())), rollout_steps=steps)[1]
    assert (logged["return"], logged["length"], logged["count"]) == (30.5, 3.5, 16)


def test_a_name_that_some_episodes_lack_is_nan_there(result):
    envs = SyncVectorEnv([Game, HostCounter])
    np.testing.assert_array_equal(jaxppo.evaluate(result.agent, envs, 2).info["cost"], [3, np.nan])


def test_info_cannot_replace_the_counts():
    class Clashing(HostCounter):
        def step(self, action):
            return *super().step(action)[:4], dict.fromkeys(["return", "count", "episode", 7], 9)

    logged = episodes(env=Clashing)[1]
    assert logged == {"return": 3, "length": 3, "count": 20, "episode": 9, "7": 9}


@pytest.mark.parametrize("env", [Counter(10**6), functools.partial(HostCounter, 10**6)])
def test_an_evaluation_that_hits_its_step_limit_says_so(env, monkeypatch):
    monkeypatch.setattr(EvaluationSettings, "max_steps", 50)
    monkeypatch.setattr(
        "jaxppo._env_task.build.EvaluationSettings",
        functools.partial(EvaluationSettings, max_steps=50),
    )
    with pytest.warns(jaxppo.TrainingWarning, match="10 of 10 episodes had not ended after 50"):
        history = jaxppo.train(tiny(env=env, eval_every=1, total_steps=64)).history
    assert (history["eval/unfinished"], history["eval/return"]) == (1, 50)
