import envpool
import numpy as np
import pytest
from probes import first_rollout, tiny

import jaxppo
from jaxppo._python_envs import EpisodeTracker
from jaxppo.envs import open_env
from jaxppo.networks import GRU, MLP


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_the_steps_are_the_pools_own_without_those_spent_on_resets(name):
    theirs = [envpool.make_gymnasium(name, num_envs=1, seed=[seed]) for seed in (3, 4, 5)]
    random, ends = np.random.default_rng(0), 0
    with open_env(f"envpool:{name}", 3) as ours:
        view = ours.reset([3, 4, 5])
        shown = [pool.reset()[0][0] for pool in theirs]
        for _ in range(60):
            np.testing.assert_allclose(view.observation, shown, rtol=1e-6)
            actions = random.integers(2, size=(3, *ours.action_space.shape))
            view, outcome = ours.step(actions)
            for row, pool in enumerate(theirs):
                shown[row], *results = (x[0] for x in pool.step(actions[row : row + 1])[:4])
                for mine, expected in zip(outcome[:5], (shown[row], *results, True), strict=True):
                    np.testing.assert_allclose(mine[row], expected, rtol=1e-6)
                if any(results[1:]):
                    shown[row], ends = pool.step(actions[row : row + 1])[0][0], ends + 1
    assert ends > 3


def test_a_named_pool_follows_the_runs_seed():
    config = tiny(env="envpool:Hopper-v5")
    first, again, other = (jaxppo.train(config.replace(seed=seed)) for seed in (0, 0, 1))
    assert (first.history["policy/initial_kl"] < 1e-8).all()
    np.testing.assert_array_equal(first.history["loss/total"], again.history["loss/total"])
    assert (first.history["loss/total"] != other.history["loss/total"]).all()
    agent = jaxppo.load(first.run_dir)
    scores = [jaxppo.evaluate(agent, config.env, 4, seed=seed).returns for seed in (0, 0, 1)]
    assert scores[0].tolist() == scores[1].tolist() != scores[2].tolist()
    assert jaxppo.evaluate(agent, "gymnasium:Hopper-v5", 2).finished.all()


def test_a_users_own_pool_trains_with_its_time_limit_and_dict_observations():
    pool = envpool.make_gymnasium("CartpoleBalance-v1", num_envs=4, max_episode_steps=5)
    config = tiny(env=pool, num_envs=None, network=GRU(8, MLP((8,))))
    history = jaxppo.train(config).history
    assert history["episode/length"].tolist() == [5] * 4
    assert (history["policy/initial_kl"] < 1e-8).all()


def test_atari_frames_stay_bytes():
    rows, *_ = first_rollout(tiny(env="envpool:Pong-v5", num_envs=2, rollout_steps=2))
    assert (rows.observation.dtype, rows.observation.shape) == (np.uint8, (2, 2, 4, 84, 84))


def test_what_cannot_work_is_named():
    with pytest.raises(ValueError, match=r"batch_size is 2.*asynchronous"):
        jaxppo.train(tiny(env=envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)))
    with pytest.raises(ValueError, match="Did you mean 'Pong-v5'"):
        jaxppo.train(tiny(env="envpool:Pong"))
    with pytest.raises(ValueError, match="does not run in workers"):
        jaxppo.train(tiny(env="envpool:Pong-v5", workers=2))


def test_a_game_is_played_through_all_its_lives_and_scored_unclipped():
    def pool(**options):
        return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=1, seed=1, **options)

    with open_env(pool(episodic_life=True, reward_clip=True), 1) as ours:
        ours.reset([0])
        tally, games, lives, clipped = EpisodeTracker(1), [], 0, 0
        while not games:
            _, outcome = ours.step(np.ones(1, int))
            games = tally.add(outcome)
            lives, clipped = lives + outcome.terminated[0], clipped + outcome.reward[0]
    assert (lives, games[0].info) == (3, {"lives": 0})
    # The lowest row of invaders is worth 5 points, and the highest 30.
    assert 5 * clipped < games[0].total_reward < 30 * clipped
    assert games[0].total_reward % 5 == 0


def test_a_pools_info_is_logged_without_its_bookkeeping():
    _, metrics, *_ = first_rollout(tiny(env="envpool:Hopper-v5", rollout_steps=64))
    names = {name.removeprefix("episode/") for name in metrics if name.startswith("episode/")}
    assert names == {"return", "length", "count", "x_position", "x_velocity"}


def test_a_pools_info_is_each_steps_own_and_its_envs_are_out_of_reach():
    rows, *_ = first_rollout(tiny(env="envpool:Hopper-v5", rollout_steps=64))
    assert set(rows.info) == {"x_position", "x_velocity"}
    assert rows.terminated.any()
    assert rows.info["x_velocity"][rows.terminated].all()  # A reset's is 0.
    with open_env("envpool:CartPole-v1", 2) as envs, pytest.raises(TypeError, match="EnvPool"):
        envs.get("gravity")
